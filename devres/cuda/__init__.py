"""cuFFT handles, scratch memory and a bridge to CuPy. CuPy is imported on first use."""

from devres.cuda.bridge import cupy_context, to_cupy, to_torch
from devres.cuda.buffer import Buffer
from devres.cuda.fft import FFT

__all__ = ["FFT", "Buffer", "cupy_context", "to_cupy", "to_torch"]
