"""Splits arguments and joins results as torch does, but right for complex tensors too.

torch views them as pairs of reals out of autograd's sight. That fails on a lazy conjugate, in
forward or in backward, and a negative `dim` then counts the axis of the pairs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import scatter_gather

from devres import _nested, _torch

DeviceId = int | torch.device

tensors_in = partial(_nested.tensors_in, like_scatter=True)


def scatter(value: Any, devices: Sequence[DeviceId], dim: int) -> list[Any]:
    """Each device's share of a nested value."""
    tensors = list(tensors_in(value))
    if not any(map(Tensor.is_complex, tensors)):
        with _torch.accumulators_held(tensors):
            return list(scatter_gather.scatter(value, devices, dim))
    if isinstance(value, Tensor):
        pieces = scatter_gather.scatter(_pairs(value), devices, _dim_of_pairs(value, dim))
        return [torch.view_as_complex(piece) for piece in pieces]
    items = value.items() if isinstance(value, dict) else value
    shares = zip(*(scatter(item, devices, dim) for item in items), strict=False)
    if isinstance(value, dict):
        return [type(value)(share) for share in shares]
    plain = list if isinstance(value, list) else tuple
    return list(map(getattr(value, "_make", plain), shares))


def gather(outputs: Sequence[Any], device: DeviceId, dim: int) -> Any:
    """One nested value from those of the replicas."""
    first = outputs[0]
    if not any(map(Tensor.is_complex, tensors_in(first))):
        return scatter_gather.gather(outputs, device, dim)
    if isinstance(first, Tensor):
        if not first.dim():
            return torch.complex(*gather([(each.real, each.imag) for each in outputs], device, dim))
        pairs = [_pairs(each) for each in outputs]
        return torch.view_as_complex(gather(pairs, device, _dim_of_pairs(first, dim)))
    if any(len(each) != len(first) for each in outputs):
        raise ValueError(f"The replicas returned {type(first).__name__}s of different lengths.")
    if isinstance(first, dict):
        entries = ((key, gather([each[key] for each in outputs], device, dim)) for key in first)
        return type(first)(entries)
    parts = (gather(part, device, dim) for part in zip(*outputs, strict=True))
    return getattr(first, "_make", type(first))(parts)


def _pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def _dim_of_pairs(tensor: Tensor, dim: int) -> int:
    tensor.size(dim)  # raises if there is no such axis
    return dim % tensor.dim()
