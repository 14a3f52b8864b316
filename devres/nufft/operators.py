"""The computations as torch operators, for whatever traces or intercepts them.

Eager calls go straight to the computation: the dispatcher would double the overhead of a small
transform. `derivatives` gives these operators their autograd kernels.
"""

from typing import Any

import torch
from torch import Tensor

from devres.nufft.checks import Settings
from devres.nufft.job import Job, Pin, result_shape, run_transform
from devres.nufft.normal import run_normal
from devres.nufft.store import find_store
from devres.nufft.torch_private import (
    below_autograd,
    has_own_memory,
    is_intercepted,
    never_compiled,
)

_SETTINGS = "SymInt[] shape, float? eps, int sign, bool fft_order, str? norm, str backend"
# A replayed CUDA graph would skip the check that the points are unchanged.
_TAGS = (torch.Tag.cudagraph_unsafe,)

library = torch.library.Library("devres_nufft", "DEF")
library.define(
    "transform(Tensor data, Tensor points, Tensor? targets, Tensor? handle, int kind, "
    f"{_SETTINGS}) -> Tensor",
    tags=_TAGS,
)
library.define(
    "normal(Tensor x, Tensor points, Tensor? weights, Tensor? maps, Tensor? handle, "
    f"{_SETTINGS}) -> Tensor",
    tags=_TAGS,
)
# A compiler would drop a plain clone, or put it off until backward, when it is too late.
library.define("snapshot(Tensor points) -> Tensor")
ops = torch.ops.devres_nufft


@never_compiled
def _transform(
    data: Tensor,
    points: Tensor,
    targets: Tensor | None,
    handle: Tensor | None,
    kind: int,
    shape: list[int],
    *others: Any,
) -> Tensor:
    settings = Settings(tuple(shape), *others)
    return run_transform(find_store(handle), settings, kind, data, points, targets)


def _transform_shape(
    data: Tensor,
    points: Tensor,
    targets: Tensor | None,
    handle: Tensor | None,
    kind: int,
    shape: list[int],
    *others: Any,
) -> Tensor:
    return data.new_empty(result_shape(kind, data, points, targets, tuple(shape)))


@never_compiled
def _normal(
    x: Tensor,
    points: Tensor,
    weights: Tensor | None,
    maps: Tensor | None,
    handle: Tensor | None,
    shape: list[int],
    *others: Any,
) -> Tensor:
    settings = Settings(tuple(shape), *others)
    store = find_store(handle)
    return run_normal(store, settings, x, weights, maps, Pin(points, store.trusts_versions))


def _like_first(first: Tensor, *others: Any) -> Tensor:
    return first.new_empty(first.shape)


def _snapshot(points: Tensor) -> Tensor:
    return points.clone(memory_format=torch.contiguous_format)


for _name, _compute, _shape in (
    ("transform", _transform, _transform_shape),
    ("normal", _normal, _like_first),
    ("snapshot", _snapshot, _like_first),
):
    library.impl(_name, _compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"devres_nufft::{_name}", _shape, lib=library)


def can_run_directly(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and not has_own_memory(tensor):
            return False
    return not is_intercepted()


def _traceable(pin: Pin) -> Tensor:
    if pin.snapshot is None:
        if pin.trusts_versions and pin.source.is_cuda and not has_own_memory(pin.source):
            return pin.source  # comparing a copy would stall; the compiled graph checks versions
        pin.snapshot = ops.snapshot(pin.source)
    return pin.snapshot


def compute_transform(
    job: Job, kind: int, data: Tensor, points: Any, targets: Tensor | None
) -> Tensor:
    pin = job.pin
    given = points if pin is None else pin.source
    if can_run_directly(data, given, targets):
        return run_transform(job.store, job.settings, kind, data, given, targets, pin)
    with below_autograd():
        return transform_by_operator(job, kind, data, points if pin is None else None, targets)


def transform_by_operator(
    job: Job, kind: int, data: Tensor, points: Tensor | None, targets: Tensor | None
) -> Tensor:
    if points is None and job.pin is not None:
        points = _traceable(job.pin)
    result: Tensor = ops.transform(data, points, targets, job.handle, kind, *job.settings[:6])
    return result


def compute_normal(job: Job, x: Tensor, weights: Tensor | None, maps: Tensor | None) -> Tensor:
    pin = job.pin
    assert pin is not None
    if can_run_directly(x, pin.source, weights, maps):
        return run_normal(job.store, job.settings, x, weights, maps, pin)
    with below_autograd():
        return normal_by_operator(job, x, weights, maps)


def normal_by_operator(job: Job, x: Tensor, weights: Tensor | None, maps: Tensor | None) -> Tensor:
    assert job.pin is not None
    result: Tensor = ops.normal(
        x, _traceable(job.pin), weights, maps, job.handle, *job.settings[:6]
    )
    return result
