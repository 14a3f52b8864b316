"""CuPy, and its cuFFT."""

from types import ModuleType

import torch

from devres._libraries import Library


def _install_command() -> str:
    if torch.version.hip:
        return 'CUPY_INSTALL_USE_HIP=1 pip install "cupy>=14"'
    major = (torch.version.cuda or "13").partition(".")[0]
    return f'pip install "cupy-cuda{major}x>=14"'


def _import_cupy() -> ModuleType:
    import cupy

    if not hasattr(cupy.cuda.Stream, "from_external"):
        raise ImportError(f"version {cupy.__version__} is older than 14")
    return cupy


def _import_cufft() -> ModuleType:
    # Only the attribute, not `import cupy.cuda.cufft`, makes CuPy look for the library.
    return _import_cupy().cuda.cufft


CUPY = Library("cupy", "devres.cuda", _install_command(), _import_cupy, needs_gpu=True)
CUFFT = Library("cupy", "devres.cuda", _install_command(), _import_cufft, needs_gpu=True)

cupy, cufft = CUPY.load, CUFFT.load
