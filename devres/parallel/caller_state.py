"""The settings that torch keeps per thread, carried from a caller to its workers."""

import contextvars
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch


class CallerState:
    """The calling thread's grad mode, inference mode, autocast and current streams."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.context = contextvars.copy_context()
        """Context variables, in which torch.compile keeps its configuration."""
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in devices)}
        ]
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._streams = {device: torch.accelerator.current_stream(device) for device in devices}

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Everything is set, even if it is off, in case an earlier job left it on."""
        stream = self._streams[device]
        with ExitStack() as stack:
            stack.enter_context(torch.accelerator.device_index(device.index))
            # Not `with stream`, which keeps what it must restore in the shared stream object.
            stack.callback(torch.accelerator.set_stream, torch.accelerator.current_stream(device))
            torch.accelerator.set_stream(stream)
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, self._autocast_cache))
            yield
