"""The resource that holds the work memory of `normal` on the CPU."""

import math

import numpy as np
import torch

import devres
from devres.nufft import _convolution, host
from devres.nufft.convolution import Lanes, Layout, make_lanes

# Letting FFTW try out its algorithms gains a tenth to a third, and takes up to half a second. It
# waits until the work looks like an iteration, and is left out where it is pointless or endless.
_PIXELS_BEFORE_MEASURING = 10**7
_LEAST_PIXELS_TO_MEASURE, _LONGEST_AXIS_TO_MEASURE = 2**12, 2**12
# Ctrl-C is seen only between native calls. This is about a tenth of a second of one thread.
_PIXELS_PER_CALL = 2**22


class Workspace:
    def __init__(self, layout: Layout) -> None:
        self.nbytes = layout.nbytes
        host.require_memory(self.nbytes, "The Toeplitz workspace")
        self._layout = layout
        self._pixels_done = 0
        self.is_measured = False
        self._lanes = make_lanes(layout, measure=False)

    def apply(
        self,
        kernel: np.ndarray,
        images: np.ndarray,
        maps: np.ndarray | None,
        out: np.ndarray,
        fft_order: bool,
    ) -> None:
        """Overwrite `out[i]` with Σ_c conj(maps[c]) · (kernel ⊛ maps[c] · images[i])."""
        layout, lanes = self._layout, self._best_lanes()
        coils = 1 if maps is None else len(maps)
        coil_step = max(1, _PIXELS_PER_CALL // math.prod(layout.shape))
        image_step = max(1, coil_step // coils) * (layout.lanes if layout.whole_images else 1)
        for first in range(0, len(images), image_step):
            some = slice(first, first + image_step)
            for coil in range(0, coils, coil_step):
                _convolution.convolve(
                    lanes,
                    kernel,
                    _aligned(images[some]),
                    None if maps is None else _aligned(maps[coil : coil + coil_step]),
                    out[some],
                    add=coil > 0,
                    fft_order=fft_order,
                    whole_images=layout.whole_images,
                    # Even those that get no work: OpenMP would end them, and torch start them anew.
                    threads=max(layout.lanes, torch.get_num_threads()),
                    borrow=torch.backends.openmp.is_available(),
                )
        self._pixels_done += images.size * coils

    def _best_lanes(self) -> Lanes:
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
        if not self._lanes:  # also after measuring was interrupted
            self._lanes = make_lanes(layout, self.is_measured)
        return self._lanes

    def close(self) -> None:
        with host.planning:
            self._lanes = ()


def _aligned(array: np.ndarray) -> np.ndarray:
    """A tensor made from a file's bytes may start at any address."""
    return array if array.flags.aligned else array.copy()


class ToeplitzWorkspaces(devres.DeviceResource):
    """Used as `use(data, layout)`. The buffers are on the host, and do not depend on the points."""

    def build(self, device: torch.device, layout: Layout) -> Workspace:
        return Workspace(layout)

    def destroy(self, plan: Workspace) -> None:
        plan.close()

    def plan_nbytes(self, plan: Workspace) -> int:
        return plan.nbytes
