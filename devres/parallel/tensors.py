"""Copies a model's tensors to the devices of its replicas."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from devres.parallel import torch_private

# Below this size, starting a transfer costs more than the transfer.
_SMALL_BYTES = 32 * 2**10
# Keeps a pack under the 10 MiB that torch's own broadcast sets aside.
_PACK_LENGTH = 256


def broadcast(tensors: Sequence[Tensor], devices: list[int], detach: bool) -> list[list[Tensor]]:
    """Each device's copies of tensors that are on the first device, which shares their memory."""
    trained = [] if detach else [tensor for tensor in tensors if tensor.requires_grad]
    fixed = [tensor for tensor in tensors if detach or not tensor.requires_grad]
    # The first replica keeps the buffers themselves, so that running statistics are updated.
    copies = _copy([t.detach() if t.requires_grad else t for t in fixed], devices)
    if not trained:
        return copies
    # A shared node would call the hooks of a parameter that got no gradient, with None.
    hooked = list(filter(torch_private.has_gradient_hooks, trained))
    alone, is_hooked = [[tensor] for tensor in hooked], set(map(id, hooked))
    together = [tensor for tensor in trained if id(tensor) not in is_hooked] if hooked else trained
    sent = list(fixed)
    for group in filter(None, [together, *alone]):
        outputs, count = _Broadcast.apply(devices, *group), len(group)
        sent += group
        for index, row in enumerate(copies):
            row += outputs[index * count : (index + 1) * count]
    if not (fixed or hooked):  # in order already
        return copies
    position = {id(tensor): index for index, tensor in enumerate(sent)}
    order = [position[id(tensor)] for tensor in tensors]
    return [list(map(row.__getitem__, order)) for row in copies]


def _copy(tensors: Sequence[Tensor], devices: list[int]) -> list[list[Tensor]]:
    rows = [list(tensors) for _ in devices]
    packs, singles = _packs(tensors)
    for pack in packs:
        group = [tensors[index] for index in pack]
        copies = _transfer([torch_private.flatten(group)], devices)
        for row, (flat,) in zip(rows[1:], copies, strict=True):
            _put(row, pack, torch_private.unflatten(flat, group))
    for index in [index for index in singles if not tensors[index].numel()]:
        singles.remove(index)  # torch's broadcast would forget its shape
        for row, device in zip(rows[1:], devices[1:], strict=True):
            row[index] = tensors[index].to(torch.device(tensors[index].device.type, device))
    for group_indices in _split_complex(singles, tensors):
        copies = _transfer([tensors[index] for index in group_indices], devices)
        for row, moved in zip(rows[1:], copies, strict=True):
            _put(row, group_indices, moved)
    return rows


def _transfer(tensors: list[Tensor], devices: list[int]) -> list[list[Tensor]]:
    """Copies for every device but the first, of tensors that are all real or all complex."""
    if not tensors[0].is_complex():
        return torch_private.broadcast_coalesced(tensors, devices)[1:]
    pairs = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
    rows = torch_private.broadcast_coalesced(pairs, devices)[1:]
    return [[torch.view_as_complex(pair).data for pair in row] for row in rows]


def _split_complex(indices: list[int], tensors: Any) -> list[list[int]]:
    """Complex tensors travel as pairs of reals, which a real tensor before them could misalign."""
    groups = defaultdict(list)
    for index in indices:
        groups[tensors[index].is_complex()].append(index)
    return list(groups.values())


class _Broadcast(torch.autograd.Function):
    """Like torch's, but a parameter that no replica used gets no gradient rather than zeros.

    The difference shows once an optimizer applies weight decay or momentum to it.
    """

    @staticmethod
    def forward(ctx: Any, devices: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.devices = [torch.device(tensors[0].device.type, index) for index in devices]
        ctx.set_materialize_grads(False)
        return tuple(chain.from_iterable(_copy(tensors, devices)))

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
        for group in _split_complex(list(complete), gradients):
            by_device = list(zip(*(complete[index] for index in group), strict=True))
            _put(sums, group, torch_private.sum_over_devices(home.index, by_device))
        return None, *sums


def snapshots(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[list[Tensor]]:
    """Each device's private, detached copies of tensors that may be anywhere."""
    rows = [list(tensors) for _ in devices]
    packs, singles = _packs(tensors)
    with torch.inference_mode(False), torch.no_grad():
        for pack in packs:
            group = [tensors[index] for index in pack]
            flat = torch_private.flatten(group)
            for row, device in zip(rows, devices, strict=True):
                _put(row, pack, torch_private.unflatten(flat.to(device, copy=True), group))
        for index in singles:
            for row, device in zip(rows, devices, strict=True):
                row[index] = tensors[index].detach().to(device, copy=True)
    return rows


def _packs(tensors: Sequence[Tensor]) -> tuple[list[list[int]], list[int]]:
    """The indices of small tensors that can travel in one buffer, and those of all the others."""
    groups, singles = defaultdict(list), []
    # What travels together lies end to end. In this order each tensor starts at a multiple of the
    # largest power of two in its size, as `view_as_complex` and vectorised kernels need.
    alignments = [_alignment(tensor) for tensor in tensors]
    for index in sorted(range(len(tensors)), key=alignments.__getitem__, reverse=True):
        tensor = tensors[index]
        if (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.layout is torch.strided
            and 0 < tensor.nbytes <= _SMALL_BYTES
            and tensor.is_contiguous()
            and not tensor.is_quantized
        ):
            groups[tensor.device, tensor.dtype].append(index)
        else:
            singles.append(index)
    packs = [
        group[start : start + _PACK_LENGTH]
        for group in groups.values()
        for start in range(0, len(group), _PACK_LENGTH)
    ]
    return packs, singles


def _alignment(tensor: Tensor) -> int:
    size = 0 if tensor.is_nested else tensor.numel()
    return size & -size


def _put(row: list[Any], indices: list[int], values: Sequence[Tensor]) -> None:
    for index, value in zip(indices, values, strict=True):
        row[index] = value
