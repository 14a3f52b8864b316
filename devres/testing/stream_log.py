"""Shows devres's own tests the order of stream calls on simulated devices. Not public API."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from devres.testing import native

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
    backend = native.library()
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
