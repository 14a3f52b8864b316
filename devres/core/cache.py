"""Where plans are kept: a cache per resource, a shelf per device, an entry per plan.

There are no locks, which the collector, Ctrl-C and fork could each catch half-way. Every change
is a single step under the GIL: an operation on a list or dict, or a method of the native entry.
"""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import torch

from devres import _native, _torch
from devres.core import devices, disposal
from devres.core.keys import Frozen, Key
from devres.core.sources import Source
from devres.core.thrashing import EvictionHistory

if TYPE_CHECKING:
    from devres.core.resource import DeviceResource


class Stage(IntEnum):
    """The life of an entry; see csrc/cache.h."""

    BUILDING = 0
    READY = 1
    RETIRED = 2


class Entry(_native.Entry):
    def __init__(self, key: Key, stream: torch.Stream | None) -> None:
        self.key, self.shareable = key, key.shareable
        self.frozen: Frozen | None = None  # kept as long as the plan, which may point into it
        self.shared: dict[_native.Snapshot, Source] = {}  # memory that plan and key both use
        self.nbytes = 0
        self.outdated = False  # kept only to be updated
        self.captured = False  # a CUDA graph may replay it at any time
        self.process, self.thread = os.getpid(), threading.get_ident()
        self.settled = threading.Event()  # the build has ended, either way
        self.built: torch.Event | None = None
        if stream is not None:
            self.streams[devices.handle_of(stream)] = stream

    @property
    def is_idle(self) -> bool:
        return self.stage == Stage.READY and not self.leases and not self.captured

    def serves(self, stream: torch.Stream | None) -> bool:
        return stream is None or devices.handle_of(stream) in self.streams


class Shelf(_native.Shelf):
    """It outlives its resource for as long as a lease is kept."""

    def __init__(self, cache: "Cache", name: str, device: torch.device) -> None:
        self.device, self.name, self.owner = device, name, cache.owner
        self.max_plans, self.history = cache.max_plans, cache.history
        self.closed = False
        self.builds = self.updates = self.evictions = 0
        self.build_seconds = 0.0
        if device.type != "cpu":
            self.index, self.is_cuda = device.index, device.type == "cuda"
            self.stream_getter = _torch.stream_getter(device)
        # The callback binds the table, since globals may be gone at shutdown.
        serial, table = next(_serials), _shelves
        table[serial] = weakref.ref(self, lambda _: table.pop(serial, None))

    def live(self) -> list[Entry]:
        """The entries that a lookup can find."""
        return [entry for entry in self.entries.copy() if entry.stage <= Stage.READY]

    def idle(self) -> list[Entry]:
        """The least recently used comes first."""
        entries = (entry for entry in self.entries.copy() if entry.is_idle)
        return sorted(entries, key=lambda entry: entry.last_used)

    def retired(self) -> list[Entry]:
        return [entry for entry in self.entries.copy() if entry.stage == Stage.RETIRED]

    def with_plans(self) -> list[Entry]:
        return [entry for entry in self.entries.copy() if entry.plan is not None]


class Cache(_native.Cache):
    """Only a resource and its replicas hold it, so its end is the end of their plans."""

    def __init__(self, owner: "DeviceResource | None" = None) -> None:
        self.owner = None if owner is None else weakref.ref(owner)
        self.max_plans = 0
        self.history = EvictionHistory()
        self.home: torch.device | None = None  # where `.to()` last sent the resource

    def shelves(self, device: torch.device | None = None) -> list[Shelf]:
        routes = self.routes.copy()
        return [
            shelf
            for route, shelf in routes.items()
            if isinstance(route, torch.device) and device in (None, route)
        ]

    @_torch.never_compiled
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At shutdown the plans' libraries, and this module's globals, may be gone.
        if self.routes and not is_finalizing():
            disposal.close(self.shelves())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        """For copies that bypass `__getstate__`, as a parametrized module's do."""
        return type(self)(memo.get(id(self.owner())) if self.owner else None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


_serials = itertools.count()
_shelves: dict[int, weakref.ref[Shelf]] = {}


def all_shelves(device: torch.device | None = None) -> list[Shelf]:
    alive = (reference() for reference in _shelves.copy().values())
    return [shelf for shelf in alive if shelf is not None and device in (None, shelf.device)]
