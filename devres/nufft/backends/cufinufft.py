"""cuFINUFFT, on NVIDIA GPUs.

This calls the C library through the package's ctypes bindings, not through `cufinufft.Plan`. That
class drops the error code, so a full device cannot be recognised, and it destroys in `__del__`: in
a forked child too, and a second time after the library has destroyed a failed type 3 plan itself.
Read against the source of version 2.5.1. Later sources allocate during a transform, which no graph
can capture, and keep a failed type 3 plan, so other versions are refused.
"""

import ctypes
import importlib
import importlib.util
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from devres._libraries import Library
from devres.nufft.backends.base import LibraryPlan, Spec
from devres.nufft.backends.gridding import smooth_length

_VERSIONS = (2, 5, 1), (2, 6)  # from the first up to, but not including, the second

# The wheel is built for CUDA 12, but neither bundles nor declares these. They keep their own
# symbol versions, so they can live beside CUDA 13's. Each needs only those above it.
_CUDA12_LIBRARIES = {
    "libnvJitLink.so.12": "nvjitlink",
    "libcudart.so.12": "cuda_runtime",
    "libcufft.so.11": "cufft",
}

# The library's tolerance is a typical error, which small grids exceed more than twice.
_MARGIN = 3.0
# Type 3 would default to 1.25, which loses digits in single precision.
_OVERSAMPLING = 2
# Transforms that share one FFT call each need a grid. Beyond this size one fills the GPU anyway.
_GRIDS_NBYTES = 256 * 2**20
_MAX_GRIDS = 8
_INT32_MAX = 2**31 - 1

_ALLOCATION_FAILED, _CUDA_FAILED = 11, 15
_RUNTIME_OUT_OF_MEMORY = 2
_CAUSES = {
    2: "the grid is too large",
    _ALLOCATION_FAILED: "memory ran out",
    14: "the sizes are out of range",
    # The library does not tell cuFFT's failure to allocate from other failures. These words make
    # it count as a lack of memory, so that idle plans go and the build is tried again.
    _CUDA_FAILED: "a CUDA call failed, and may have printed why; cuFFT may be out of memory",
    19: "this GPU has too little shared memory for so small an eps",
}


class Plan(LibraryPlan):
    library = Library(
        "cufinufft",
        "NUFFTs on CUDA",
        'pip install "cufinufft>=2.5.1,<2.6" nvidia-cuda-runtime-cu12 nvidia-cufft-cu12',
        lambda: _import_bindings(),
        needs_gpu=True,
    )
    device_type = "cuda"
    takes_new_points = True
    type3_growth = _OVERSAMPLING
    limit = "2**31 cells once every axis is doubled"

    def __init__(self, spec: Spec, points: Tensor, targets: Tensor | None = None) -> None:
        library = self.library.load()
        single = spec.dtype == torch.complex64
        self._set_points = library._set_ptsf if single else library._set_pts
        self._execute = library._exec_planf if single else library._exec_plan
        self._destroy = library._destroy_planf if single else library._destroy_plan
        self._kind = spec.kind
        self._device = points.device
        self._stream = torch.cuda.current_stream(self._device)

        count = points.shape[1]
        modes = math.prod(spec.shape) if targets is None else targets.shape[1]
        cells = _grid_cells(spec)
        per_call = _transforms_per_call(spec.batch, max(count, modes))
        grids = _grids(per_call, cells * spec.dtype.itemsize)
        step = per_call * spec.dtype.itemsize
        self._offsets = [
            (i * step * count, i * step * modes) for i in range(spec.batch // per_call)
        ]

        # An estimate: the grids, as much again for cuFFT's work area, and the points' sorted order.
        self.nbytes = 2 * grids * cells * spec.dtype.itemsize + 8 * count
        if targets is not None:  # rescaled copies, phases, and the values with their phase
            self.nbytes += points.nbytes + targets.nbytes + 8 * modes
            self.nbytes += ((1 + grids) * count + modes) * spec.dtype.itemsize

        options = library.NufftOpts()
        library._default_opts(options)
        options.gpu_device_id = self._device.index
        options.gpu_stream = self._stream.cuda_stream
        options.gpu_maxbatchsize = grids
        options.upsampfac = _OVERSAMPLING
        options.modeord = spec.fft_order
        # The library's first axis varies fastest.
        shape = (ctypes.c_int64 * 3)(*(*reversed(spec.shape), 1, 1)[:3])
        eps = max(spec.eps / _MARGIN, 8 * torch.finfo(spec.dtype).eps)
        make_plan = library._make_planf if single else library._make_plan
        self._handle = ctypes.c_void_p()
        try:
            arguments = (spec.kind, len(spec.shape), shape, spec.sign, per_call, eps)
            code = make_plan(*arguments, ctypes.byref(self._handle), ctypes.byref(options))
            self._check(code, "make a plan")
            self._point_at(points, targets)
        except BaseException:
            self.close()
            raise

    def set_points(self, points: Tensor, targets: Tensor | None = None) -> bool:
        # Type 3 would plan afresh inside, and leak its old bins.
        if self._kind == 3 or not self._handle:
            return False
        with torch.cuda.device(self._device.index):
            _refuse_capture("A change of a NUFFT plan's points")
            try:
                self._point_at(points, None)
            except BaseException:  # the library has freed the plan's grids
                self.close()
                raise
        return True

    def execute(self, data: Tensor, out: Tensor) -> None:
        if not self._handle:  # which the library would dereference
            raise RuntimeError("This cuFINUFFT plan has been destroyed.")
        values, modes = (out, data) if self._kind == 2 else (data, out)
        # The library switches device itself, but then switches to what it takes to have been
        # current. On a new thread that is device 0, where it would create a context.
        with torch.cuda.device(self._device.index):
            if self._kind == 3:
                _refuse_capture("A type 3 NUFFT")
            for values_offset, modes_offset in self._offsets:
                code = self._execute(
                    self._handle, values.data_ptr() + values_offset, modes.data_ptr() + modes_offset
                )
                if code:
                    self._check(code, "run a transform")

    def close(self) -> None:
        handle, self._handle = self._handle, ctypes.c_void_p()
        if not handle:
            return
        with suppress(RuntimeError):  # a failed device must not hide the error that led here
            self._stream.synchronize()
        self._destroy(handle)
        # Its memory goes to the driver's pool, which torch can reach only after another wait.
        with suppress(RuntimeError):
            self._stream.synchronize()

    @staticmethod
    def oversampling(spec: Spec) -> float:
        return _OVERSAMPLING

    @staticmethod
    def supports(shape: tuple[int, ...]) -> bool:
        return math.prod(_oversampled(shape)) <= _INT32_MAX

    def _point_at(self, points: Tensor, targets: Tensor | None) -> None:
        code = self._set_points(self._handle, *_rows(points), *_rows(targets))
        if self._kind == 3 and code == _CUDA_FAILED:
            self._handle = ctypes.c_void_p()  # the library has destroyed the plan
        self._points = points, targets  # the plan keeps pointers into them
        self._check(code, "take the points")

    def _check(self, code: int, action: str) -> None:
        if code == 0:
            return
        cause = _CAUSES.get(code, "see FINUFFT's list of errors")
        failure = f"cuFINUFFT could not {action} on {self._device}"
        if _take_runtime_error() == _RUNTIME_OUT_OF_MEMORY or code == _ALLOCATION_FAILED:
            raise torch.OutOfMemoryError(
                f"{failure}: out of memory. The plan needs about {self.nbytes:,} bytes, outside "
                "torch's allocator."
            )
        raise RuntimeError(f"{failure}: {cause} (error {code}).")


def _refuse_capture(what: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph, because cuFINUFFT waits for the stream "
            "during it. Run it outside the capture."
        )


def _rows(points: Tensor | None) -> tuple[int | None, ...]:
    """The count and three pointers, in the library's order of axes."""
    if points is None:
        return 0, None, None, None
    ndim, count = points.shape
    starts = [points.data_ptr() + axis * count * points.itemsize for axis in reversed(range(ndim))]
    return count, *starts, *[None] * (3 - ndim)


def _grid_cells(spec: Spec) -> int:
    """The size of one transform's oversampled grids. Type 3 has two, one inside the other."""
    outer = _oversampled(spec.shape)
    return math.prod(outer) + (math.prod(_oversampled(outer)) if spec.kind == 3 else 0)


def _oversampled(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(smooth_length(max(_OVERSAMPLING * length, 32)) for length in shape)


def _transforms_per_call(batch: int, length: int) -> int:
    """The library finds each transform's data with 32-bit offsets, which overflow unnoticed."""
    most = min(batch, _INT32_MAX // length)
    return next(size for size in range(most, 0, -1) if batch % size == 0)


def _grids(batch: int, grid_nbytes: int) -> int:
    """Even shares, because the FFT runs on every grid even where the last group is short."""
    most = max(1, min(_MAX_GRIDS, _GRIDS_NBYTES // grid_nbytes))
    return math.ceil(batch / math.ceil(batch / most))


def _take_runtime_error() -> int:
    """The library leaves its runtime's last error set, which would fail its next call too."""
    take = getattr(Plan.library.load().lib, "cudaGetLastError", None)  # absent if static
    return take() if take else 0


def _import_bindings() -> ModuleType:
    if torch.version.hip:
        raise ImportError("it runs only on NVIDIA GPUs, and this torch is for ROCm")
    package = importlib.util.find_spec("cufinufft")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'cufinufft'", name="cufinufft")
    for name, wheel in _CUDA12_LIBRARIES.items():
        _load_from_wheel(name, wheel)
    try:
        bindings = importlib.import_module("cufinufft._cufinufft")
    except ImportError:
        # The package blames its own library, whatever was missing. The loader knows better.
        bundled = Path(package.origin).with_name("libcufinufft.so")
        if bundled.exists():
            try:
                ctypes.CDLL(str(bundled))
            except OSError as cause:
                raise ImportError(str(cause)) from None
        raise
    version = sys.modules["cufinufft"].__version__
    if not _VERSIONS[0] <= tuple(map(int, re.findall(r"\d+", version)[:3])) < _VERSIONS[1]:
        raise ImportError(f"devres drives versions from 2.5.1 to before 2.6, and this is {version}")
    return bindings


def _load_from_wheel(name: str, wheel: str) -> None:
    """If there is no wheel, the loader's own search comes next, and may find a toolkit."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        ctypes.CDLL(name, os.RTLD_NOLOAD)
        return
    for folder in sys.path:
        path = Path(folder, "nvidia", wheel, "lib", name)
        if path.exists():
            ctypes.CDLL(str(path))
            return
