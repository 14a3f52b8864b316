"""cuFFT handles, scratch memory and a bridge to CuPy. Importing this loads neither CuPy nor CUDA."""

from devres.cuda.bridge import cupy_context, to_cupy, to_torch
from devres.cuda.buffer import Buffer
from devres.cuda.fft import FFT

__all__ = ["FFT", "Buffer", "cupy_context", "to_cupy", "to_torch"]
