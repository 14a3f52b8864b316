"""For devres's own tests, not public API: a log of stream calls, and the limits of MPS."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import torch

from devres.testing.simulation import library

# In the order of `enum class Call` in devices.h.
_KINDS = (
    "record",
    "wait",
    "synchronize_event",
    "synchronize_stream",
    "synchronize_device",
    "record_stream",
)


class StreamCall(NamedTuple):
    kind: str
    device: int
    stream: int | None  # Stream.stream_id; for "wait", of the stream that waits
    event: int | None  # the same number for every call on one event


@contextlib.contextmanager
def stream_log() -> Iterator[list[StreamCall]]:
    """Yield a list that, once the block has ended, holds the calls of all threads in order."""
    backend = library.load()
    calls: list[StreamCall] = []
    start = backend.sim_open_log()
    try:
        yield calls
    finally:
        entry = (ctypes.c_int64 * 4)()
        while backend.sim_read_log(start + len(calls), entry):
            kind, device, *identities = entry
            stream, event = (None if number < 0 else number for number in identities)
            calls.append(StreamCall(_KINDS[kind], device, stream, event))
        backend.sim_close_log()


@contextlib.contextmanager
def like_mps(device: torch.device) -> Iterator[torch.device]:
    """Give a simulated device the limits of Apple's MPS.

    It then holds neither float64 nor complex128, and cannot convert to them on the way out. It
    has one stream, on which `synchronize`, `query` and `Tensor.record_stream` raise.
    """
    library.load().sim_set_like_mps(device.index, True)
    try:
        yield device
    finally:
        library.load().sim_set_like_mps(device.index, False)
