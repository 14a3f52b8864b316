"""Gives a reserved entry its plan, by updating an idle one or by building."""

import operator
import time

from devres._torch import named_range
from devres.core import devices, disposal, eviction, keys, sharing
from devres.core.cache import Entry, Shelf
from devres.core.disposal import logger


def fill(shelf: Shelf, entry: Entry) -> None:
    """If this raises, the lease gives the entry back, which destroys whatever it holds by then."""
    device, started = shelf.device, time.perf_counter()
    shelf.history.warn_if_rebuilding(entry.key, device)
    try:
        with (
            devices.plain_execution(device),
            named_range(f"devres::build {shelf.name}"),
        ):
            updated = _make_plan(shelf, entry)
            entry.nbytes = _size(entry)
            if entry.shareable and (stream := devices.current_stream(device)) is not None:
                entry.built = stream.record_event()
    except Exception as error:
        note = f"devres was building a plan for {keys.describe(entry.key, device)}."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise

    seconds = time.perf_counter() - started
    shelf.build_seconds += seconds
    shelf.updates += updated
    shelf.builds += not updated
    entry.publish()
    entry.settled.set()
    verb = "updated" if updated else "built"
    logger.debug("%s %s in %.3f s", verb, keys.describe(entry.key, device), seconds)
    eviction.enforce_limits(shelf)


def _make_plan(shelf: Shelf, entry: Entry) -> bool:
    """Returns whether an old plan was updated."""

    def attempt() -> bool:
        updated = _update(shelf, entry)
        if not updated:
            _build(shelf, entry)
        return updated

    updated = eviction.retry_if_out_of_memory(
        attempt, shelf.device, lambda error: keys.thaw(entry.key).view.is_out_of_memory(error)
    )
    entry.shared = sharing.share(entry.shared)
    return updated


def _build(shelf: Shelf, entry: Entry) -> None:
    copies = sharing.copy_snapshots(entry.key, shelf.device)
    entry.frozen = view, args = keys.thaw(entry.key, copies)
    try:
        entry.plan = view.build(shelf.device, *args)
    finally:
        if entry.plan is None:
            entry.frozen = None
    if entry.plan is None:
        raise TypeError(f"{shelf.name}.build() returned None. End it with `return plan`.")
    entry.shared = copies


def _update(shelf: Shelf, entry: Entry) -> bool:
    donor = _find_donor(shelf, entry)
    if donor is None or not donor.retire_if_idle():
        return False
    disposal.finish_work(shelf, donor)
    sharing.separate(donor.shared, shelf.device)
    copies = sharing.copy_snapshots(entry.key, shelf.device)
    frozen = keys.thaw(entry.key, copies)
    if not donor.claim(shelf.entries):
        return False
    try:
        try:
            updated = frozen.view.update(donor.plan, shelf.device, *frozen.args)
        finally:  # queued work may still read the old snapshots
            devices.finish_current_stream(shelf.device)
        if updated:
            entry.frozen, entry.shared = frozen, copies
            entry.plan, donor.plan = donor.plan, None
    finally:
        if donor.plan is not None:  # declined, or left half-updated
            disposal.destroy(shelf, donor)
    if entry.plan is not None and not donor.outdated:
        shelf.history.record(donor.key, shelf.device, eviction.max_plans_remedy(shelf))
    return entry.plan is not None


def _find_donor(shelf: Shelf, entry: Entry) -> Entry | None:
    """An idle plan that is outdated, or that the new one would push out anyway."""
    idle = shelf.idle()
    candidates = [other for other in idle if other.outdated]
    if len(idle) >= shelf.max_plans:
        candidates += idle[:1]
    if not candidates:
        return None
    view, args = keys.thaw(entry.key)
    return next((other for other in candidates if can_update(shelf, other, view, args)), None)


def can_update(shelf: Shelf, entry: Entry, resource: object, args: tuple[object, ...]) -> bool:
    return (
        disposal.overrides(resource, "update")
        and (entry.shareable or entry.serves(devices.current_stream(shelf.device)))
        and keys.matches(entry.key, resource, args, keys.Check.LAYOUT)
    )


def _size(entry: Entry) -> int:
    assert entry.frozen is not None
    reported = entry.frozen.view.plan_nbytes(entry.plan)
    if not hasattr(reported, "__index__") or reported < 0:
        raise TypeError(
            f"{entry.key.name}.plan_nbytes() returned {reported!r}. "
            "Return the plan's size as a whole number of bytes."
        )
    return operator.index(reported)
