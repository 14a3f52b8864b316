"""The backends, one file each, and the order in which "auto" tries them."""

from collections.abc import Iterator

import torch

from devres.nufft.backends import cufinufft, ducc0, finufft, torch_ops
from devres.nufft.backends.base import LibraryPlan, Spec

__all__ = ["BACKENDS", "NAMES", "LibraryPlan", "Spec", "candidates", "choose", "load"]

# Fastest first, on each device that they serve.
BACKENDS: dict[str, type[LibraryPlan]] = {
    "ducc0": ducc0.Plan,
    "finufft": finufft.Plan,
    "cufinufft": cufinufft.Plan,
    "torch": torch_ops.Plan,
}
NAMES = tuple(BACKENDS)


def load(name: str) -> type[LibraryPlan]:
    """The backend of that name, or an ImportError that says how to install its library."""
    BACKENDS[name].library.load()
    return BACKENDS[name]


def choose(device: torch.device) -> str:
    """The backend that "auto" takes on `device` for types 1 and 2, within that backend's limits."""
    names = (name for name, _ in candidates("auto", device))
    return next(name for name in names if not BACKENDS[name].library.problem())


def candidates(name: str, device: torch.device) -> Iterator[tuple[str, bool]]:
    """The backends that may serve data on `device`, best first, and whether each needs the host."""
    native = [each for each, plan in BACKENDS.items() if plan.device_type in (None, device.type)]
    on_host = [each for each, plan in BACKENDS.items() if plan.device_type == "cpu"]
    allowed = dict.fromkeys(native + on_host)
    if name != "auto" and name not in allowed:
        raise ValueError(
            f"backend={name!r} cannot transform data on {device}. Move the data to a device "
            'that it serves, or pass backend="auto".'
        )
    return ((each, each not in native) for each in allowed if name in ("auto", each))
