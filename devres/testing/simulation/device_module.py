"""Becomes `torch.sim`: what torch and frameworks expect of a module like `torch.cuda`."""

import contextlib

import torch

from devres.core.devices import Device
from devres.testing.simulation import _torch

count = 0

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
empty_cache = torch.accelerator.empty_cache
set_device = torch.accelerator.set_device_index
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return count


def device(which: Device) -> contextlib.AbstractContextManager[object]:
    return torch.accelerator.device_index(_torch.device_index(which))


def stream(which: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    if which is None:
        return contextlib.nullcontext()
    # A Stream keeps what to restore on itself, so threads must not enter the same object.
    return torch.Stream(which.stream_id, which.device_index, which.device_type)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    """Simulated devices draw from the CPU's generator, which torch.manual_seed has seeded."""


def get_rng_state(device: Device | None = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: Device | None = None) -> None:
    torch.set_rng_state(state)
