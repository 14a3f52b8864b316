"""What the ways of computing `normal` and its gradient cost, so as to choose between them."""

import functools
import math
from typing import NamedTuple

from devres.nufft.toeplitz import padded_shape


class Costs(NamedTuple):
    """Rough times in nanoseconds, fitted on one CPU core. Only their ratios matter."""

    saving_per_image: float  # of a convolution over two transforms
    kernel: float
    gradient_saving_per_image: float  # of a correlation over differentiating the transforms
    gradient: float


@functools.lru_cache(maxsize=256)
def estimate(shape: tuple[int, ...], count: int, eps: float, backend: str) -> Costs:
    ndim, modes, padded = len(shape), math.prod(shape), math.prod(padded_shape(shape))

    def fft(size: float) -> float:
        return 0.22 * size * math.log2(size + 1)

    def transform(modes: int) -> float:
        width = 2 - math.log10(eps)
        spreading = count * (15 + (1.5, 0.5, 0.35)[ndim - 1] * width**ndim)
        slowness = 1.4 if backend == "finufft" else 1.0
        return 20_000 + slowness * (spreading + 2 * fft(1.35**ndim * modes))

    convolution = 10_000 + (2.6, 1.3, 1.1)[ndim - 1] * fft(padded)
    doubled = 1.5 * transform(padded // 2)  # at a higher accuracy
    return Costs(
        saving_per_image=2 * transform(modes) - convolution,
        kernel=500_000 + 40 * count + doubled + 2 * fft(padded),
        gradient_saving_per_image=(2 * ndim + 1) * transform(modes) - 150_000 - 4 * fft(padded),
        gradient=1_000_000
        + 100 * count
        + (ndim + 1) // 2 * 2 * transform(padded)
        + 4 * fft(padded),
    )
