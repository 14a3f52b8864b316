"""The normal operator where points or weights need a derivative.

Differentiating its two transforms costs 2d + 1 more for every coil. But for a gradient g of the
result, Re <g, AᴴWA x> = Σ_j w_j h(k_j), where h is the Fourier series of the cross-correlation of
g and x, summed over coils and images. So with many of those it is cheaper to correlate by FFT,
and then evaluate h or its slopes once: one or two transforms in all.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from devres.nufft import derivatives, host, torch_private
from devres.nufft.costs import estimate
from devres.nufft.derivatives import needs_derivative
from devres.nufft.job import Job
from devres.nufft.normal import has_room_to_double
from devres.nufft.operators import can_run_directly, compute_normal
from devres.nufft.recipe import recipe_for
from devres.nufft.settings import Settings
from devres.nufft.toeplitz import EXTRA_ACCURACY, padded_shape

# Within these, the accuracy is in reach on the doubled grid too.
_LEAST_EPS, _LONGEST_AXIS = 1e-10, 2**17
_BYTES_PER_PADDED_MODE = 100  # at the peak of the backward pass


def normal(
    job: Job, x: Tensor, points: Tensor | None, weights: Tensor | None, maps: Tensor | None
) -> Tensor:
    """Any case at all. `points` is their history, as in `derivatives`."""
    ndim = len(job.settings.shape)
    if maps is not None and (maps.ndim > ndim + 1 or needs_derivative(maps)):
        coils = normal(job, x.unsqueeze(-ndim - 1) * maps, points, weights, None)
        return _combine(coils, maps, ndim)

    # A kernel serves one set of points, and is real for real weights only.
    is_real = weights is None or not weights.is_complex()
    if job.pin is not None and job.pin.source.ndim < 3 and is_real:
        if not (needs_derivative(points) or needs_derivative(weights)):
            return derivatives.normal(job, x, weights, maps)
        if _is_worth_correlating(job, x, job.pin.source, weights, maps):
            result: Tensor = _Correlated.apply(x, points, weights, maps, job)
            return result

    coils = x if maps is None else x.unsqueeze(-ndim - 1) * maps
    samples = derivatives.transform(job, 2, coils, points)
    if weights is not None:
        if weights.ndim == 2:
            weights = weights.unflatten(0, (len(weights), *(1,) * (samples.ndim - 2)))
        samples = samples * weights.to(x.device, x.dtype.to_real() if is_real else x.dtype)
    coils = derivatives.transform(job, 1, samples, points)
    return coils if maps is None else _combine(coils, maps, ndim)


def _combine(coils: Tensor, maps: Tensor, ndim: int) -> Tensor:
    # torch.vmap has no rule for the physical conjugate, and the old vmap trips over the lazy one.
    conjugate = maps.conj() if torch_private.are_transforms_active() else maps.conj_physical()
    return (coils * conjugate).sum(-ndim - 1)


def _is_worth_correlating(
    job: Job, x: Tensor, points: Tensor, weights: Tensor | None, maps: Tensor | None
) -> bool:
    """Only in eager reverse mode, and only on the CPU, where the costs were measured."""
    if not (x.is_cpu and can_run_directly(x, points, weights, maps)):
        return False
    shape, count = job.settings.shape, points.shape[-1]
    if torch_private.is_in_forward_mode() or not (x.numel() and count):
        return False
    recipe = recipe_for(2, job.settings, x.dtype, x.device, 1, 1)
    costs = estimate(shape, count, recipe.eps, recipe.backend)
    coils = 1 if maps is None else len(maps)
    images = x.numel() // math.prod(shape) * coils
    return (
        recipe.eps >= _LEAST_EPS
        and max(shape) <= _LONGEST_AXIS
        and images * costs.gradient_saving_per_image > costs.gradient
        and has_room_to_double(recipe, x, points, weights, coils)
        and host.has_memory(_BYTES_PER_PADDED_MODE * math.prod(padded_shape(shape)))
    )


class _Correlated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, points, weights, maps, ctx.job = inputs
        ctx.save_for_backward(x, points, weights, maps)
        return compute_normal(ctx.job, x, weights, maps)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, points, weights, maps = ctx.saved_tensors
        (grad,), job = grads, derivatives.take_job(ctx)
        wants_x, wants_points, wants_weights = ctx.needs_input_grad[:3]
        by_x = normal(job, grad, points, weights, maps) if wants_x else None
        by_points = by_weights = None
        eps = recipe_for(2, job.settings, x.dtype, x.device, 1, 1).eps
        for dtype in x.dtype, torch.complex128:
            spectrum = _cross_spectrum(job, x.to(dtype), grad.to(dtype), maps)
            rows = _evaluate(job, eps, spectrum, points, wants_points, wants_weights)
            if dtype == torch.complex128 or _is_clear_of_rounding(
                job, eps, spectrum, rows, weights, wants_points
            ):
                break
        if wants_weights:
            by_weights = rows.pop().to(weights.device, weights.dtype)
        if wants_points:
            by_points = torch.stack(rows) if weights is None else torch.stack(rows) * weights.cpu()
            by_points = by_points.to(points.dtype)
        return by_x, by_points, by_weights, None, None


def _cross_spectrum(job: Job, x: Tensor, grad: Tensor, maps: Tensor | None) -> Tensor:
    """Σ Re(conj(FFT(S g)) · FFT(S x)) on the padded grid, one image and coil at a time."""
    shape = job.settings.shape
    padded = padded_shape(shape)

    def spectrum(image: Tensor, coil: Tensor | None) -> Tensor:
        image = image if coil is None else image * coil
        image = torch.fft.fftshift(image) if job.settings.fft_order else image
        for size in reversed(padded):  # each axis in turn as the last, where FFTs are quickest
            image = torch.fft.fft(image.contiguous(), size).movedim(-1, 0)
        return torch.view_as_real(image)

    total = None
    for ours, theirs in zip(x.reshape(-1, *shape), grad.reshape(-1, *shape), strict=True):
        for coil in [None] if maps is None else maps:
            pair = spectrum(ours, coil), spectrum(theirs, coil)
            total = pair[0] * pair[1] if total is None else torch.addcmul(total, *pair)
    assert total is not None
    return total[..., 0] + total[..., 1]


def _evaluate(
    job: Job, eps: float, spectrum: Tensor, points: Tensor | None, slopes: bool, values: bool
) -> list[Tensor]:
    """At the points, the slopes along each axis and then the values of h, as asked.

    h(k) = Σ_m r_m exp(-sign·i·k·m) has the square of the images' dynamic range. Its peak would
    swamp the outer points' gradients in single precision, and also if only half of the
    Hermitian r were transformed, since that cut spreads the peak along an axis.
    """
    settings = job.settings
    eps = max(eps / EXTRA_ACCURACY, _LEAST_EPS)
    doubled = Settings(tuple(spectrum.shape), eps, -settings.sign, True, None, settings.backend)
    job = dataclasses.replace(job, settings=doubled)
    lags = torch.fft.fftn(spectrum.double(), norm="forward")
    factors = [m * (doubled.sign * 1j) for m in derivatives.mode_numbers(job, lags) if slopes]
    factors += [lags.new_ones(())] if values else []

    rows: list[Tensor] = []
    for first in range(0, len(factors), 2):  # all are real, so one transform carries two
        pair = factors[first : first + 2]
        factor = pair[0] if len(pair) == 1 else pair[0] + 1j * pair[1]
        both = derivatives.transform(job, 2, lags * factor, points) * settings.scale**2
        rows += torch.view_as_real(both).unbind(-1)[: len(pair)]
    return rows


def _is_clear_of_rounding(
    job: Job, eps: float, spectrum: Tensor, rows: list[Tensor], weights: Tensor | None, slopes: bool
) -> bool:
    """Whether single precision was enough. It is not where the points miss the spectrum's peak."""
    if not can_run_directly(spectrum):  # batched, so that there is no one answer
        return False
    shape = job.settings.shape
    with torch.no_grad():
        level = float(spectrum.double().square().mean().sqrt()) * job.settings.scale**2
        noise = torch.finfo(spectrum.dtype).eps * level
        ones = torch.ones_like(rows[0])
        checks = [(rows[-1], ones)] if len(rows) > slopes * len(shape) else []
        if slopes:
            factor = ones if weights is None else weights.cpu().double()
            checks += [(torch.stack(rows[: len(shape)]) * factor, factor * math.hypot(*shape) / 2)]
        return all(noise * gain.norm() <= eps * result.norm() for result, gain in checks)
