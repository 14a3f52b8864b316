"""The buffers and FFT plans with which csrc/convolution/ convolves images on the CPU."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from devres.core.resource import DeviceResource
from devres.nufft import _convolution, host
from devres.nufft.convolution import ffts
from devres.nufft.convolution.kernel import padded_shape

# About a millisecond of work. On a busy machine, waiting for a thread takes several.
_LEAST_PIXELS_FOR_THREADS = 2**16
_LEAST_PIXELS_PER_THREAD = 2**12
_LEAST_SIZE_PER_FFT_THREAD = 2**14
# A block of rows stays in the nearest caches, or is large enough to hide a call into Python.
_BLOCK_NBYTES, _PYTHON_BLOCK_NBYTES = 2**14, 2**17
_ROWS_PER_CACHE_LINE = 8  # once they are transposed
# Letting FFTW try out its algorithms gains a tenth to a third. It takes up to half a second, once
# in a process, and is left out where it is pointless or endless.
_LEAST_PIXELS_TO_MEASURE, _LONGEST_AXIS_TO_MEASURE = 2**16, 2**12


class BufferLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    library: str
    channels: int = 1
    measure: bool = False
    lanes: int = 1  # threads, each with buffers and plans of its own
    whole_images: bool = False  # whether each lane takes whole images, or all work on one
    fft_threads: int = 1  # within the FFTs of a single lane

    @property
    def nbytes(self) -> int:
        def size(rows: int, length: int) -> int:
            return rows * ffts.row_nbytes(length, self.dtype.itemsize)

        shapes = [each for lane in range(self.lanes) for each in _shapes(self, lane)]
        return sum(3 * size(*block) + (size(*grid) if grid else 0) for block, grid in shapes)


class Axis(NamedTuple):
    """What one lane keeps for one axis. csrc/convolution/passes.h explains the fields."""

    size: int
    padded: np.ndarray
    spectrum: np.ndarray
    result: np.ndarray
    forward: ffts.PlannedFFT
    inverse: ffts.PlannedFFT
    transposed: np.ndarray | None


Lanes = tuple[tuple[Axis, ...], ...]


def layout_for(
    shape: tuple[int, ...], dtype: torch.dtype, batch: int, coils: int = 1, channels: int = 1
) -> BufferLayout:
    library, pixels = ffts.fastest_library(), channels * math.prod(shape)
    total = batch * coils * pixels
    measure = (
        library == "pyfftw"
        and total >= _LEAST_PIXELS_TO_MEASURE
        and max(shape) <= _LONGEST_AXIS_TO_MEASURE
        and not torch.are_deterministic_algorithms_enabled()  # its choice depends on timing
    )
    common = shape, dtype, library, channels, measure
    threads = host.thread_count() if total >= _LEAST_PIXELS_FOR_THREADS else 1
    if threads == 1 or not ffts.runs_without_gil(library):
        return BufferLayout(*common, 1, False, threads)
    apart = min(threads, batch, total // _LEAST_PIXELS_PER_THREAD)
    blocks = math.prod(shape[:-1]) // _ROWS_PER_CACHE_LINE
    together = max(1, min(threads, blocks, pixels // _LEAST_PIXELS_PER_THREAD))
    whole_images = apart > 1 and math.ceil(batch / apart) <= batch / together
    lanes = apart if whole_images else together
    return BufferLayout(*common, lanes, whole_images, threads if lanes == 1 else 1)


def make_lanes(layout: BufferLayout) -> Lanes:
    dtype = np.dtype(np.complex64 if layout.dtype == torch.complex64 else np.complex128)

    def make_axis(size: int, block: tuple[int, int], grid: tuple[int, int] | None) -> Axis:
        padded, spectrum, result = (ffts.zero_rows(*block, dtype) for _ in range(3))
        threads = max(1, min(layout.fft_threads, padded.size // _LEAST_SIZE_PER_FFT_THREAD))
        plan = functools.partial(
            ffts.plan_fft, layout.library, threads=threads, measure=layout.measure
        )
        forward = plan(padded, spectrum, inverse=False)
        inverse = plan(spectrum, result, inverse=True)
        if layout.measure:  # FFTW's trials have written over the padding
            padded.fill(0)
        transposed = None if grid is None else ffts.zero_rows(*grid, dtype)
        return Axis(size, padded, spectrum, result, forward, inverse, transposed)

    def make_lane(lane: int) -> tuple[Axis, ...]:
        axes = zip(layout.shape, _shapes(layout, lane), strict=True)
        return tuple(make_axis(size, *shapes) for size, shapes in axes)

    return tuple(map(make_lane, range(layout.lanes)))


def _shapes(
    layout: BufferLayout, lane: int
) -> list[tuple[tuple[int, int], tuple[int, int] | None]]:
    """For each axis, the shape of a block of rows, and of the lane's transposed grid if any."""
    shape, lengths = layout.shape, padded_shape(layout.shape)
    is_native = ffts.runs_without_gil(layout.library)
    nbytes = _BLOCK_NBYTES if is_native else _PYTHON_BLOCK_NBYTES * layout.fft_threads
    found: list[tuple[tuple[int, int], tuple[int, int] | None]] = []
    for axis, length in enumerate(lengths):
        # The first axis is transformed in the second one's transposed grid.
        rows = math.prod(shape[:axis] if axis else lengths[1:2])
        unit = _ROWS_PER_CACHE_LINE if axis else 1
        together = 1 if axis else layout.channels  # where the kernel mixes them
        most = max(1, nbytes // (together * length * layout.dtype.itemsize * unit)) * unit
        # Of equal size, since the FFTs take as long over a last block that is nearly empty.
        block = min(rows, math.ceil(rows / math.ceil(rows / most) / unit) * unit)
        is_borrowed = axis == len(shape) - 1 and lane > 0 and not layout.whole_images
        grid = (layout.channels * length, rows) if axis and not is_borrowed else None
        found.append(((together * block, length), grid))
    return found


class Workspace:
    def __init__(self, layout: BufferLayout) -> None:
        self.nbytes = layout.nbytes
        host.require_memory(self.nbytes, "The Toeplitz workspace")
        host.note_threads(max(layout.lanes, layout.fft_threads))
        self._layout = layout
        self._lanes = make_lanes(layout)

    def apply(
        self,
        planes: np.ndarray,
        matrix: np.ndarray,
        images: np.ndarray,
        maps: np.ndarray | None,
        out: np.ndarray,
        add: bool,
        fft_order: bool,
    ) -> None:
        """out (+)= Σ_c conj(maps[c])·(kernel ⊛ maps[c]·images), for each image of the batch."""
        layout = self._layout
        _convolution.convolve(
            self._lanes,
            planes,
            matrix,
            images,
            maps,
            out,
            add=add,
            fft_order=fft_order,
            whole_images=layout.whole_images,
            # Even those that get no work: OpenMP would end them, and torch start them anew.
            threads=max(layout.lanes, torch.get_num_threads()),
            borrow=torch.backends.openmp.is_available(),
        )

    def close(self) -> None:
        with host.planning:
            self._lanes = ()


class ToeplitzWorkspaces(DeviceResource):
    """Used as `use(data, layout)`. The buffers are on the host, and do not depend on the points."""

    _max_plans_name = "op.plans.workspaces.max_plans"

    def build(self, device: torch.device, layout: BufferLayout) -> Workspace:
        return Workspace(layout)

    def destroy(self, plan: Workspace) -> None:
        plan.close()

    def plan_nbytes(self, plan: Workspace) -> int:
        return plan.nbytes
