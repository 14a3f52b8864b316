"""The FFT plans and buffers of the Toeplitz convolution on the CPU, and its threads."""

import math
from typing import NamedTuple

import numpy as np
import torch

import devres
from devres.nufft import host
from devres.nufft.convolution import Builder
from devres.nufft.ffts import fastest_library

_LEAST_PIXELS_PER_THREAD = 2**14
# Letting FFTW try out its algorithms gains up to a third, and takes a second or a few. It waits
# until the work looks like an iteration, and is left out where it would be pointless or endless.
_PIXELS_BEFORE_MEASURING = 10**7
_LEAST_PIXELS_TO_MEASURE, _LONGEST_AXIS_TO_MEASURE = 2**12, 2**12


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    library: str
    lanes: int  # images convolved at once, each by a thread with buffers of its own
    threads: int  # within each lane's FFTs

    @property
    def nbytes(self) -> int:
        """Roughly, before anything is allocated."""
        images = {1: 8, 2: 8, 3: 3}[len(self.shape)]
        return self.lanes * images * math.prod(self.shape) * self.dtype.itemsize


def layout_for(shape: tuple[int, ...], dtype: torch.dtype, images: int) -> Layout:
    library = fastest_library()
    threads = host.thread_count() if math.prod(shape) >= _LEAST_PIXELS_PER_THREAD else 1
    if library == "torch":  # which has its own threads
        threads = 1
    lanes = min(threads, images)
    return Layout(shape, dtype, library, lanes, threads // lanes)


class _Lane:
    def __init__(self, layout: Layout, measure: bool = False) -> None:
        make = Builder(layout.dtype, layout.library, layout.lanes, layout.threads, measure)
        self._convolve = make.convolution(layout.shape)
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
        if fft_order:
            image = np.fft.fftshift(image)
        with np.errstate(all="ignore"):  # NaN and overflow pass silently, as in torch
            for index, coil in enumerate([None] if maps is None else maps):
                if fft_order and coil is not None:
                    coil = np.fft.fftshift(coil)
                self._convolve(kernel, image, coil, out, index > 0)
        if fft_order:
            np.copyto(out, np.fft.ifftshift(out))


class Workspace:
    def __init__(self, layout: Layout) -> None:
        host.require_memory(layout.nbytes, "The Toeplitz workspace")
        self._layout = layout
        self._pixels_done = 0
        self.is_measured = False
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
        lanes = self._take_lanes()
        # Lanes take whole images while there are enough, and then share each image's coils.
        whole = len(images) if maps is None else len(images) - len(images) % len(lanes)

        def take_images(index: int) -> None:
            for position in range(index, whole, len(lanes)):
                lanes[index].apply(kernel, images[position], maps, out[position], fft_order)

        host.in_parallel(take_images, min(whole, len(lanes)))
        if maps is not None:
            for image, total in zip(images[whole:], out[whole:], strict=True):
                self._share_coils(lanes[: len(maps)], kernel, image, maps, total, fft_order)
        self._lanes = lanes
        self._pixels_done += images.size * (1 if maps is None else len(maps))

    def _take_lanes(self) -> list[_Lane]:
        """An interrupted call never gives them back, since its threads may still be using them."""
        layout = self._layout
        if (
            not self.is_measured
            and self._pixels_done >= _PIXELS_BEFORE_MEASURING
            and layout.library == "pyfftw"
            and math.prod(layout.shape) >= _LEAST_PIXELS_TO_MEASURE
            and max(layout.shape) <= _LONGEST_AXIS_TO_MEASURE
            and not torch.are_deterministic_algorithms_enabled()
        ):
            self.is_measured = True
            self.close()
        lanes, self._lanes = self._lanes, []
        return lanes or [_Lane(layout, self.is_measured) for _ in range(layout.lanes)]

    @staticmethod
    def _share_coils(
        lanes: list[_Lane],
        kernel: np.ndarray,
        image: np.ndarray,
        maps: np.ndarray,
        out: np.ndarray,
        fft_order: bool,
    ) -> None:
        def take_coils(index: int) -> None:
            total = lanes[index].partial_sum if index else out
            lanes[index].apply(kernel, image, maps[index :: len(lanes)], total, fft_order)

        host.in_parallel(take_coils, len(lanes))
        with np.errstate(all="ignore"):
            for lane in lanes[1:]:
                out += lane.partial_sum

    def close(self) -> None:
        with host.planning:
            self._lanes.clear()


class ToeplitzWorkspaces(devres.DeviceResource):
    """Used as `use(data, layout)`. The buffers are on the host, and do not depend on the points."""

    def build(self, device: torch.device, layout: Layout) -> Workspace:
        return Workspace(layout)

    def destroy(self, plan: Workspace) -> None:
        plan.close()

    def plan_nbytes(self, plan: Workspace) -> int:
        return plan.nbytes
