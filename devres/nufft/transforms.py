"""The three transforms, with coil maps and a basis, for arguments that have been checked."""

import math

import torch
from torch import Tensor

from devres.nufft import entry
from devres.nufft.checks import Settings, in_radians, storable
from devres.nufft.store import Store


def forward(
    store: Store,
    settings: Settings,
    x: Tensor,
    points: Tensor,
    maps: Tensor | None = None,
    basis: Tensor | None = None,
) -> Tensor:
    """From complex `(*batch, [K,] *shape)` to `(*batch, [C,] M)`."""
    if maps is not None:
        maps, coil_axis = _coil_factors(settings, maps, basis, x)
        x = x.unsqueeze(coil_axis) * maps
    y = transform(store, settings, 2, x, points)
    return y if basis is None else (y * _like(basis, y)).sum(-2)


def adjoint(
    store: Store,
    settings: Settings,
    y: Tensor,
    points: Tensor,
    maps: Tensor | None = None,
    basis: Tensor | None = None,
) -> Tensor:
    """From complex `(*batch, [C,] M)` to `(*batch, [K,] *shape)`."""
    if basis is not None:
        y = y.unsqueeze(-2) * _like(basis, y).conj()
    x = transform(store, settings, 1, y, points)
    if maps is None:
        return x
    maps, coil_axis = _coil_factors(settings, maps, basis, x)
    return (x * maps.conj()).sum(coil_axis)


def _coil_factors(
    settings: Settings, maps: Tensor, basis: Tensor | None, images: Tensor
) -> tuple[Tensor, int]:
    """The maps, shaped to multiply coil images, and the axis of the coils."""
    maps, axis = _like(maps, images), -len(settings.shape) - 1
    return (maps, axis) if basis is None else (maps.unsqueeze(axis), axis - 1)


def _like(factor: Tensor, data: Tensor) -> Tensor:
    """In the data's precision and on its device. A real factor stays real."""
    dtype = data.dtype if factor.is_complex() else _REAL[data.dtype]
    return factor.to(dtype).to(data.device)


_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def aligned(factor: Tensor, samples: Tensor) -> Tensor:
    """One number for each point, `(*leading, M)`, made ready to multiply `samples`."""
    between = [1] * (samples.ndim - factor.ndim)
    return _like(factor, samples).reshape(*factor.shape[:-1], *between, factor.shape[-1])


def type3(
    store: Store, settings: Settings, values: Tensor, points: Tensor, targets: Tensor
) -> Tensor:
    """A plan takes as many sets of targets as of points, so each is expanded to the other's."""
    ndim = max(points.ndim, targets.ndim)
    if ndim > 2:
        both = [torch.atleast_2d(each) for each in (points, targets)]
        both = [t.reshape(*t.shape[:-2], *[1] * (ndim - t.ndim), *t.shape[-2:]) for t in both]
        leading = torch.broadcast_shapes(both[0].shape[:-2], both[1].shape[:-2])
        points, targets = [each.expand(*leading, -1, -1) for each in both]
    return transform(store, settings, 3, values, points, targets)


def transform(
    store: Store,
    settings: Settings,
    kind: int,
    data: Tensor,
    points: Tensor,
    targets: Tensor | None = None,
) -> Tensor:
    """Each leading axis of the points has the size of the data's, or size 1."""
    points = storable(points, data.device)
    targets = None if targets is None else storable(targets, data.device)
    leading = points.shape[:-2]
    if not leading:
        return _transform(store, settings, kind, data, points, targets)
    # A plan takes one axis of sets of points, first. Axes that share their points go behind it.
    paired = [axis for axis, size in enumerate(leading) if size != 1]
    front = list(range(len(paired)))
    data = data.movedim(paired, front)
    sets, rest = data.shape[: len(paired)], data.shape[len(paired) :]
    data = data.reshape(math.prod(sets), *rest)
    result = _transform(store, settings, kind, data, points, targets)
    return result.reshape(*sets, *result.shape[1:]).movedim(front, paired)


def _transform(
    store: Store,
    settings: Settings,
    kind: int,
    data: Tensor,
    points: Tensor,
    targets: Tensor | None,
) -> Tensor:
    if settings.periods is not None:
        points = in_radians(points, settings.periods)
    if points.ndim > 3:
        points, targets = points.flatten(0, -3), None if targets is None else targets.flatten(0, -3)
    if torch.compiler.is_compiling():
        from devres.nufft import compiled

        plain = tuple(settings)[:6]
        if targets is not None:
            return compiled.type3(None, plain, data, points, targets)
        return compiled.transform(store.handle, store.trusts_versions, plain, kind, data, points)
    if targets is not None:
        return entry.type3(store, settings, data, points, targets)
    return entry.transform(store, store.trusts_versions, settings, kind, data, points)


def mode_numbers(settings: Settings, like: Tensor) -> list[Tensor]:
    """For each axis of the grid, shaped to multiply the modes, in the dtype of `like`."""
    numbers = []
    for axis, size in enumerate(settings.shape):
        indices = torch.arange(size, device=like.device)
        if settings.fft_order:
            indices = (indices + size // 2) % max(size, 1)
        trailing = [1] * (len(settings.shape) - axis - 1)
        numbers.append((indices - size // 2).to(like.dtype).view(size, *trailing))
    return numbers
