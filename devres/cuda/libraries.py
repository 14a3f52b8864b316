"""Imports CuPy on first use, and says how to mend it when that fails."""

from functools import cache
from types import ModuleType

import torch


def install_command() -> str:
    if torch.version.hip:
        return 'CUPY_INSTALL_USE_HIP=1 pip install "cupy>=14"'
    major = (torch.version.cuda or "13").partition(".")[0]
    return f'pip install "cupy-cuda{major}x>=14"'


def cupy() -> ModuleType:
    return _loaded(with_cufft=False)


def cufft() -> ModuleType:
    return _loaded(with_cufft=True)


def load_all() -> None:
    """Raise an ImportError that holds only the cause, if anything is missing."""
    if isinstance(cause := _try_import(True), str):
        raise ImportError(cause)


def _loaded(with_cufft: bool) -> ModuleType:
    found = _try_import(with_cufft)
    if isinstance(found, str):
        raise ImportError(
            f"CuPy could not be loaded ({found}); install it with `{install_command()}`."
        )
    return found


@cache
def _try_import(with_cufft: bool) -> ModuleType | str:
    try:
        import cupy

        if not hasattr(cupy.cuda.Stream, "from_external"):
            return f"version {cupy.__version__} is older than 14"
        # Only the attribute, not `import cupy.cuda.cufft`, makes CuPy look for the library.
        return cupy.cuda.cufft if with_cufft else cupy
    except (ImportError, OSError, RuntimeError) as error:
        return " ".join(str(error.__cause__ or error).split())  # CuPy adds a page of advice
