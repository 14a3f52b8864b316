"""The limits on idle plans: `max_plans` for a resource, the budget for a device, and its memory."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from devres import _torch
from devres._torch import named_range
from devres.core import devices, disposal, keys
from devres.core.cache import Entry, Shelf, Stage, all_shelves
from devres.core.disposal import logger

Result = TypeVar("Result")

budgets: dict[torch.device, int] = {}


@_torch.never_compiled
def settle(shelf: Shelf, entry: Entry) -> None:
    """Called by the extension when a retired or watched entry's last lease ends."""
    if entry.stage == Stage.RETIRED:
        disposal.dispose(shelf, entry)
    else:
        enforce_limits(shelf)


def enforce_limits(shelf: Shelf) -> None:
    plans = [entry for entry in shelf.live() if entry.plan is not None and not entry.captured]
    if len(plans) > shelf.max_plans and _watch(plans, shelf.device):
        idle = shelf.idle()
        for entry in idle[: max(0, len(idle) - shelf.max_plans)]:
            _evict(shelf, entry, max_plans_remedy(shelf))
    enforce_budget(shelf.device)


def max_plans_remedy(shelf: Shelf) -> str:
    return f"max_plans = {shelf.max_plans} is too small. Raise {shelf.name}.max_plans"


def enforce_budget(device: torch.device) -> None:
    budget = budgets.get(device)
    if budget is None:
        return
    held = [(shelf, entry) for shelf in all_shelves(device) for entry in shelf.with_plans()]
    excess = sum(entry.nbytes for _, entry in held) - budget
    if excess <= 0 or not _watch([entry for _, entry in held], device):
        return
    remedy = (
        f"the budget of {budget:,} bytes is too small. "
        f"Raise it with devres.registry.set_budget('{device}', nbytes)"
    )
    for shelf, entry in sorted(held, key=lambda pair: pair[1].last_used):
        if excess > 0 and entry.nbytes and _evict(shelf, entry, remedy):
            excess -= entry.nbytes


def _watch(entries: list[Entry], device: torch.device) -> bool:
    """Have these entries report their return, and say whether evicting is possible now.

    The marks come before the search for idle plans, so that no return falls between the two.
    """
    for entry in entries:
        entry.watched = True
    return not devices.is_capturing(device)


def _evict(shelf: Shelf, entry: Entry, remedy: str | None) -> bool:
    if entry.captured or not entry.retire_if_idle():
        return False
    shelf.evictions += 1
    with named_range(f"devres::evict {shelf.name}"):
        disposal.dispose(shelf, entry)
    logger.debug("evicted %s", keys.describe(entry.key, shelf.device))
    if remedy:
        with suppress(torch.OutOfMemoryError):  # it only feeds a warning
            shelf.history.record(entry.key, shelf.device, remedy)
    return True


def is_out_of_memory(error: BaseException) -> bool:
    """Recognises torch and Python. On the host and on MPS, torch raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    )


def retry_if_out_of_memory(
    attempt: Callable[[], Result],
    device: torch.device,
    recognises: Callable[[Exception], bool] = lambda error: False,
) -> Result:
    """Try once more after emptying the device. If that is not enough, raise the first error."""
    try:
        return attempt()
    except Exception as first:
        if not (is_out_of_memory(first) or recognises(first)):
            raise
        traceback.clear_frames(first.__traceback__)  # they hold what the attempt did allocate
        logger.info("out of memory on %s: releasing idle plans and trying again", device)
        disposal.dispose_postponed()
        for shelf in all_shelves(device):
            disposal.release(shelf, shelf.retired())  # such as one that was about to be updated
            for entry in shelf.live():
                _evict(shelf, entry, remedy=None)
        devices.empty_torch_cache(device)
        try:
            return attempt()
        except Exception as second:
            if not (is_out_of_memory(second) or recognises(second)):
                raise
        raise
