"""Entering a lease when the extension found no free plan."""

import threading

import torch

from devres._native import Lease
from devres.core import building, devices, disposal, graphs, keys, torch_private
from devres.core.cache import Entry, Shelf, Stage


@torch_private.never_compiled
def lend(lease: Lease) -> object:
    """Return a plan that `lease` holds. On any error the extension gives back what was taken."""
    shelf = lease._shelf
    if devices.is_capturing(shelf.device):
        return graphs.lend(lease)
    disposal.dispose_postponed()
    # Ctrl-C may have come between an entry's retirement and its disposal.
    disposal.release(shelf, (e for e in shelf.entries.copy() if e.stage == Stage.RETIRED))
    stream = devices.current_stream(shelf.device)

    while True:
        # Queue first and look second: of several threads, only the earliest finds no twin.
        reserved = Entry(lease._key, stream)
        lease._take(reserved)
        shelf.entries.append(reserved)
        if shelf.closed:
            reserved.retire()
        twins = _earlier_twins(shelf, reserved)
        usable = next((twin for twin in twins if _can_serve(twin, stream)), None)
        if twins:
            reserved.key = lease._key = (usable or twins[0]).key
        if usable is None:
            building.fill(shelf, reserved)
            return reserved.plan

        lease.__exit__()
        _wait_for_build(shelf, usable)
        if usable.stage == Stage.READY and lease._take(usable):
            _order_after_build(usable, stream)
            return usable.plan


def _earlier_twins(shelf: Shelf, entry: Entry) -> list[Entry]:
    """The entries ahead of this one that stand for the same values."""
    entries = shelf.entries.copy()
    earlier = entries[: entries.index(entry)]
    if not earlier:
        return []
    view, args = keys.thaw(entry.key)
    return [
        other
        for other in earlier
        if other.stage <= Stage.READY
        and (other.key is entry.key or keys.matches(other.key, view, args, keys.Check.QUIET))
    ]


def _can_serve(entry: Entry, stream: torch.Stream | None) -> bool:
    return entry.shareable or (not entry.leases and entry.serves(stream))


def _wait_for_build(shelf: Shelf, entry: Entry) -> None:
    if entry.stage == Stage.BUILDING and entry.builder == threading.get_ident():
        raise RuntimeError(
            f"{keys.describe(entry.key, shelf.device)}: build() asks for the very plan that it is "
            "building. Let it use other arguments, or another resource."
        )
    while entry.stage == Stage.BUILDING:
        entry.settled.wait(0.1)  # Ctrl-C may have kept the builder from signalling


def _order_after_build(entry: Entry, stream: torch.Stream | None) -> None:
    if stream is not None and not entry.serves(stream):
        assert entry.built is not None
        stream.wait_event(entry.built)
        entry.streams[devices.handle_of(stream)] = stream
