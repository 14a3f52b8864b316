"""Imports CuPy on first use, and says how to mend it when that fails."""

from functools import cache
from types import ModuleType

import torch


def install_command() -> str:
    if torch.version.hip:
        return "CUPY_INSTALL_USE_HIP=1 pip install 'cupy>=14'"
    major = (torch.version.cuda or "13").partition(".")[0]
    return f"pip install 'cupy-cuda{major}x>=14'"


def cupy() -> ModuleType:
    return _loaded("cupy")


def cufft() -> ModuleType:
    return _loaded("cufft")


def _loaded(name: str) -> ModuleType:
    found = _try_import(name)
    if isinstance(found, str):
        raise ImportError(
            f"CuPy could not be loaded ({found}); install it with `{install_command()}`."
        )
    return found


@cache  # a failed import is slow, and FFT would repeat it on every call
def _try_import(name: str) -> ModuleType | str:
    try:
        import cupy

        if not hasattr(cupy.cuda.Stream, "from_external"):
            return f"version {cupy.__version__} is older than 14"
        # Only the attribute, not `import cupy.cuda.cufft`, makes CuPy look for the library.
        return cupy.cuda.cufft if name == "cufft" else cupy
    except (ImportError, OSError, RuntimeError) as error:
        # CuPy wraps the cause in a page of advice.
        return " ".join(str(error.__cause__ or error).split())
