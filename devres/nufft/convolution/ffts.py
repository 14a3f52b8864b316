"""One-dimensional FFTs between fixed host buffers, by the fastest library installed."""

import ctypes
import functools
import importlib
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from devres._libraries import Library
from devres.nufft import backends, host

PYFFTW = Library(
    "pyfftw",
    "faster Nufft.normal on the CPU",
    "pip install pyfftw",
    lambda: importlib.import_module("pyfftw"),
)
_DUCC0 = backends.BACKENDS["ducc0"].library

# A Python function, or the address of a C function and the plan to call it with.
PlannedFFT = Callable[[], object] | tuple[int, object]
_ALIGNMENT = 64
# The methods that pyFFTW offers to Cython programs, up to the one that is needed here.
_CYTHON_METHODS = [
    "cpdef update_arrays",
    "cdef _update_arrays",
    "cpdef execute",
    "cdef fftw_exe get_fftw_exe",
    "cdef void execute_nogil(self) noexcept nogil",
]


def fastest_library() -> str:
    for library in PYFFTW, _DUCC0:
        if library.problem() is None:
            return library.name
    return "torch"


def runs_without_gil(library: str) -> bool:
    return library == "pyfftw" and _pyfftw_entry() is not None


@functools.cache
def _pyfftw_entry() -> int | None:
    """The address of `FFTW.execute_nogil`, found as Cython finds it: by its place in the .pxd."""
    pyfftw = PYFFTW.load()
    try:
        declarations = Path(str(pyfftw.__file__)).with_name("pyfftw.pxd").read_text("utf-8")
        table = pyfftw.FFTW.__pyx_vtable__
    except (OSError, AttributeError):
        return None
    body = declarations.partition("\ncdef class FFTW:\n")[2]
    methods = re.findall(r"^ +(cp?def [^#\n]*\(.*)", body, re.MULTILINE)[: len(_CYTHON_METHODS)]
    if len(methods) < len(_CYTHON_METHODS) or not all(
        map(str.startswith, methods, _CYTHON_METHODS)
    ):
        return None
    kind = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    address: int = kind(("PyCapsule_GetPointer", ctypes.pythonapi))(table, None)[len(methods) - 1]
    return address


def plan_fft(
    library: str, source: np.ndarray, out: np.ndarray, *, inverse: bool, threads: int, measure: bool
) -> PlannedFFT:
    """An unnormalised FFT of each row, which leaves `source` as it was. Measuring does not."""
    if library == "pyfftw":
        pyfftw = PYFFTW.load()
        direction = "FFTW_BACKWARD" if inverse else "FFTW_FORWARD"
        effort = "FFTW_MEASURE" if measure else "FFTW_ESTIMATE"
        with host.planning:
            plan = pyfftw.FFTW(source, out, (1,), direction, (effort,), threads)
        entry = _pyfftw_entry()
        step: PlannedFFT = plan.execute if entry is None else (entry, plan)
        return step
    if library == "ducc0":
        fft = _DUCC0.load().fft

        def execute() -> None:
            with host.delaying_forks():
                fft.c2c(source, (1,), not inverse, 0, out, threads)

        return execute
    host.note_threads(torch.get_num_threads())
    function, norm = (torch.fft.ifft, "forward") if inverse else (torch.fft.fft, "backward")
    given, wanted = torch.from_numpy(source), torch.from_numpy(out)
    return lambda: wanted.copy_(function(given, norm=norm))


def row_nbytes(length: int, itemsize: int) -> int:
    """An odd number of cache lines, unless less than one will do.

    At a stride of a power of two, a whole column competes for the same few cache sets.
    """
    nbytes = length * itemsize
    return nbytes if nbytes < _ALIGNMENT else (-(-nbytes // _ALIGNMENT) | 1) * _ALIGNMENT


def zero_rows(rows: int, length: int, dtype: np.dtype) -> np.ndarray:
    """Rows that are `row_nbytes` apart, from the start of a cache line on."""
    nbytes = rows * row_nbytes(length, dtype.itemsize)
    memory = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes].view(dtype).reshape(rows, -1)[:, :length]
