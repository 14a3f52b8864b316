"""Simulated devices: `sim:0`, `sim:1`, ... on any machine."""

import atexit
import numbers
import threading

import torch

from devres.core.devices import resolve
from devres.testing.simulation import _torch, device_module, library, operators, transfers

MAX_DEVICES = 64  # kMaxDevices in devices.h

_lock = threading.Lock()


def simulate(n: int) -> list[torch.device]:
    """Give this process `n` distinct devices on host memory, and return them.

    They become torch's accelerator for the rest of the process, in place of any GPU. Call this
    before the first `backward()`. A later call returns the first `n` devices and removes none.
    """
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"simulate needs a whole number of devices, as in simulate(2), not {n!r}.")
    if not 1 <= n <= MAX_DEVICES:
        raise ValueError(f"simulate can make from 1 to {MAX_DEVICES} devices, not {n}.")
    with _lock:
        if n > device_module.count:
            _refuse_if_too_late(n)
            first_call = device_module.count == 0
            device_module.count = int(n)
            library.load().sim_set_device_count(int(n))
            if first_call:
                _install()
    return [torch.device("sim", index) for index in range(n)]


def set_capacity(device: torch.device | str | int, nbytes: int | None) -> None:
    """Make allocations raise `torch.OutOfMemoryError` once `device` would hold over `nbytes`.

    Tensors already there count towards the limit and stay valid. `None` lifts it.
    """
    if device_module.count == 0:
        raise RuntimeError("There are no simulated devices yet: call simulate(n) first.")
    where = resolve(device, "set_capacity", by_index=True)
    if where.type != "sim":
        raise ValueError(f"set_capacity needs a simulated device, such as sim:0, not {where}.")
    if nbytes is not None:
        if isinstance(nbytes, bool) or not isinstance(nbytes, numbers.Integral):
            raise TypeError(
                f"The capacity must be a whole number of bytes or None, not {nbytes!r}."
            )
        if not 0 <= nbytes < 2**63:
            raise ValueError(f"The capacity must be from 0 to 2**63 - 1 bytes, not {nbytes}.")
    library.load().sim_set_capacity(where.index, -1 if nbytes is None else int(nbytes))


def _refuse_if_too_late(n: int) -> None:
    if (other := _torch.custom_backend_name()) not in (None, "sim"):
        raise RuntimeError(
            f"torch has room for one custom device type, and {other!r} has taken it. Call simulate "
            "in a process that does not load that backend (TORCH_DEVICE_BACKEND_AUTOLOAD=0 stops "
            "torch from loading it unasked)."
        )
    if torch.cuda.is_initialized():
        reason = "CUDA is already in use, and a process has only one kind of accelerator"
    elif library.load().sim_autograd_has_started():
        reason = (
            "backward() has already run, and at that moment autograd fixed the number of devices "
            f"that it serves ({device_module.count} simulated)"
        )
    else:
        return
    raise RuntimeError(
        f"simulate({n}) was called too late: {reason}. Call it at the top of the script or of "
        "conftest.py, with the most devices that you will need. In a notebook, restart the kernel."
    )


def _install() -> None:
    torch.utils.rename_privateuse1_backend("sim")
    library.load().sim_install()
    _torch.register_device_module("sim", device_module)
    operators.install()
    transfers.install()
    _hide_real_accelerators()
    atexit.register(library.load().sim_drain_autograd_threads)


def _hide_real_accelerators() -> None:
    # torch.accelerator prefers the simulated devices, but DataParallel and others ask these first.
    if torch.backends.cuda.is_built():
        vars(torch.cuda).update(is_available=lambda: False, device_count=lambda: 0)
    for backend in (torch.backends.mps, torch.xpu):
        if backend.is_available():
            vars(backend).update(is_available=lambda: False)
