"""Where every public call arrives: check the tensors, then take the shortest way that is right."""

from typing import Any

import torch
from torch import Tensor

from devres.nufft import derivatives, learned, torch_private
from devres.nufft.checks import Settings
from devres.nufft.derivatives import needs_derivative
from devres.nufft.job import Job, Pin
from devres.nufft.operators import library, ops
from devres.nufft.store import Store

Owner = Store | Tensor | None


def transform(
    owner: Owner, trusts_versions: bool, settings: Settings, kind: int, data: Tensor, points: Tensor
) -> Tensor:
    job, history = _start(owner, trusts_versions, settings, data, points)
    return derivatives.transform(job, kind, data, history)


def type3(
    owner: Owner, settings: Settings, values: Tensor, points: Tensor, targets: Tensor
) -> Tensor:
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
    if maps is not None:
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


# A graph from torch.export or torch.jit.trace calls the operators itself, and may be trained.


def _transform_with_autograd(*inputs: Any) -> Any:
    data, points, targets, handle, kind, shape, *others = inputs
    if not any(map(needs_derivative, inputs[:3])):
        with torch_private.below_autograd():
            return ops.transform(*inputs)
    settings = Settings(tuple(shape), *others)
    if kind == 3:
        return type3(handle, settings, data, points, targets)
    return transform(handle, False, settings, kind, data, points)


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
