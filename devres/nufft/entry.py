"""Where every public call arrives: check the tensors, then take the shortest way that is right."""

import functools
from typing import Any

import torch
from torch import Tensor

from devres.nufft import derivatives, host, learned, torch_private
from devres.nufft.derivatives import needs_derivative
from devres.nufft.job import Job, Pin, plain_values, route
from devres.nufft.operators import library, ops
from devres.nufft.recipe import Recipe
from devres.nufft.settings import Settings, as_complex, check_data, check_points, check_tensor
from devres.nufft.store import Store

Owner = Store | Tensor | None


def transform(
    owner: Owner,
    trusts_versions: bool,
    settings: Settings,
    kind: int,
    name: str,
    data: Tensor,
    points: Tensor,
) -> Tensor:
    """Type 1 or 2. `name` is what the caller knows the data as."""
    if isinstance(owner, Store) and torch_private.are_ordinary(data, points):
        recipe, shape = _shortcut(
            kind, name, settings, data.shape, data.dtype, data.device,
            points.shape, points.dtype, host.thread_count(),
        )  # fmt: skip
        if recipe is not None:
            with torch_private.child(owner, "transforms").use(data, recipe, points) as plan:
                out: Tensor = plan(kind, plain_values(data), shape)
            return out if settings.norm is None else out.mul_(settings.scale)
    _check_transform(settings, kind, name, data, points)
    data = as_complex(data)
    job, history = _start(owner, trusts_versions, settings, data, points)
    return derivatives.transform(job, kind, data, history)


def _check_transform(
    settings: Settings, kind: int, name: str, data: Tensor, points: Tensor
) -> None:
    check_points(points, len(settings.shape))
    check_data(data, settings.shape if kind == 2 else (points.shape[-1],), points, name)


@functools.lru_cache(maxsize=512)
def _shortcut(
    kind: int,
    name: str,
    settings: Settings,
    data_shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    points_shape: torch.Size,
    points_dtype: torch.dtype,
    threads: int,
) -> tuple[Recipe | None, tuple[int, ...]]:
    """Check and route each kind of call once: a small transform would feel it every time."""
    data = torch.empty(data_shape, dtype=dtype, device="meta")
    points = torch.empty(points_shape, dtype=points_dtype, device="meta")
    _check_transform(settings, kind, name, data, points)
    if dtype not in (torch.complex64, torch.complex128):
        return None, ()
    return route(settings, kind, data, points, None, device)


def type3(
    owner: Owner, settings: Settings, values: Tensor, points: Tensor, targets: Tensor
) -> Tensor:
    check_points(targets, check_points(points), "targets")
    check_data(values, (points.shape[-1],), points, "values")
    check_data(values, (points.shape[-1],), targets, "values")
    values = as_complex(values)
    both = [points, targets]
    if any(map(needs_derivative, (values, *both))):
        both = [_copy_with_history(_frozen(owner, each), values.device) for each in both]
    if max(points.ndim, targets.ndim) == 3:
        both = [torch.atleast_2d(each) for each in both]
        both = [each.expand(len(values), *each.shape[-2:]) for each in both]
    return derivatives.transform(Job(owner, settings), 3, values, *both)


def normal(
    owner: Owner,
    trusts_versions: bool,
    settings: Settings,
    x: Tensor,
    points: Tensor,
    weights: Tensor | None,
    maps: Tensor | None,
) -> Tensor:
    check_points(points, len(settings.shape))
    check_data(x, settings.shape, points, "x")
    x = as_complex(x)
    if weights is not None:
        _check_weights(weights, points, x)
    if maps is not None:
        _check_maps(maps, settings.shape, x)
        if maps.dtype != x.dtype or maps.device != x.device:
            maps = maps.to(x.device, x.dtype)
    job, history = _start(owner, trusts_versions, settings, x, points)
    return learned.normal(job, x, history, weights, maps)


def _start(
    owner: Owner, trusts_versions: bool, settings: Settings, data: Tensor, points: Tensor
) -> tuple[Job, Tensor | None]:
    """The job, and the points as its derivatives should see them."""
    if torch_private.is_wrapped_by_transform(points):
        return Job(owner, settings), _copy_with_history(_frozen(owner, points), data.device)
    history = _copy_with_history(points, data.device) if needs_derivative(points) else None
    return Job(owner, settings, Pin(points, trusts_versions)), history


def _frozen(owner: Owner, points: Tensor) -> Tensor:
    """For points without a pin, whose plain copy a compiler would drop."""
    return points if isinstance(owner, Store) else derivatives.Snapshot.apply(points)


def _copy_with_history(points: Tensor, device: torch.device) -> Tensor:
    return torch.atleast_2d(points.to(device, copy=True))


def _check_weights(weights: Tensor, points: Tensor, x: Tensor) -> None:
    check_tensor(weights, "weights")
    count = points.shape[-1]
    allowed = [(count,), (points.shape[0], count)] if points.ndim == 3 else [(count,)]
    if tuple(weights.shape) not in allowed:
        raise ValueError(
            f"weights must have shape {' or '.join(map(str, allowed))}, one for each point, but "
            f"have {tuple(weights.shape)}."
        )
    if weights.is_meta and not x.is_meta:
        raise ValueError("The weights are on the meta device, and so have no values.")


def _check_maps(maps: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    check_tensor(maps, "maps")
    ndim = len(shape)
    batch, own_batch = x.shape[:-ndim], maps.shape[: -ndim - 1]
    pairs = zip(reversed(own_batch), reversed(batch), strict=False)
    fits = len(own_batch) <= len(batch) and all(own in (1, size) for own, size in pairs)
    if maps.ndim <= ndim or maps.shape[-ndim:] != shape or not fits:
        raise ValueError(
            f"maps must have shape (C, {', '.join(map(str, shape))}), coils first, but have "
            f"{tuple(maps.shape)}. Any axes before the coils must match the batch of x, "
            f"{tuple(batch)}."
        )


# A graph from torch.export or torch.jit.trace calls the operators itself, and may be trained.


def _transform_with_autograd(*inputs: Any) -> Any:
    data, points, targets, handle, kind, shape, *others = inputs
    if not any(map(needs_derivative, inputs[:3])):
        with torch_private.below_autograd():
            return ops.transform(*inputs)
    settings = Settings(tuple(shape), *others)
    if kind == 3:
        return type3(handle, settings, data, points, targets)
    return transform(handle, False, settings, kind, "data", data, points)


def _normal_with_autograd(*inputs: Any) -> Any:
    x, points, weights, maps, handle, shape, *others = inputs
    if not any(map(needs_derivative, inputs[:4])):
        with torch_private.below_autograd():
            return ops.normal(*inputs)
    return normal(handle, False, Settings(tuple(shape), *others), x, points, weights, maps)


def _snapshot_with_autograd(points: Tensor) -> Any:
    if needs_derivative(points):
        return points.clone()
    with torch_private.below_autograd():
        return ops.snapshot(points)


library.impl("snapshot", _snapshot_with_autograd, "Autograd")
library.impl("transform", _transform_with_autograd, "Autograd")
library.impl("normal", _normal_with_autograd, "Autograd")
