"""One-dimensional FFTs between fixed host buffers, by the fastest library installed."""

import functools
import importlib
from collections.abc import Callable

import numpy as np
import torch

from devres.nufft import host

Step = Callable[[], object]
_ALIGNMENT = 64
_LONGEST_PATIENT_FFT = 512


@functools.cache
def fastest_library() -> str:
    for name in "pyfftw", "ducc0":
        try:
            importlib.import_module(name)
        except (ImportError, OSError):
            continue
        return name
    return "torch"


def plan_fft(
    library: str, source: np.ndarray, out: np.ndarray, *, inverse: bool, threads: int, measure: bool
) -> Step:
    """An unnormalised FFT of each row, which leaves `source` as it was. Measuring does not."""
    if library == "pyfftw":
        import pyfftw

        direction = "FFTW_BACKWARD" if inverse else "FFTW_FORWARD"
        effort = _measuring_effort(source, out, threads) if measure else "FFTW_ESTIMATE"
        with host.planning:
            plan = pyfftw.FFTW(source, out, (1,), direction, (effort,), threads)
        step: Step = plan.execute
        return step
    if library == "ducc0":
        from ducc0 import fft

        return functools.partial(fft.c2c, source, (1,), not inverse, 0, out, threads)
    function, norm = (torch.fft.ifft, "forward") if inverse else (torch.fft.fft, "backward")
    given, wanted = torch.from_numpy(source), torch.from_numpy(out)
    return lambda: wanted.copy_(function(given, norm=norm))


def _measuring_effort(source: np.ndarray, out: np.ndarray, threads: int) -> str:
    """Only FFTW's patient search finds how to read down columns as fast as along rows."""
    is_strided = max(source.strides[1], out.strides[1]) > source.itemsize
    is_affordable = threads == 1 and source.shape[1] <= _LONGEST_PATIENT_FFT
    return "FFTW_PATIENT" if is_strided and is_affordable else "FFTW_MEASURE"


def zero_rows(rows: int, length: int, dtype: np.dtype) -> np.ndarray:
    """Rows that start on cache lines, an odd number of lines apart.

    At a stride of a power of two, a whole column competes for the same few cache sets.
    """
    lines = -(-length * dtype.itemsize // _ALIGNMENT) | 1
    nbytes = rows * lines * _ALIGNMENT
    memory = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes].view(dtype).reshape(rows, -1)[:, :length]
