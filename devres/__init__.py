"""Per-device plans, handles and buffers for PyTorch modules.

A *resource* declares, a *plan* is the native object built for one device, a *lease* lends a plan.
"""

import importlib
from typing import TYPE_CHECKING, Any

from devres._native import Lease
from devres.core import ddp as _ddp
from devres.core import process as _process
from devres.core.factory import resource
from devres.core.registry import registry
from devres.core.resource import DeviceResource
from devres.operator import LinearOperator

if TYPE_CHECKING:
    from devres import cuda, nufft, testing
    from devres.parallel.check import check
    from devres.parallel.data_parallel import DataParallel
    from devres.parallel.pool import Pool
    from devres.parallel.replicate import replicate

__version__ = "0.1.0"
__all__ = [
    "DataParallel",
    "DeviceResource",
    "Lease",
    "LinearOperator",
    "Pool",
    "check",
    "cuda",
    "nufft",
    "registry",
    "replicate",
    "resource",
    "testing",
]

_ddp.install()
_process.install()

_PARALLEL = {
    "DataParallel": "data_parallel",
    "Pool": "pool",
    "check": "check",
    "replicate": "replicate",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        """Loads everything around the core on first use."""
        if name in ("cuda", "nufft", "testing"):
            return importlib.import_module(f"devres.{name}")
        if name in _PARALLEL:
            return getattr(importlib.import_module(f"devres.parallel.{_PARALLEL[name]}"), name)
        raise AttributeError(f"module 'devres' has no attribute {name!r}")
