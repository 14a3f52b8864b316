"""The Toeplitz convolution on the CPU: planned FFTs in buffers that are kept between calls.

Three things make it fast. No FFT is spent on a row that is all padding or will be cut. FFTs go
from one buffer to another and write along rows, so that the padding stays zero and plans that
cost nothing to make run nearly as fast as measured ones. And the work is done in strips and
slabs that stay in cache.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

import devres
from devres.nufft import host
from devres.nufft.ffts import Step, fastest_library, plan_fft, zero_rows
from devres.nufft.toeplitz import padded_shape

_STRIP_NBYTES = 2**17
_LEAST_PIXELS_PER_THREAD = 2**14


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    library: str
    lanes: int  # images convolved at once, each by a thread with buffers of its own
    threads: int  # within each lane's FFTs

    @property
    def nbytes(self) -> int:
        """Roughly, before anything is allocated."""
        images = {1: 10, 2: 13, 3: 4}[len(self.shape)]
        return self.lanes * images * math.prod(self.shape) * self.dtype.itemsize


def layout_for(shape: tuple[int, ...], dtype: torch.dtype, images: int) -> Layout:
    library = fastest_library()
    threads = host.thread_count() if math.prod(shape) >= _LEAST_PIXELS_PER_THREAD else 1
    if library == "torch":  # which has its own threads
        threads = 1
    lanes = min(threads, images)
    return Layout(shape, dtype, library, lanes, threads // lanes)


class _Builder:
    """Makes buffers and FFTs for one lane, and counts the bytes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dtype = np.dtype(np.complex64 if layout.dtype == torch.complex64 else np.complex128)
        self.nbytes = 0

    def rows(self, count: int, length: int) -> np.ndarray:
        buffer = zero_rows(count, length, self.dtype)
        self.nbytes += count * buffer.strides[0]
        return buffer

    def array(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.rows(1, math.prod(shape)).reshape(shape)

    def fft(self, source: np.ndarray, out: np.ndarray, *, inverse: bool = False) -> Step:
        library, threads = self.layout.library, self.layout.threads
        threads = max(1, min(threads, source.size // _LEAST_PIXELS_PER_THREAD))
        return plan_fft(library, source, out, 1, inverse=inverse, threads=threads)


# Each of these three convolves `input` with a kernel, and leaves the result in `output`.


class _Line:
    def __init__(self, make: _Builder, shape: tuple[int, ...]) -> None:
        padded, spectrum, result = (make.rows(1, *padded_shape(shape)) for _ in range(3))
        self.input, self.output = padded[0, : shape[0]], result[0, : shape[0]]
        self._spectrum = spectrum[0]
        self._forward = make.fft(padded, spectrum)
        self._inverse = make.fft(spectrum, result, inverse=True)

    def __call__(self, kernel: np.ndarray) -> None:
        self._forward()
        self._spectrum *= kernel
        self._inverse()


class _Plane:
    def __init__(self, make: _Builder, shape: tuple[int, ...]) -> None:
        (rows, columns), (long_rows, long_columns) = shape, padded_shape(shape)
        padded, result = make.rows(rows, long_columns), make.rows(rows, long_columns)
        across, down = make.rows(long_rows, long_columns), make.rows(long_columns, long_rows)
        self.input, self.output = padded[:, :columns], result[:, :columns]
        self._first = make.fft(padded, across[:rows])
        self._last = make.fft(down[:, :rows].T, result, inverse=True)

        width = make.layout.threads * _STRIP_NBYTES // (long_rows * make.dtype.itemsize)
        width = max(16, width // 8 * 8)
        if 3 * width >= long_columns:
            width = long_columns
        spectrum = make.rows(width, long_rows)
        self._strips = []
        for start in range(0, long_columns, width):
            strip, part = slice(start, start + width), spectrum[: long_columns - start]
            forward = make.fft(across[:, strip].T, part)
            self._strips.append((strip, part, forward, make.fft(part, down[strip], inverse=True)))

    def __call__(self, kernel: np.ndarray) -> None:
        self._first()
        for strip, spectrum, forward, inverse in self._strips:
            forward()
            spectrum *= kernel[strip]
            inverse()
        self._last()


class _Volume:
    def __init__(self, make: _Builder, shape: tuple[int, ...]) -> None:
        depth, long_depth = shape[0], padded_shape(shape)[0]
        flat = make.rows(long_depth, shape[1] * shape[2])
        self._slabs = flat.reshape(long_depth, *shape[1:])
        self.input = self.output = self._slabs[:depth]
        self._padding = flat[depth:].view(np.uint8)
        self._plane = _Plane(make, shape[1:])
        self._forward = make.fft(flat.T, flat.T)
        self._inverse = make.fft(flat.T, flat.T, inverse=True)

    def __call__(self, kernel: np.ndarray) -> None:
        plane = self._plane
        self._padding.fill(0)
        self._forward()
        for slab, factor in zip(self._slabs, kernel, strict=True):
            np.copyto(plane.input, slab)
            plane(factor)
            np.copyto(slab, plane.output)
        self._inverse()


class _Lane:
    def __init__(self, layout: Layout) -> None:
        make = _Builder(layout)
        kinds: list[Callable[..., _Line | _Plane | _Volume]] = [_Line, _Plane, _Volume]
        self._convolve = kinds[len(layout.shape) - 1](make, layout.shape)
        self._product = make.array(layout.shape)
        self.partial_sum = make.array(layout.shape if layout.lanes > 1 else (0,))
        self.nbytes = make.nbytes

    def apply(
        self,
        kernel: np.ndarray,
        image: np.ndarray,
        maps: np.ndarray | None,
        out: np.ndarray,
        fft_order: bool,
    ) -> None:
        convolve, product = self._convolve, self._product
        if fft_order:
            image = np.fft.fftshift(image)
        with np.errstate(all="ignore"):  # NaN and overflow pass silently, as in torch
            if maps is None:
                np.copyto(convolve.input, image)
                convolve(kernel)
                np.copyto(out, convolve.output)
            for index, coil in enumerate(() if maps is None else maps):
                coil = np.fft.fftshift(coil) if fft_order else coil
                np.multiply(image, coil, out=convolve.input)
                convolve(kernel)
                np.conjugate(coil, out=product)
                np.multiply(product, convolve.output, out=product if index else out)
                if index:
                    out += product
        if fft_order:
            np.copyto(out, np.fft.ifftshift(out))


class Workspace:
    def __init__(self, layout: Layout) -> None:
        host.require_memory(layout.nbytes, "The Toeplitz workspace")
        self._lanes = [_Lane(layout) for _ in range(layout.lanes)]
        self.nbytes = sum(lane.nbytes for lane in self._lanes)

    def apply(
        self,
        kernel: np.ndarray,
        images: np.ndarray,
        maps: np.ndarray | None,
        out: np.ndarray,
        fft_order: bool,
    ) -> None:
        """Overwrite `out[i]` with Σ_c conj(maps[c]) · (kernel ⊛ maps[c] · images[i])."""
        lanes = self._lanes
        # Lanes take whole images while there are enough, and then share each image's coils.
        whole = len(images) if maps is None else len(images) - len(images) % len(lanes)

        def take_images(index: int) -> None:
            for position in range(index, whole, len(lanes)):
                lanes[index].apply(kernel, images[position], maps, out[position], fft_order)

        _in_parallel(take_images, min(whole, len(lanes)))
        if maps is not None:
            for image, total in zip(images[whole:], out[whole:], strict=True):
                self._share_coils(kernel, image, maps, total, fft_order)

    def _share_coils(
        self,
        kernel: np.ndarray,
        image: np.ndarray,
        maps: np.ndarray,
        out: np.ndarray,
        fft_order: bool,
    ) -> None:
        lanes = self._lanes[: len(maps)]

        def take_coils(index: int) -> None:
            total = lanes[index].partial_sum if index else out
            lanes[index].apply(kernel, image, maps[index :: len(lanes)], total, fft_order)

        _in_parallel(take_coils, len(lanes))
        with np.errstate(all="ignore"):
            for lane in lanes[1:]:
                out += lane.partial_sum

    def close(self) -> None:
        with host.planning:
            self._lanes.clear()


def _in_parallel(work: Callable[[int], None], count: int) -> None:
    """The threads end with the call, so that a fork or the interpreter's exit finds none."""
    if count == 1:
        work(0)
    elif count > 1:
        with ThreadPoolExecutor(count - 1, "devres-normal") as pool:
            others = [pool.submit(work, index) for index in range(1, count)]
            work(0)
        for other in others:
            other.result()


class ToeplitzWorkspaces(devres.DeviceResource):
    """Used as `use(data, layout)`. The buffers are on the host, and do not depend on the points."""

    def build(self, device: torch.device, layout: Layout) -> Workspace:
        return Workspace(layout)

    def destroy(self, plan: Workspace) -> None:
        plan.close()

    def plan_nbytes(self, plan: Workspace) -> int:
        return plan.nbytes
