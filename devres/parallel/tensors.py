"""Copies a model's tensors to the devices of its replicas."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from devres.parallel import torch_private

# Below this size, starting a transfer costs more than the transfer.
_SMALL_BYTES = 64 * 2**10


def broadcast(tensors: Sequence[Tensor], devices: list[int], detach: bool) -> list[list[Tensor]]:
    """Each device's copies of tensors that are on the first device, which shares their memory."""
    trained = [] if detach else [tensor for tensor in tensors if tensor.requires_grad]
    fixed = [tensor for tensor in tensors if detach or not tensor.requires_grad]
    with torch.no_grad():
        # The first replica keeps the buffers themselves, so that running statistics are updated.
        copies = _copy([t.detach() if t.requires_grad else t for t in fixed], devices)
    if not trained:
        return copies
    outputs, count = _Broadcast.apply(devices, *trained), len(trained)
    position = {id(tensor): index for index, tensor in enumerate(trained + fixed)}
    order = [position[id(tensor)] for tensor in tensors]
    return [
        list(map([*outputs[index * count : (index + 1) * count], *rest].__getitem__, order))
        for index, rest in enumerate(copies)
    ]


def _copy(tensors: Sequence[Tensor], devices: list[int]) -> list[list[Tensor]]:
    if not tensors:
        return [[] for _ in devices]
    complex_indices = [index for index, tensor in enumerate(tensors) if tensor.is_complex()]
    real = list(tensors)
    for index in complex_indices:
        real[index] = torch.view_as_real(real[index].resolve_conj())
    _, *others = torch_private.broadcast_coalesced(real, devices)
    for copies in others:
        for index in complex_indices:
            pairs = copies[index]
            # After a real tensor of odd length in the same transfer, pairs are misaligned.
            copies[index] = torch.view_as_complex(
                pairs.clone() if pairs.storage_offset() % 2 else pairs
            )
    return [list(tensors), *others]


class _Broadcast(torch.autograd.Function):
    """Like torch's, but a parameter that no replica used gets no gradient rather than zeros.

    The difference shows once an optimizer applies weight decay or momentum to it.
    """

    @staticmethod
    def forward(ctx: Any, devices: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.devices = [torch.device(tensors[0].device.type, index) for index in devices]
        ctx.set_materialize_grads(False)
        return tuple(tensor for copies in _copy(tensors, devices) for tensor in copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(gradients) // len(ctx.devices)
        home = ctx.devices[0]
        sums: list[Tensor | None] = [None] * count
        complete: dict[int, list[Tensor]] = {}
        for index in range(count):
            terms = [term.resolve_conj() for term in gradients[index::count] if term is not None]
            if len(terms) == len(ctx.devices):
                complete[index] = terms
            elif terms:
                sums[index] = sum((term.to(home) for term in terms[1:]), terms[0].to(home))
        # Complex sums travel apart, so that their pairs stay aligned.
        for is_complex in (False, True):
            group = {
                i: terms for i, terms in complete.items() if terms[0].is_complex() == is_complex
            }
            if group:
                by_device = list(zip(*group.values(), strict=True))
                totals = torch_private.sum_over_devices(home.index, by_device)
                for index, total in zip(group, totals, strict=True):
                    sums[index] = total
        return None, *sums


def snapshots(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[list[Tensor]]:
    """Each device's private, detached copies of tensors that may be anywhere."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[(tensor.device, tensor.dtype) if _can_be_packed(tensor) else index].append(index)
    copies: list[list[Any]] = [[None] * len(tensors) for _ in devices]
    with torch.inference_mode(False), torch.no_grad():
        for indices in groups.values():
            group = [tensors[index] for index in indices]
            packed = torch_private.flatten(group) if len(group) > 1 else group[0].detach()
            for device, row in zip(devices, copies, strict=True):
                moved = packed.to(device, copy=True)
                if len(group) == 1:
                    row[indices[0]] = moved
                    continue
                for index, view in zip(indices, torch_private.unflatten(moved, group), strict=True):
                    row[index] = view.data  # unlike a view, it has a version counter of its own
    return copies


def _can_be_packed(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and 0 < tensor.nbytes <= _SMALL_BYTES
        and tensor.is_contiguous()
    )
