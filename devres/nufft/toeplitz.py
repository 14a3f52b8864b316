"""AᴴWA as a convolution: its kernel, and the record that decides when to build one.

Entry (n, n') of AᴴWA is t[n - n'], where t[m] = Σ_j w_j exp(-sign·i·k_j·m). On a grid of at
least 2N - 1 the convolution may wrap around, so it is a product in Fourier space, and since
t[-m] is the conjugate of t[m], the factor is real.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import devres
from devres.nufft import host
from devres.nufft.recipe import Recipe
from devres.nufft.checks import check_finite
from devres.nufft.transform import Transform, is_out_of_memory

# Errors on the doubled grid are relative to the operator's norm. A result may be far smaller, as
# for a smooth image and no points near the origin.
EXTRA_ACCURACY = 100

# Lengths with one of these odd parts take FFTW half the time per operation of other lengths. They
# are worth a grid that is larger by this factor.
_FAST_ODD_PARTS, _MOST_GROWTH = (1, 3, 5), 1.45


@functools.lru_cache(maxsize=256)
def padded_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    def half_length(size: int) -> int:
        exponents = range(size.bit_length() + 1)
        smooth = _first_multiple(size, [3**i * 5**j for i in exponents for j in exponents])
        fast = _first_multiple(size, _FAST_ODD_PARTS)
        return fast if (fast / smooth) ** len(shape) <= _MOST_GROWTH else smooth

    return tuple(2 * half_length(size) for size in shape)


def _first_multiple(least: int, odd_parts: Iterable[int]) -> int:
    """The first number from `least` on that is one of `odd_parts` times a power of two."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in odd_parts)


def build_kernel(recipe: Recipe, scale: float, points: Tensor, weights: Tensor | None) -> Tensor:
    """The factor in Fourier space, for unnormalised FFTs in both directions.

    `recipe` is that of the operator's type 2 transform. On the CPU the axes are reversed,
    which is the order in which the convolution meets them.
    """
    device, shape = points.device, recipe.shape
    points = torch.atleast_2d(points.cpu() if recipe.on_host else points)
    check_finite(points)
    if device.type == "cpu":
        shape, points = shape[::-1], points.flip(0)
    padded = padded_shape(shape)
    if points.is_cpu:
        host.require_memory(2 * math.prod(padded) * recipe.dtype.itemsize, "The Toeplitz kernel")

    # By symmetry the last axis needs only m >= 0: N modes, shifted by a phase to start at 0.
    # This is the conjugate of t, whose inverse FFT equals the FFT of t.
    phase = points[-1].double() * (recipe.sign * (shape[-1] // 2))
    values = torch.complex(phase.cos(), phase.sin()).to(recipe.dtype)
    values *= scale if weights is None else weights.to(values.device, values.real.dtype) * scale
    half = (*padded[:-1], shape[-1])
    one_off = recipe._replace(kind=1, shape=half, fft_order=True, batch=1, on_host=False)
    transform = Transform(one_off._replace(eps=recipe.eps / EXTRA_ACCURACY), points)
    try:
        lags = transform(1, values, half)
        if lags.is_cuda:
            torch.cuda.current_stream(device).synchronize()  # before the plan's memory is freed
    finally:
        transform.close()
    lags = torch.fft.fftshift(lags, -1)
    kernel: Tensor = torch.fft.irfftn(lags, s=padded)
    return kernel.contiguous().to(device)


class Kernel(NamedTuple):
    values: Tensor
    nbytes: int


class ToeplitzKernels(devres.DeviceResource):
    """Used as `use(data, recipe, scale, points, weights)`, where weights may be None."""

    shareable = True

    def build(
        self,
        device: torch.device,
        recipe: Recipe,
        scale: float,
        points: Tensor,
        weights: Tensor | None,
    ) -> Kernel:
        values = build_kernel(recipe, scale, points, weights)
        return Kernel(values, values.nbytes + source_nbytes(points, weights))

    def plan_nbytes(self, plan: Kernel) -> int:
        return plan.nbytes

    def is_out_of_memory(self, error: BaseException) -> bool:
        return is_out_of_memory(error)


class Tally:
    """How much `normal` has done with one set of points and weights.

    Threads may lose each other's counts, which only delays a kernel.
    """

    calls = 0
    images = 0
    wants_kernel = False


class History:
    """What outlasts the tallies on one device."""

    latest: Tally | None = None
    calls_to_do_without = 0


class Tallied(NamedTuple):
    tally: Tally
    points: Tensor
    kernel_leases: dict[object, Any]  # kept, so that the sources are compared once a call
    nbytes: int


class NormalTallies(devres.DeviceResource):
    """Used as `use(data, shape, points, weights)`. Being a resource, it notices every edit."""

    shareable = True

    def build(
        self, device: torch.device, shape: tuple[int, ...], points: Tensor, weights: Tensor | None
    ) -> Tallied:
        return Tallied(Tally(), points, {}, source_nbytes(points, weights))

    def plan_nbytes(self, plan: Tallied) -> int:
        return plan.nbytes


def source_nbytes(points: Tensor, weights: Tensor | None) -> int:
    return points.nbytes + (0 if weights is None else weights.nbytes)


def convolve_with_torch(kernel: Tensor, images: Tensor, fft_order: bool) -> Tensor:
    """Axis by axis, so that no FFT is spent on rows that are all padding or will be cut."""
    axes = range(-kernel.ndim, 0)
    shape = images.shape
    if fft_order:
        images = torch.fft.fftshift(images, tuple(axes))
    for axis in axes:
        images = torch.fft.fft(images, kernel.shape[axis], axis)
    images.mul_(kernel)
    for axis in reversed(axes):
        images = torch.fft.ifft(images, dim=axis, norm="forward").narrow(axis, 0, shape[axis])
    return torch.fft.ifftshift(images, tuple(axes)) if fft_order else images
