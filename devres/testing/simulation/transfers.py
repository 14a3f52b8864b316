"""Stand-ins for the three CUDA-only functions beneath nn.DataParallel.

Like the originals, they make no copy for the device that a tensor is already on.
"""

from collections.abc import Sequence

import torch
import torch.cuda.nccl

from devres.testing.simulation import _torch


def install() -> None:
    _torch.replace_cuda_transfers(broadcast, scatter, gather)
    # The original declines simulated tensors too, but warns first on builds without NCCL.
    vars(torch.cuda.nccl).update(is_available=lambda tensors: False)


def broadcast(
    tensors: Sequence[torch.Tensor], indices: Sequence[int], buffer_size: int
) -> list[list[torch.Tensor]]:
    source, *others = map(_device, indices)
    if any(tensor.device != source for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0], which is {source}")
    return [list(tensors), *_torch.copy_coalesced(tensors, others, buffer_size)]


def scatter(
    tensor: torch.Tensor,
    indices: Sequence[int],
    chunk_sizes: Sequence[int] | None,
    dim: int,
    streams: object,
) -> list[torch.Tensor]:
    chunks = (
        tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(indices), dim)
    )
    # A short batch gives fewer chunks than there are devices.
    return [chunk.to(_device(index)) for chunk, index in zip(chunks, indices, strict=False)]


def gather(tensors: Sequence[torch.Tensor], dim: int, index: int | None) -> torch.Tensor:
    if any(tensor.device.type != "sim" for tensor in tensors):
        raise RuntimeError("Expected all input tensors to be on simulated devices")
    return torch.cat([tensor.to(_device(index)) for tensor in tensors], dim)


def _device(index: int | None) -> torch.device:
    if index is None:
        return torch.device("sim")
    return torch.device("cpu") if index == -1 else torch.device("sim", index)
