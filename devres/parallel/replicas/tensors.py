"""Copies a model's tensors to the devices of its replicas, and adds up their gradients."""

from collections.abc import Container, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from devres._torch import accumulators_held
from devres.core.devices import HOST, has_float64
from devres.parallel.replicas import _torch

Devices = Sequence[torch.device]

_DOUBLE = (torch.float64, torch.complex128)


def private_copies(
    tensors: Sequence[Tensor], devices: Devices, of_resources: Container[int]
) -> list[list[Tensor]]:
    """Each device's own, detached copies of tensors that may be anywhere.

    Those in `of_resources` stay on the host if they are too precise for the device, as the
    points that NumPy makes are for Apple's MPS. Their resource converts them as it builds a plan.
    """
    rows = []
    with torch.inference_mode(False):
        for device in devices:
            staying = () if has_float64(device) else of_resources
            places = [HOST if id(t) in staying and t.dtype in _DOUBLE else device for t in tensors]
            rows.append(
                [t.detach().to(at, copy=True) for t, at in zip(tensors, places, strict=True)]
            )
    return rows


def broadcast(tensors: Sequence[Tensor], devices: Devices, detach: bool) -> list[list[Tensor]]:
    """Each device's copies of tensors that are on the first device, which shares their memory."""
    fixed: list[Tensor] = []
    plain: list[Tensor] = []
    hooked: list[Tensor] = []
    # torch lays the tensors end to end. In this order each starts at a multiple of the largest
    # power of two in its size, as `view_as_complex` and vectorised kernels need.
    for tensor in sorted(tensors, key=_alignment, reverse=True):
        if detach or not tensor.requires_grad:
            fixed.append(tensor)
        else:
            (hooked if _torch.has_gradient_hooks(tensor) else plain).append(tensor)
    # The first replica keeps the buffers themselves, so that running statistics are updated.
    rows = _copy([t.detach() if t.requires_grad else t for t in fixed], devices)
    # A shared autograd node would call the hooks of a parameter that got no gradient, with None.
    for group in filter(None, [plain, *([tensor] for tensor in hooked)]):
        with accumulators_held(group):
            outputs = _Broadcast.apply(devices, *group)
        for index, row in enumerate(rows):
            row += outputs[index * len(group) : (index + 1) * len(group)]
    position = {id(tensor): index for index, tensor in enumerate(fixed + plain + hooked)}
    order = [position[id(tensor)] for tensor in tensors]
    return [list(map(row.__getitem__, order)) for row in rows]


def _alignment(tensor: Tensor) -> int:
    size = tensor.numel() * tensor.element_size()
    return size & -size


def _copy(tensors: Sequence[Tensor], devices: Devices) -> list[list[Tensor]]:
    if not tensors:
        return [[] for _ in devices]
    reals = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    _, *rows = comm.broadcast_coalesced(reals, devices)
    for index, tensor in enumerate(tensors):
        if not tensor.numel():  # torch forgets its shape
            for row, device in zip(rows, devices[1:], strict=True):
                row[index] = tensor.to(device)
        elif tensor.is_complex():
            for row in rows:
                row[index] = torch.view_as_complex(row[index]).data
    return [list(tensors), *rows]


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
