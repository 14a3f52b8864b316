"""`devres.registry`: inspection and limits across all resources."""

import math
import numbers
from dataclasses import dataclass
from typing import cast

import torch

from devres.core import cache, devices
from devres.core.cache import Shelf, all_shelves
from devres.core.resource import DeviceResource


@dataclass(frozen=True)
class Stats:
    """One resource on one device. Resources of one class with `scope = "process"` share one."""

    resource: DeviceResource | None  # None where only a replica or a lease is left of it
    name: str
    device: torch.device
    plans: int
    leased: int
    nbytes: int
    hits: int
    builds: int
    updates: int
    evictions: int
    build_seconds: float
    building: int  # builds and updates that are under way


class Registry:
    """Knows every resource that has been used, without keeping any alive. Print it for a table."""

    def stats(self) -> list[Stats]:
        """One record per resource and device. Looking does not change the order of eviction."""
        return [_stats(shelf) for shelf in all_shelves() if not shelf.closed or shelf.with_plans()]

    def clear(self, device: devices.Where | None = None) -> None:
        """Release every resource's plans, on one device or on all."""
        only = None if device is None else devices.resolve(device, "devres.registry.clear")
        cache.clear(all_shelves(only))

    def budget(self, device: devices.Where) -> int | None:
        """The bytes that plans may hold on a device, or None for no limit."""
        allowed = cache.budget_of(devices.resolve(device, "devres.registry.budget")).allowed
        return None if allowed == cache.NO_LIMIT else allowed

    def set_budget(self, device: devices.Where, nbytes: float | None) -> None:
        """Evict the least recently used idle plans while those on `device` exceed `nbytes`."""
        device = devices.resolve(device, "devres.registry.set_budget")
        if nbytes is None:
            cache.budget_of(device).allowed = cache.NO_LIMIT
            return
        is_number = isinstance(nbytes, numbers.Real) and not isinstance(nbytes, bool)
        if not (is_number and 0 <= nbytes < math.inf):
            raise ValueError(
                f"devres.registry.set_budget: the budget is {nbytes!r}. "
                "Give a number of bytes, 0 or more, or None for no limit."
            )
        cache.budget_of(device).allowed = min(int(nbytes), cache.NO_LIMIT)
        cache.enforce_budget(device)

    def __repr__(self) -> str:
        records = sorted(self.stats(), key=lambda s: (s.name, s.device.type, s.device.index or 0))
        rows = [_HEADINGS, *map(_row, records)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if column < 2 else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ]
        for device, budget in cache.budgets.copy().items():
            if budget.allowed != cache.NO_LIMIT:
                lines.append(f"budget on {device}: {_size(budget.allowed)}")
        return "\n".join(lines)


_COUNTS = ("hits", "builds", "updates", "evictions")
_HEADINGS = (
    "resource",
    "device",
    "plans",
    "leased",
    "nbytes",
    *_COUNTS,
    "build_seconds",
    "building",
)


def _row(stats: Stats) -> tuple[str, ...]:
    counts = (getattr(stats, name) for name in _COUNTS)
    cells = stats.name, stats.device, stats.plans, stats.leased, _size(stats.nbytes), *counts
    return *map(str, cells), f"{stats.build_seconds:.3f}", str(stats.building)


def _size(nbytes: int) -> str:
    for power, unit in (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:.1f} {unit}"
    return f"{nbytes} B"


def _stats(shelf: Shelf) -> Stats:
    entries = shelf.with_plans()
    return Stats(
        resource=cast(DeviceResource | None, shelf.owner and shelf.owner()),
        name=shelf.name,
        device=shelf.device,
        plans=len(entries),
        leased=sum(entry.leases > 0 for entry in entries),
        nbytes=sum(entry.nbytes for entry in entries),
        hits=shelf.hits,
        builds=shelf.builds,
        updates=shelf.updates,
        evictions=shelf.evictions,
        build_seconds=shelf.build_seconds,
        building=sum(entry.is_building for entry in shelf.entries.copy()),
    )


registry = Registry()
