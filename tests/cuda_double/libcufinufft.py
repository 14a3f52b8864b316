"""Stands in for libcufinufft behind the real `cufinufft` package, computing with CPU FINUFFT.

It keeps the habits of version 2.5.1 that a caller must allow for:

- a plan's device and stream come from its options, whatever is current;
- types 1 and 2 keep the caller's pointers to the points, and type 3 its own copies;
- `setpts` waits for the stream, and so does a type 3 `execute`;
- a type 3 `setpts` does not switch device, and destroys the plan if it runs out of memory;
- a failure leaves the runtime's last error set, and the next call fails on finding it.
"""

import ctypes
import itertools
import math
import traceback
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, byref, c_double, c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from tests.cuda_double import binding

EPS_TOO_SMALL, BAD_SIZE, CUDA_FAILURE, BAD_PLAN = 1, 14, 15, 16
_INT32_MAX = 2**31 - 1
# FINUFFT 2.5 can still use cuFINUFFT's kernel and its rule for the width, so errors are alike.
_LIKE_THE_GPU = {"spread_kerformula": 1, "nthreads": 1, "showwarn": 0}


class Options(ctypes.Structure):
    _fields_ = (
        ("upsampfac", c_double),
        ("tuning", c_int * 11),
        ("gpu_maxbatchsize", c_int),
        ("gpu_device_id", c_int),
        ("gpu_stream", c_void_p),
        ("modeord", c_int),
        ("gpu_np", c_int),
        ("debug", c_int),
    )


@dataclass
class Plan:
    kind: int
    shape: tuple  # in C order
    sign: int
    batch: int
    eps: float
    real: type
    device: int
    stream: int | None
    modeord: int
    oversampling: float
    grid: c_void_p = field(default_factory=c_void_p)  # its use is tracked through this memory
    grid_nbytes: int = 0
    points: list = field(default_factory=list)  # arrays over the caller's memory
    binned: list = field(default_factory=list)  # their values at `setpts`
    targets: list = field(default_factory=list)
    cpu_plan: object = None


plans = {}
_handles = itertools.count(1)


class Failure(Exception):
    pass


def _check(error):
    if error:
        raise Failure(CUDA_FAILURE)


def _find(handle, label):
    if handle not in plans:
        if handle:
            binding.violation(f"{'double destroy' if 'destroy' in label else 'dead plan'}: {label}")
        raise Failure(BAD_PLAN)
    return plans[handle]


@contextmanager
def _on_device(device):
    runtime, previous = binding.library(), c_int()
    _check(runtime.cudaGetDevice(byref(previous)) or runtime.cudaSetDevice(device))
    try:
        yield runtime
    finally:
        runtime.cudaSetDevice(previous)


def _array(pointer, shape, dtype):
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(pointer), dtype).reshape(shape)


def _reads(arrays):
    return [(array.ctypes.data, array.nbytes, False) for array in arrays]


def _allocate_grid(runtime, plan, cells):
    plan.grid_nbytes = cells * 2 * np.dtype(plan.real).itemsize
    _check(runtime.cudaMalloc(byref(plan.grid), plan.grid_nbytes))


def _default_options(options):
    ctypes.memset(options, 0, ctypes.sizeof(Options))


def _make_plan(real, kind, dim, modes, sign, batch, eps, handle, options_pointer):
    options = Options.from_address(options_pointer)
    shape = tuple(modes[:dim])[::-1]
    if kind != 3 and (min(shape) < 1 or math.prod(shape) > _INT32_MAX):
        raise Failure(BAD_SIZE)
    sign = 1 if sign >= 0 else -1
    device, stream = options.gpu_device_id, options.gpu_stream
    oversampling = options.upsampfac or (1.25 if kind == 3 and eps >= 1e-9 else 2.0)
    plan = Plan(kind, shape, sign, batch, eps, real, device, stream, options.modeord, oversampling)
    with _on_device(device) as runtime:
        _check(runtime.cudaGetLastError())
        _check(binding.book(device, stream, "cufinufft_makeplan", []))
        if kind != 3:
            cells = (options.gpu_maxbatchsize or min(batch, 8)) * 2**dim * math.prod(shape)
            if cells > _INT32_MAX:
                binding.violation("out of bounds: cufinufft sizes its grid with a 32-bit integer")
            _allocate_grid(runtime, plan, cells)
    handle[0] = next(_handles)
    plans[handle[0]] = plan
    return EPS_TOO_SMALL if kind == 3 and eps < np.finfo(real).eps else 0


def _set_points(handle, count, x, y, z, target_count, s, t, u):
    plan = _find(handle, "cufinufft_setpts")
    dim = len(plan.shape)
    if count == 0 or (plan.kind == 3 and target_count == 0):
        raise Failure(CUDA_FAILURE)  # a launch with an empty grid
    if plan.kind == 3 and binding.library().double_context() != plan.device:
        binding.violation("wrong device: a type 3 cufinufft_setpts does not switch device")
    points = [_array(p, (count,), plan.real) for p in (x, y, z)[:dim]][::-1]
    targets = [_array(p, (target_count,), plan.real) for p in (s, t, u)[:dim] if p][::-1]
    with _on_device(plan.device) as runtime:
        _check(runtime.cudaGetLastError())
        if plan.kind == 3 and not plan.grid:
            try:
                _allocate_grid(runtime, plan, count + target_count)
            except Failure:
                del plans[handle]
                raise
        accesses = [*_reads(points + targets), (plan.grid.value, plan.grid_nbytes, True)]
        _check(binding.book(plan.device, plan.stream, "cufinufft_setpts", accesses))
        _check(runtime.cudaStreamSynchronize(plan.stream))
    if not all(np.isfinite(array).all() for array in points + targets):
        binding.violation("out of bounds: cufinufft was given a point that is not finite")
        raise Failure(CUDA_FAILURE)
    plan.points = [] if plan.kind == 3 else points
    plan.binned = [array.copy() for array in points]
    plan.targets = [array.copy() for array in targets]
    plan.cpu_plan = None
    return 0


def _compute(plan, values, modes):
    import finufft

    if not all(map(np.array_equal, plan.points, plan.binned)):
        binding.violation("stale points: their memory has changed since cufinufft_setpts")
    if plan.cpu_plan is None:
        size = len(plan.shape) if plan.kind == 3 else plan.shape
        options = {"upsampfac": plan.oversampling, "modeord": plan.modeord, **_LIKE_THE_GPU}
        plan.cpu_plan = finufft.Plan(
            plan.kind, size, plan.batch, plan.eps, plan.sign, values.dtype, **options
        )
        plan.cpu_plan.setpts(*plan.binned, **dict(zip("stu", plan.targets, strict=False)))
    source, target = (modes, values) if plan.kind == 2 else (values, modes)
    target[...] = plan.cpu_plan.execute(source).reshape(target.shape)


def _execute(handle, values_pointer, modes_pointer):
    plan = _find(handle, "cufinufft_execute")
    dtype = np.result_type(plan.real, 1j)
    shape = plan.targets[0].shape if plan.kind == 3 else plan.shape
    values = _array(values_pointer, (plan.batch, len(plan.binned[0])), dtype)
    modes = _array(modes_pointer, (plan.batch, *shape), dtype)
    if (values_pointer | modes_pointer) % dtype.itemsize:
        binding.violation("misaligned: cufinufft_execute")
    accesses = [
        (values_pointer, values.nbytes, plan.kind == 2),
        (modes_pointer, modes.nbytes, plan.kind != 2),
        (plan.grid.value, plan.grid_nbytes, True),
        *_reads(plan.points),
    ]
    capturing = binding.is_capturing(plan.stream)
    replay = (lambda: _compute(plan, values, modes)) if capturing else None
    with _on_device(plan.device) as runtime:
        _check(runtime.cudaGetLastError())
        _check(binding.book(plan.device, plan.stream, "cufinufft_execute", accesses, replay))
        if plan.kind == 3:
            _check(runtime.cudaStreamSynchronize(plan.stream))
    if not capturing:
        _compute(plan, values, modes)
    return 0


def _destroy(handle):
    plan = _find(handle, "cufinufft_destroy")
    del plans[handle]
    with _on_device(plan.device) as runtime:
        runtime.double_require_idle(plan.grid, plan.grid_nbytes, b"cufinufft_destroy")
        binding.book(plan.device, plan.stream, "cufinufft_destroy", [])  # it frees on the stream
        runtime.double_release(plan.grid, b"cufinufft_destroy")
    return 0


def _export(function, *parameters, bound=()):
    def call(*args):
        try:
            return function(*bound, *args) or 0
        except Failure as failure:
            return failure.args[0]
        except BaseException:  # ctypes would swallow it
            binding.violation(f"the stand-in failed: {traceback.format_exc(limit=-2)!r}")
            return CUDA_FAILURE

    return CFUNCTYPE(c_int, *parameters)(call)


def library():
    """What `ctypes.CDLL` would give for the real one, which also reaches the runtime it links."""
    exports = {
        "cufinufft_default_opts": _export(_default_options, c_void_p),
        "cudaGetLastError": binding.library().cudaGetLastError,
    }
    coordinates = (c_int64, c_void_p, c_void_p, c_void_p)
    for prefix, real, c_real in (
        ("cufinufft", np.float64, c_double),
        ("cufinufftf", np.float32, c_float),
    ):
        planning = (c_int, c_int, POINTER(c_int64), c_int, c_int, c_real, POINTER(c_void_p))
        exports |= {
            f"{prefix}_makeplan": _export(_make_plan, *planning, c_void_p, bound=(real,)),
            f"{prefix}_setpts": _export(_set_points, c_void_p, *coordinates, *coordinates),
            f"{prefix}_execute": _export(_execute, c_void_p, c_void_p, c_void_p),
            f"{prefix}_destroy": _export(_destroy, c_void_p),
        }
    return SimpleNamespace(**exports)
