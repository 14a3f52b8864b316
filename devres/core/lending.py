"""Entering a lease when the extension found no free plan."""

import itertools
import sys
import threading
import warnings
from collections.abc import Callable

import torch

from devres import _torch
from devres._native import Lease
from devres.core import building, devices, disposal, graphs, keys, sharing
from devres.core.cache import Entry, Shelf, Stage


@_torch.never_compiled
def lend(lease: Lease) -> object:
    """Return a plan that `lease` holds. On any error the extension gives back what was taken."""
    shelf = lease._shelf
    if devices.is_capturing(shelf.device):
        return graphs.lend(lease)
    disposal.dispose_postponed()
    # Ctrl-C may have come between an entry's retirement and its disposal.
    disposal.release(shelf, shelf.retired())
    stream = devices.current_stream(shelf.device)

    # Queue first and look second: of several threads, only the earliest finds no twin.
    reserved = Entry(lease._key, stream)
    lease._take(reserved)
    shelf.entries.append(reserved)
    if shelf.closed:
        reserved.retire()

    for twin in _earlier_twins(shelf, reserved):
        reserved.key = lease._key = twin.key  # so that the extension finds all of them next time
        if twin.shareable and not _wait_for_build(shelf, twin):
            break
        if (twin.shareable or twin.serves(stream)) and lease._take(twin):
            lease._give_back(reserved)
            _order_after_build(twin, stream)
            return twin.plan
    building.fill(shelf, reserved)
    return reserved.plan


def warn_of_dropped_lease(
    shelf: Shelf, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    if not is_finalizing():
        warnings.warn(
            f"A lease of {shelf.name} was dropped while entered, so its plan may now be lent to "
            "others or destroyed. Write `with resource.use(x) as plan:`.",
            RuntimeWarning,
            stacklevel=2,
        )


def _earlier_twins(shelf: Shelf, entry: Entry) -> list[Entry]:
    """The entries ahead of this one that stand for the same values."""
    earlier = list(itertools.takewhile(lambda other: other is not entry, shelf.entries.copy()))
    if not earlier:
        return []
    while True:
        values = sharing.values_of(entry.key)
        view, args = keys.thaw(entry.key, values)
        twins = [
            other
            for other in earlier
            if other.stage <= Stage.READY
            and (other.key is entry.key or keys.matches(other.key, view, args, keys.Check.QUIET))
        ]
        if sharing.are_current(values):
            return twins


def _wait_for_build(shelf: Shelf, entry: Entry) -> bool:
    """False if this thread must not wait, because it has re-entered from the entry's own lookup."""
    if entry.stage == Stage.BUILDING and entry.thread == threading.get_ident():
        if entry.frozen is None or entry.plan is not None:
            return False
        raise RuntimeError(
            f"{keys.describe(entry.key, shelf.device)}: build() asks for the very plan that it is "
            "building. Let it use other arguments, or another resource."
        )
    while entry.stage == Stage.BUILDING:
        entry.settled.wait(0.1)  # Ctrl-C may have kept the builder from signalling
    return True


def _order_after_build(entry: Entry, stream: torch.Stream | None) -> None:
    if stream is not None and not entry.serves(stream):
        assert entry.built is not None
        stream.wait_event(entry.built)
        entry.streams[devices.handle_of(stream)] = stream
