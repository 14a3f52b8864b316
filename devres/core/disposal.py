"""The end of a plan: exactly once, on its device, after its leases and its queued work."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from devres import _native
from devres.core import cuda_compare, devices, keys, sharing

if TYPE_CHECKING:
    from devres.core.cache import Entry, Shelf

logger = logging.getLogger("devres")

# Retired during a graph capture, which the wait for their work would have ruined.
_postponed: list[tuple["Shelf", "Entry"]] = []


def release(shelf: "Shelf", entries: Iterable["Entry"]) -> None:
    """Destroy idle plans now, and leased ones when they come back."""
    retired = list(entries)
    for entry in retired:
        entry.retire()
    while retired:
        try:
            dispose(shelf, retired.pop())
        except BaseException:  # Ctrl-C; nobody may come back for the others
            release(shelf, retired)
            raise


def clear(shelves: Iterable["Shelf"], *, keep_captured: bool = False) -> None:
    for shelf in shelves:
        entries = shelf.entries.copy()
        release(shelf, (entry for entry in entries if not (keep_captured and entry.captured)))
    dispose_postponed()


def close(shelves: list["Shelf"]) -> None:
    for shelf in shelves:
        shelf.closed = True
    clear(shelves)


def dispose(shelf: "Shelf", entry: "Entry") -> None:
    """Destroy a retired entry's plan, unless it is leased or another caller got there first."""
    if entry.leases or entry.process != os.getpid():
        return
    if entry.plan is None:
        entry.claim(shelf.entries)
        entry.settled.set()
    elif _is_capturing(shelf, entry):
        _postponed.append((shelf, entry))
    else:
        with devices.plain_execution(shelf.device), cuda_compare.beside_captures():
            finish_work(shelf, entry)
            if (frozen := entry.frozen) is not None and overrides(frozen.view, "destroy"):
                with suppress(MemoryError, RuntimeError):  # a full device must still be emptied
                    sharing.separate(entry.shared, shelf.device)
            del frozen
            # The claim comes last: until then, whoever sweeps next can make up for a Ctrl-C.
            if entry.claim(shelf.entries):
                destroy(shelf, entry)


def dispose_postponed() -> None:
    for _ in range(len(_postponed)):
        try:
            shelf, entry = _postponed.pop(0)
        except IndexError:  # another thread took the rest
            return
        dispose(shelf, entry)


def destroy(shelf: "Shelf", entry: "Entry") -> None:
    """For a claimed entry, under `plain_execution`. A failure is logged, so others still go."""
    assert entry.frozen is not None
    try:
        entry.frozen.view.destroy(entry.plan)
    except Exception:
        logger.exception("destroy() failed for %s", keys.describe(entry.key, shelf.device))
    finally:
        entry.plan = None  # here, since a plan's own finaliser needs its device current too
        entry.frozen, entry.shared = None, {}


def overrides(resource: object, method: str) -> bool:
    """Whether a resource has a `destroy` or `update` of its own."""
    return not getattr(getattr(resource, method), "does_nothing", False)


def _is_capturing(shelf: "Shelf", entry: "Entry") -> bool:
    return shelf.is_cuda and (
        devices.is_capturing(shelf.device)
        or any(_native.cuda_is_capturing(shelf.index, handle) for handle in entry.streams.copy())
    )


def finish_work(shelf: "Shelf", entry: "Entry") -> None:
    try:
        if entry.captured:  # a graph is replayed on any stream
            torch.cuda.synchronize(shelf.device)
        for stream in entry.streams.copy().values():
            stream.synchronize()
    except RuntimeError:
        logger.exception("could not wait for %s", keys.describe(entry.key, shelf.device))
