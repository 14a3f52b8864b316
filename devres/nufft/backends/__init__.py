"""The NUFFT libraries, one file each, and the choice between them."""

import importlib
import warnings

import torch

from devres.nufft.backends.base import LibraryPlan, Spec

__all__ = ["NAMES", "LibraryPlan", "Spec", "candidates", "load", "loaded"]

# Fastest first. Each name is a file in this folder that defines `Plan`.
_BY_DEVICE_TYPE = {"cpu": ("ducc0", "finufft"), "cuda": ("cufinufft",)}
NAMES = tuple(name for names in _BY_DEVICE_TYPE.values() for name in names)

_SIMULATED = "sim"
_outcomes: dict[str, type[LibraryPlan] | str] = {}  # a backend, or why it failed to load
_warned_device_types: set[str] = set()


def load(name: str) -> type[LibraryPlan]:
    """The backend of that name, or an ImportError that says how to install it."""
    found = _try_load(name)
    if isinstance(found, str):
        raise ImportError(found)
    return found


def candidates(name: str, device: torch.device) -> tuple[list[str], bool]:
    """The backends that may serve data on `device`, best first, and whether they need the host."""
    native = _BY_DEVICE_TYPE.get(device.type, ())
    host = _BY_DEVICE_TYPE["cpu"]
    if name in native or name in host:
        load(name)
        return [name], name not in native
    if name != "auto":
        raise ValueError(
            f"backend={name!r} cannot transform data on {device}. Move the data to a device "
            'that it serves, or pass backend="auto".'
        )
    if installed := _installed(native):
        return installed, False
    if installed := _installed(host):
        _warn_of_host(device.type, native)
        return installed, True
    reasons = " ".join(str(_try_load(name)) for name in dict.fromkeys(native + host))
    raise ImportError(f"devres.nufft found no NUFFT library for {device}. {reasons}")


def loaded() -> list[type[LibraryPlan]]:
    return [found for found in list(_outcomes.values()) if not isinstance(found, str)]


def _try_load(name: str) -> type[LibraryPlan] | str:
    if name not in _outcomes:
        _outcomes[name] = _import(name)
    return _outcomes[name]


def _import(name: str) -> type[LibraryPlan] | str:
    backend: type[LibraryPlan] = importlib.import_module(f"{__name__}.{name}").Plan
    try:
        backend.load()
    except (ImportError, OSError) as error:
        return f"{name} could not be loaded ({error}); install it with `{backend.install}`."
    return backend


def _installed(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if not isinstance(_try_load(name), str)]


def _warn_of_host(device_type: str, missing: tuple[str, ...]) -> None:
    if device_type == _SIMULATED or device_type in _warned_device_types:
        return
    _warned_device_types.add(device_type)
    reason = " ".join(str(_try_load(name)) for name in missing) or "No NUFFT library runs there."
    warnings.warn(
        f"devres.nufft copies {device_type} data to the host and back, which is slow. {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
