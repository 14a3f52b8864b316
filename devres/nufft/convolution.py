"""One coil of the Toeplitz convolution on the CPU: out (+)= conj(coil) · (kernel ⊛ coil · image).

Three things make it fast. No FFT is spent on a row that is all padding or will be cut. FFTs go
from one buffer to another and write along rows, so that padding stays zero and plans that cost
nothing to make run nearly as fast as measured ones. And each step works on a block that
stays in cache, so that the padded grid never exists as a whole.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from devres.nufft.ffts import Step, plan_fft, zero_rows
from devres.nufft.toeplitz import padded_shape

Array = np.ndarray
Convolution = Callable[[Array, Array, Array | None, Array, bool], None]

_BLOCK_NBYTES = 2**17
_LEAST_SIZE_PER_THREAD = 2**14


class Builder:
    """Makes the buffers and FFTs for one thread's convolutions, and counts the bytes."""

    def __init__(
        self, dtype: torch.dtype, library: str, lanes: int, threads: int, measure: bool
    ) -> None:
        self._dtype = np.dtype(np.complex64 if dtype == torch.complex64 else np.complex128)
        self._library, self._threads, self._measure = library, threads, measure
        self._allocated: list[Array] = []
        # Each step takes the GIL once, so many lanes need longer steps to keep out of its queue.
        self._block_nbytes = _BLOCK_NBYTES * threads * lanes
        self.nbytes = 0

    def convolution(self, shape: tuple[int, ...]) -> Convolution:
        kinds: list[Callable[..., Convolution]] = [_Line, _Plane, _Volume]
        convolution = kinds[len(shape) - 1](self, shape)
        if self._measure:  # FFTW's trials have written over the padding
            for buffer in self._allocated:
                buffer.fill(0)
        return convolution

    def blocks(self, count: int, length: int) -> list[slice]:
        """Divide `count` rows of that length into blocks that fit the cache."""
        step = max(16, self._block_nbytes // (length * self._dtype.itemsize) // 8 * 8)
        if count <= 2.5 * step:
            step = count
        return [slice(start, min(count, start + step)) for start in range(0, count, step)]

    def rows(self, count: int, length: int) -> Array:
        """For a buffer that is read down its columns."""
        buffer = zero_rows(count, length, self._dtype)
        self.nbytes += count * buffer.strides[0]
        self._allocated.append(buffer)
        return buffer

    def array(self, shape: tuple[int, ...]) -> Array:
        return self.rows(1, math.prod(shape)).reshape(shape)

    def fft(self, source: Array, out: Array, *, inverse: bool = False) -> Step:
        threads = max(1, min(self._threads, source.size // _LEAST_SIZE_PER_THREAD))
        return plan_fft(
            self._library, source, out, inverse=inverse, threads=threads, measure=self._measure
        )


def _load(image: Array, coil: Array | None, part: Any, into: Array) -> None:
    if coil is None:
        np.copyto(into, image[part])
    else:
        np.multiply(image[part], coil[part], into)


def _store(
    result: Array, coil: Array | None, part: Any, out: Array, add: bool, scratch: Array
) -> None:
    out = out[part]
    if coil is None:
        np.copyto(out, result)
        return
    np.conjugate(coil[part], scratch)
    np.multiply(scratch, result, scratch if add else out)
    if add:
        np.add(out, scratch, out)


def _length(part: slice) -> int:
    return int(part.stop - part.start)


class _Line:
    def __init__(self, make: Builder, shape: tuple[int, ...]) -> None:
        padded, spectrum, result = (make.array((1, *padded_shape(shape))) for _ in range(3))
        self._input, self._result = padded[0, : shape[0]], result[0, : shape[0]]
        self._spectrum, self._scratch = spectrum[0], spectrum[0, : shape[0]]
        self._forward = make.fft(padded, spectrum)
        self._inverse = make.fft(spectrum, result, inverse=True)

    def __call__(
        self, kernel: Array, image: Array, coil: Array | None, out: Array, add: bool
    ) -> None:
        _load(image, coil, ..., self._input)
        self._forward()
        self._spectrum *= kernel
        self._inverse()
        _store(self._result, coil, ..., out, add, self._scratch)


class _Plane:
    """Along the rows, then down and back up each strip of columns, then back along the rows."""

    def __init__(self, make: Builder, shape: tuple[int, ...]) -> None:
        (rows, columns), (long_rows, long_columns) = shape, padded_shape(shape)
        across, down = make.rows(long_rows, long_columns), make.rows(long_columns, rows)

        blocks = make.blocks(rows, long_columns)
        padded, result = (make.array((blocks[0].stop, long_columns)) for _ in range(2))
        scratch = make.array((blocks[0].stop, columns))
        self._first, self._last = [], []
        for part in blocks:
            size = _length(part)
            self._first.append(
                (part, padded[:size, :columns], make.fft(padded[:size], across[part]))
            )
            inverse = make.fft(down[:, part].T, result[:size], inverse=True)
            self._last.append((part, inverse, result[:size, :columns], scratch[:size]))

        strips = make.blocks(long_columns, long_rows)
        spectrum, back = (make.array((strips[0].stop, long_rows)) for _ in range(2))
        self._strips = []
        for part in strips:
            size = _length(part)
            forward = make.fft(across[:, part].T, spectrum[:size])
            inverse = make.fft(spectrum[:size], back[:size], inverse=True)
            self._strips.append(
                (part, forward, spectrum[:size], inverse, back[:size, :rows], down[part])
            )

    def __call__(
        self, kernel: Array, image: Array, coil: Array | None, out: Array, add: bool
    ) -> None:
        for part, into, forward in self._first:
            _load(image, coil, part, into)
            forward()
        for part, forward, spectrum, inverse, kept, into in self._strips:
            forward()
            np.multiply(spectrum, kernel[part], spectrum)
            inverse()
            np.copyto(into, kept)
        for part, inverse, result, scratch in self._last:
            inverse()
            _store(result, coil, part, out, add, scratch)


class _Volume:
    """Along the first axis, then a plane's convolution on each slab, then back."""

    def __init__(self, make: Builder, shape: tuple[int, ...]) -> None:
        depth, long_depth, area = shape[0], padded_shape(shape)[0], shape[1] * shape[2]
        flat = make.rows(long_depth, area)
        self._slabs = list(flat.reshape(long_depth, *shape[1:]))
        self._plane = _Plane(make, shape[1:])

        blocks = make.blocks(area, long_depth)
        padded, result = (make.rows(long_depth, blocks[0].stop) for _ in range(2))
        scratch = make.array((depth, blocks[0].stop))
        self._first, self._last = [], []
        for block in blocks:
            size, part = _length(block), (slice(None), block)
            forward = make.fft(padded[:, :size].T, flat[part].T)
            inverse = make.fft(flat[part].T, result[:, :size].T, inverse=True)
            self._first.append((part, padded[:depth, :size], forward))
            self._last.append((part, inverse, result[:depth, :size], scratch[:, :size]))

    def __call__(
        self, kernel: Array, image: Array, coil: Array | None, out: Array, add: bool
    ) -> None:
        image, out = image.reshape(len(image), -1), out.reshape(len(out), -1)
        coil = None if coil is None else coil.reshape(image.shape)
        for part, into, forward in self._first:
            _load(image, coil, part, into)
            forward()
        for slab, factor in zip(self._slabs, kernel, strict=True):
            self._plane(factor, slab, None, slab, False)
        for part, inverse, result, scratch in self._last:
            inverse()
            _store(result, coil, part, out, add, scratch)
