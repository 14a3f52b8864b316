"""Whether a convolution beats transforms, judged by rough times in nanoseconds.

They were fitted on one CPU core, and only their ratios matter. They leave out the backend and the
device, so that a call takes the same method on every machine.
"""

import functools
import math

from devres.nufft.convolution.kernel import KernelForm, arrange, padded_shape

# `normal` is for iterating: a kernel has this many images, coils included, in which to pay off.
_EXPECTED_IMAGES = 200
_MARGIN = 0.85  # a near tie goes to the transforms, which need less memory
# From here on, convolving a single image takes a device over 12 GiB, and cuFINUFFT cannot build the
# kernel. It lies between 384³ and 448³.
_MOST_PADDED_MODES = 2**29


@functools.lru_cache(maxsize=256)
def kernel_pays(shape: tuple[int, ...], count: int, eps: float, form: KernelForm) -> bool:
    padded, channels = math.prod(padded_shape(shape)), form.channels
    transforms = 2 * channels * _transform(len(shape), math.prod(shape), count, eps)
    convolution = 10_000 + channels * (2.6, 1.3, 1.1)[len(shape) - 1] * _fft(padded)
    mixing = 0.3 * (channels**2 - 1) * padded
    plane = 40 * count + 1.5 * _transform(len(shape), padded // 2, count, eps) + 2 * _fft(padded)
    kernel = 500_000 + len(arrange(form)[0]) * plane
    saving = _MARGIN * transforms - convolution - mixing
    return padded <= _MOST_PADDED_MODES and _EXPECTED_IMAGES * saving > kernel


def correlation_pays(shape: tuple[int, ...], count: int, eps: float, images: int) -> bool:
    """Against differentiating the transforms, for the gradient by points or weights."""
    ndim, padded = len(shape), math.prod(padded_shape(shape))
    transforms = (2 * ndim + 2) * _transform(ndim, math.prod(shape), count, eps)
    evaluations = (ndim + 1) // 2 * 2 * _transform(ndim, padded, count, eps)
    once = 1_000_000 + 100 * count + evaluations + 4 * _fft(padded)
    return images * (transforms - 150_000 - 4 * _fft(padded)) > once


def _fft(size: float) -> float:
    return 0.22 * size * math.log2(size + 1)


def _transform(ndim: int, modes: int, count: int, eps: float) -> float:
    width = 2 - math.log10(eps)
    spreading = count * (15 + (1.5, 0.5, 0.35)[ndim - 1] * width**ndim)
    return 20_000 + spreading + 2 * _fft(1.35**ndim * modes)
