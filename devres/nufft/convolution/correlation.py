"""The gradients of Re⟨y, AᴴWA x⟩ by points and weights, from a correlation.

Differentiating the two transforms costs 2d + 2 of them for every coil. But that product equals
Σ_j w_j h(k_j), where h is the Fourier series of the cross-correlation of y and x, summed over coils
and images. So with many of those it is cheaper to correlate by FFT, and then evaluate h or its
slopes once: one or two transforms in all.
"""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from devres.nufft import host
from devres.nufft.checks import Settings
from devres.nufft.convolution.kernel import EXTRA_ACCURACY, padded_shape
from devres.nufft.plan import Recipe, Transform, is_within_limits, recipe_for

# Within these, the accuracy is in reach on the doubled grid too.
_LEAST_EPS, _LONGEST_AXIS = 1e-10, 2**17
_BYTES_PER_PADDED_MODE = 100  # at the peak


def can_correlate(recipe: Recipe) -> bool:
    """For an operator whose own transforms have that recipe."""
    padded = padded_shape(recipe.shape)
    return (
        recipe.eps >= _LEAST_EPS
        and max(recipe.shape) <= _LONGEST_AXIS
        and is_within_limits(recipe._replace(shape=padded))
        and host.has_memory(_BYTES_PER_PADDED_MODE * math.prod(padded))
    )


def gradients(
    settings: Settings,
    eps: float,
    x: Tensor,
    y: Tensor,
    points: Tensor,
    weights: Tensor | None,
    maps: Tensor | None,
    names: Sequence[str],
) -> dict[str, Tensor]:
    """For one set of points and real weights, on the CPU. The results are in double precision."""
    host.note_threads(torch.get_num_threads())
    factors = torch.ones((), device="cpu") if weights is None else weights.cpu().flatten()
    for dtype in x.dtype, torch.complex128:
        spectrum = _cross_spectrum(settings, dtype, x, y, maps)
        found = _evaluate(settings, eps, points, spectrum, names)

        # Rounding adds noise in proportion to the whole spectrum. It shows if the points miss the
        # spectrum's peak, and then the work is done again in double precision.
        level = float(spectrum.double().square().mean().sqrt()) * settings.scale**2
        noise, is_clear = torch.finfo(spectrum.dtype).eps * level, True
        for name, values in found.items():
            gains = values.new_ones(values.shape[-1])
            if name == "points":
                values *= factors
                gains *= factors * (math.hypot(*settings.shape) / 2)
            is_clear &= bool(noise * gains.norm() <= eps * values.norm())
        if is_clear or dtype == torch.complex128:
            break
    if "points" in found and settings.periods is not None:
        found["points"] *= 2 * math.pi / found["points"].new_tensor(settings.periods)[:, None]
    return found


def _cross_spectrum(
    settings: Settings, dtype: torch.dtype, x: Tensor, y: Tensor, maps: Tensor | None
) -> Tensor:
    """Σ Re(conj(FFT(S y))·FFT(S x)) on the padded grid, one image and coil at a time."""
    padded, batch = padded_shape(settings.shape), x.shape[: -len(settings.shape)]

    def spectrum(image: Tensor, coil: Tensor | None) -> Tensor:
        image = image.to(dtype) if coil is None else image.to(dtype) * coil.cpu().to(dtype)
        image = torch.fft.fftshift(image) if settings.fft_order else image
        for size in reversed(padded):  # each axis in turn as the last, where FFTs are quickest
            image = torch.fft.fft(image.contiguous(), size).movedim(-1, 0)
        return torch.view_as_real(image)

    if maps is not None:
        maps = maps.expand(*batch, *maps.shape[-len(padded) - 1 :])
    total = None
    for index in np.ndindex(batch):
        for coil in [None] if maps is None else maps[index]:
            pair = spectrum(x[index], coil), spectrum(y[index], coil)
            total = pair[0] * pair[1] if total is None else total.addcmul_(*pair)
    assert total is not None
    return total[..., 0] + total[..., 1]


def _evaluate(
    settings: Settings, eps: float, points: Tensor, spectrum: Tensor, names: Sequence[str]
) -> dict[str, Tensor]:
    """At the points, the slopes of h along each axis and its values, as far as `names` need them.

    h(k) = Σ_m r_m exp(-sign·i·k·m) has the square of the images' dynamic range. Its peak would
    swamp the outer points' gradients in single precision, and also if only half of the
    Hermitian r were transformed, since that cut spreads the peak along an axis.
    """
    eps, shape = max(eps / EXTRA_ACCURACY, _LEAST_EPS), tuple(spectrum.shape)
    doubled = Settings(shape, eps, -settings.sign, True, None, settings.backend, settings.periods)
    lags = torch.fft.fftn(spectrum.double(), norm="forward")
    factors = [lags.new_ones(())] if "weights" in names else []
    for axis, size in enumerate(shape if "points" in names else ()):
        numbers = torch.fft.fftfreq(size, 1 / size, dtype=torch.float64, device="cpu")
        factors.append(doubled.sign * 1j * numbers.view(size, *[1] * (len(shape) - axis - 1)))

    rows: list[Tensor] = []
    count = points.shape[-1]
    recipe = recipe_for(2, doubled, lags.dtype, lags.device, 1, count + lags.numel())
    with contextlib.closing(Transform(recipe, points.cpu(), once=True)) as transform:
        for first in range(0, len(factors), 2):  # all are real, so one transform carries two
            pair = factors[first : first + 2]
            factor = pair[0] if len(pair) == 1 else pair[0] + 1j * pair[1]
            both = transform(2, (lags * factor).contiguous(), (count,)) * settings.scale**2
            rows += torch.view_as_real(both).unbind(-1)[: len(pair)]
    found = {"weights": rows.pop(0)} if "weights" in names else {}
    return found | ({"points": torch.stack(rows)} if rows else {})
