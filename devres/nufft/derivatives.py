"""Reverse-mode, forward-mode and vmap rules.

Each rule is written in terms of the transforms themselves, so derivatives of any order follow.
With A the type 2 transform and n_a the mode numbers along axis a, the derivative of (A x)_j by
the coordinate k_aj is sign·i·A(n_a x)_j. Type 1 is its adjoint. Type 3 is the same with the
other set's coordinates for mode numbers.

Where the job has a pin, `points` only ties the result to the points' history, and is None if
they have none.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from devres.nufft import torch_private
from devres.nufft.job import Job
from devres.nufft.operators import (
    compute_normal,
    compute_transform,
    normal_by_operator,
    ops,
    transform_by_operator,
)

# The only one that torch has. It must be named, as a compiled graph leaves the default unset.
_DUAL_LEVEL = 0


def needs_derivative(tensor: Tensor | None) -> bool:
    """Also true where one cannot tell, as under vmap, whose wrapper hides the tensor within."""
    if tensor is None:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if torch_private.is_wrapped_by_transform(tensor) or _needs_operator(tensor):
        return True
    return forward_ad.unpack_dual(tensor, level=_DUAL_LEVEL).tangent is not None


def transform(
    job: Job, kind: int, data: Tensor, points: Tensor | None, targets: Tensor | None = None
) -> Tensor:
    if _needs_operator(data):
        return transform_by_operator(job, kind, data, points, targets)
    if torch_private.are_transforms_active() or any(map(needs_derivative, (data, points, targets))):
        result: Tensor = _Transform.apply(data, points, targets, job, kind)
        return result
    return compute_transform(job, kind, data, points, targets)


def normal(job: Job, x: Tensor, weights: Tensor | None, maps: Tensor | None) -> Tensor:
    """For a pinned job, and points, weights and maps that need no derivative."""
    if _needs_operator(x):
        return normal_by_operator(job, x, weights, maps)
    if torch_private.are_transforms_active() or needs_derivative(x):
        result: Tensor = _Normal.apply(x, weights, maps, job)
        return result
    return compute_normal(job, x, weights, maps)


def _needs_operator(data: Tensor) -> bool:
    """The old vmap drops an autograd function's history, and torch.jit.trace cannot record ours.

    Both handle an operator, whose autograd kernel then leads back here.
    """
    return torch_private.is_batched_by_old_vmap(data) or torch_private.is_jit_tracing()


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        data, points, targets, job, kind = inputs
        return compute_transform(job, kind, data, points, targets)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        data, points, targets, ctx.job, ctx.kind = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(data if any(ctx.needs_input_grad[1:]) else None, points, targets)
        ctx.save_for_forward(data, points, targets)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        data, points, targets = ctx.saved_tensors
        (grad,), job, kind = grads, take_job(ctx), ctx.kind
        if grad is None:
            return (None,) * 5
        wants_data, wants_points, wants_targets = ctx.needs_input_grad[:3]
        by_data = by_points = by_targets = None
        if kind == 3:
            back = _reversed(job)
            if wants_data:
                by_data = transform(back, 3, grad, targets, points)
            if wants_points:
                by_points = _gradient(back, data, _slopes(back, grad, targets, points), points)
            if wants_targets:
                by_targets = _gradient(job, grad, _slopes(job, data, points, targets), targets)
        else:
            if wants_data:
                by_data = transform(job, 3 - kind, grad, points)
            if wants_points:
                modes, values = (data, grad) if kind == 2 else (grad, data)
                by_points = _gradient(job, values, _slopes(job, modes, points), points)
        return by_data, by_points, by_targets, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        # torch turns forward mode off here, which would make an enclosing jvp see zero.
        with torch_private.forward_mode_enabled():
            data, points, targets = map(_primal, ctx.saved_tensors)
            terms = _tangent_terms(ctx.job, ctx.kind, data, points, targets, *tangents[:3])
            return sum(terms, next(terms))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        data, points, targets, job, kind = inputs
        if job.pin is not None or (in_dims[1] is None and in_dims[2] is None):
            paired = (points if job.pin is None else job.pin.source).ndim == 3
            axis = 1 if paired else 0
            return transform(job, kind, data.movedim(in_dims[0], axis), points, targets), axis

        def in_front(tensor: Tensor, axis: int | None) -> Tensor:
            if axis is None:
                return tensor.expand(info.batch_size, *tensor.shape)
            return tensor.movedim(axis, 0)

        given = [
            in_front(*pair)
            for pair in zip(inputs[:3], in_dims, strict=False)
            if pair[0] is not None
        ]
        if given[1].ndim == 3:
            return transform(job, kind, *given), 0
        result = transform(job, kind, *(each.flatten(0, 1) for each in given))
        return result.unflatten(0, given[1].shape[:2]), 0


class _Normal(torch.autograd.Function):
    """Linear and self-adjoint, and so its own derivative in either mode."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        x, weights, maps, job = inputs
        return compute_normal(job, x, weights, maps)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, weights, maps, ctx.job = inputs
        ctx.save_for_backward(weights, maps)
        ctx.save_for_forward(weights, maps)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weights, maps = ctx.saved_tensors
        return normal(take_job(ctx), grads[0], weights, maps), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        with torch_private.forward_mode_enabled():
            return normal(ctx.job, tangents[0], *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        x, weights, maps, job = inputs
        return normal(job, x.movedim(in_dims[0], 0), weights, maps), 0


class Snapshot(torch.autograd.Function):
    """A copy of the points that a compiler cannot leave out."""

    @staticmethod
    def forward(*inputs: Tensor) -> Any:
        with torch_private.below_autograd():
            return ops.snapshot(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0]

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        return Snapshot.apply(*inputs), in_dims[0]


# `apply` asks for the signature on every call, and working it out is slow.
for _forward in _Transform.forward, _Normal.forward:
    vars(_forward)["__signature__"] = inspect.signature(_forward)


def take_job(ctx: Any) -> Job:
    """Let go of it with the saved tensors, so that a kept loss holds no points and no plans."""
    job: Job = ctx.job
    if torch_private.is_last_backward():
        del ctx.job
    return job


def _reversed(job: Job) -> Job:
    return dataclasses.replace(job, settings=job.settings._replace(sign=-job.settings.sign))


def _primal(tensor: Any) -> Any:
    return None if tensor is None else forward_ad.unpack_dual(tensor, level=_DUAL_LEVEL).primal


def mode_numbers(job: Job, like: Tensor) -> Iterator[Tensor]:
    """For each axis of the grid, shaped to multiply the modes."""
    shape = job.settings.shape
    for axis, size in enumerate(shape):
        numbers = torch.arange(size, device=like.device)
        if job.settings.fft_order:
            numbers = (numbers + size // 2) % max(size, 1)
        trailing = (1,) * (len(shape) - axis - 1)
        yield (numbers - size // 2).to(like.dtype).view(size, *trailing)


def _rows(points: Tensor, values: Tensor) -> list[Tensor]:
    """For each axis, the coordinates shaped to multiply values at those points."""
    rows = points.to(values.dtype.to_real()).unbind(-2)
    if points.ndim == 2:
        return list(rows)
    between = (1,) * (values.ndim - 2)
    return [row.reshape(row.shape[0], *between, row.shape[1]) for row in rows]


def _slopes(job: Job, data: Tensor, points: Any, targets: Tensor | None = None) -> Iterator[Tensor]:
    """For each axis, the derivative of a type 2 or 3 result by its own coordinate, over sign·i.

    One transform per axis, rather than one of a stack, reuses the forward pass's plan.
    """
    for factor in mode_numbers(job, data) if targets is None else _rows(points, data):
        yield transform(job, 2 if targets is None else 3, data * factor, points, targets)


def _gradient(job: Job, values: Tensor, slopes: Iterator[Tensor], points: Tensor) -> Tensor:
    """Re(conj(values) · sign·i · slope) for each axis, summed over the batch."""
    batch = tuple(range(points.ndim - 2, values.ndim - 1))
    conjugate = values.conj().resolve_conj()
    products = (conjugate * slope for slope in slopes)
    rows = [product.sum(batch) if batch else product for product in products]
    return (torch.stack(rows, -2).imag * -job.settings.sign).to(points.dtype)


def _tangent_terms(
    job: Job,
    kind: int,
    data: Tensor,
    points: Any,
    targets: Any,
    by_data: Tensor | None,
    by_points: Tensor | None,
    by_targets: Tensor | None,
) -> Iterator[Tensor]:
    turn = job.settings.sign * 1j
    if by_data is not None:
        yield transform(job, kind, by_data, points, targets)
    by_outputs, by_inputs = (by_points, None) if kind == 2 else (by_targets, by_points)
    if by_outputs is not None:
        for axis, slope in enumerate(_slopes(job, data, points, targets)):
            yield turn * _rows(by_outputs, slope)[axis] * slope
    if by_inputs is not None:
        for axis, row in enumerate(_rows(by_inputs, data)):
            moved = transform(job, kind, data * row, points, targets)
            if kind == 1:
                yield -turn * list(mode_numbers(job, moved))[axis] * moved
            else:
                yield turn * _rows(targets, moved)[axis] * moved
