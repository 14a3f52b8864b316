"""Copies a model's tensors to the devices of its replicas, and adds up their gradients."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from devres.parallel.replicas import _torch

Devices = Sequence[torch.device]


def private_copies(tensors: Sequence[Tensor], devices: Devices) -> list[list[Tensor]]:
    """Each device's own, detached copies of tensors that may be anywhere."""
    with torch.inference_mode(False):
        detached = [tensor.detach() for tensor in tensors]
        return [[tensor.to(device, copy=True) for tensor in detached] for device in devices]


def broadcast(tensors: Sequence[Tensor], devices: Devices, detach: bool) -> list[list[Tensor]]:
    """Each device's copies of tensors that are on the first device, which shares their memory."""
    fixed = [tensor for tensor in tensors if detach or not tensor.requires_grad]
    trained = [tensor for tensor in tensors if not detach and tensor.requires_grad]
    # The first replica keeps the buffers themselves, so that running statistics are updated.
    rows = _copy([t.detach() if t.requires_grad else t for t in fixed], devices)
    copies = dict(zip(map(id, fixed), zip(*rows, strict=True), strict=True))
    # A shared autograd node would call the hooks of a parameter that got no gradient, with None.
    groups = [[tensor] for tensor in trained if _torch.has_gradient_hooks(tensor)]
    groups.append([tensor for tensor in trained if not _torch.has_gradient_hooks(tensor)])
    for group in filter(None, groups):
        outputs = _Broadcast.apply(devices, *group)
        copies.update((id(t), outputs[index :: len(group)]) for index, t in enumerate(group))
    return [[copies[id(tensor)][index] for tensor in tensors] for index in range(len(devices))]


def _copy(tensors: Sequence[Tensor], devices: Devices) -> list[list[Tensor]]:
    rows = [list(tensors) for _ in devices]
    # torch lays the tensors end to end. In this order each starts at a multiple of the largest
    # power of two in its size, as `view_as_complex` and vectorised kernels need.
    sizes = [tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors]
    order = sorted(range(len(tensors)), key=lambda index: -(sizes[index] & -sizes[index]))
    order = [index for index in order if sizes[index]]  # torch would forget an empty one's shape
    sent = [tensors[index].resolve_conj() for index in order]
    arrived = comm.broadcast_coalesced(sent, devices) if sent else rows
    for row, device, copies in zip(rows[1:], devices[1:], arrived[1:], strict=True):
        row[:] = [t if size else t.to(device) for t, size in zip(row, sizes, strict=True)]
        for index, copy in zip(order, copies, strict=False):
            row[index] = (
                copy if copy.dtype == row[index].dtype else torch.view_as_complex(copy).data
            )
    return rows


class _Broadcast(torch.autograd.Function):
    """Like torch's, but a parameter that no replica used gets no gradient rather than zeros.

    The difference shows once an optimizer applies weight decay or momentum to it.
    """

    @staticmethod
    def forward(ctx: Any, devices: Devices, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.devices = devices
        ctx.set_materialize_grads(False)
        return tuple(chain.from_iterable(_copy(tensors, devices)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        home, count = ctx.devices[0], len(gradients) // len(ctx.devices)
        sums: dict[int, Tensor] = {}
        coalesced: dict[int, list[Tensor]] = {}
        for index in range(count):
            terms = [term for term in gradients[index::count] if term is not None]
            # torch's sum takes few transfers, but needs a real term from every device and has no
            # derivative of its own.
            is_complete = len(terms) == len(ctx.devices)
            if is_complete and not (terms[0].is_complex() or torch.is_grad_enabled()):
                coalesced[index] = terms
            elif terms:
                sums[index] = sum((term.to(home) for term in terms[1:]), terms[0].to(home))
        if coalesced:
            by_device = list(zip(*coalesced.values(), strict=True))
            sums.update(zip(coalesced, comm.reduce_add_coalesced(by_device, home), strict=True))
        return None, *map(sums.get, range(count))
