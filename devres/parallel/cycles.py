"""Frees replicas that refer to themselves without waiting for the cycle collector.

A replica whose `forward` is bound to it is a reference cycle that holds a copy of the weights. The
collector counts objects, not device memory, so dozens could pile up. Yet a replica cannot simply
be taken apart when its call ends: activation checkpointing runs it again in backward, and a hook
may have kept it. So this does what the collector would, for one replica: if all references to its
objects come from its own objects, nobody can notice that they are emptied.
"""

import gc
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np

from devres.parallel.layouts import Layout

Member = tuple[Any, Layout, Iterable[Any]]
"""An object, its layout and the names of the attributes through which it may loop."""

_CONTAINERS = frozenset({dict, list, tuple})

# Enough for a few forward passes before one backward. After that it is the collector's job.
_ATTEMPTS = 10


def on_cycles(edges: list[tuple[int, int]]) -> set[int]:
    """The vertices on a cycle or between two. Once those are cut, the rest is freed unaided."""
    downstream = _below_cycles(edges)
    return _below_cycles([(target, holder) for holder, target in edges if holder in downstream])


def _below_cycles(edges: list[tuple[int, int]]) -> set[int]:
    """What remains after peeling off every vertex that has no holder left, less the leaves."""
    targets = defaultdict(list)
    for holder, target in edges:
        targets[holder].append(target)
    holders = Counter(map(itemgetter(1), edges))
    free = [key for key in targets if key not in holders]
    for key in free:
        for target in targets.pop(key, ()):
            holders[target] -= 1
            if not holders[target]:
                free.append(target)
    return set(targets)


class Tangle:
    """Those modules and copies of one replica that refer to each other in circles."""

    def __init__(self, members: Iterable[Member]) -> None:
        objects, self._layouts, names = zip(*members, strict=True)
        self._objects, self._names = list(objects), list(map(tuple, names))
        self.attempts = 0

    def is_unreachable(self) -> bool:
        total = sum(_reference_counts(self._objects))
        is_member = set(map(id, self._objects)).__contains__
        arrays = [obj for obj in self._objects if issubclass(type(obj), np.ndarray)]
        # Arrays hide their contents from the collector.
        held = gc.get_referents(*self._objects, *(np.asarray(a).ravel().tolist() for a in arrays))
        while held:
            total -= sum(map(is_member, map(id, held)))
            # A container with a single holder, such as a `__dict__`, is part of that holder.
            held = list(compress(held, map(_CONTAINERS.__contains__, map(type, held))))
            held = list(compress(held, map((1).__eq__, _reference_counts(held))))
            held = gc.get_referents(*[each for each in held if not is_member(id(each))])
        return total == 0

    def cut(self) -> None:
        for obj, layout, names in zip(self._objects, self._layouts, self._names, strict=True):
            if layout.kind.clear:
                layout.kind.clear(obj)
            if names:
                layout.write(obj, dict.fromkeys(names).items())


def _reference_counts(objects: list[Any]) -> list[int]:
    """How many references each object has, apart from the one in this list."""
    (overhead,) = map(sys.getrefcount, [object()])
    return list(map((-overhead).__add__, map(sys.getrefcount, objects)))


class ReplicaCycles:
    """Replicas that may be garbage. It has a last try when it is collected itself."""

    def __init__(self) -> None:
        self._tangles: deque[Tangle] = deque()

    def add(self, tangle: Tangle) -> None:
        self._tangles.append(tangle)

    def release(self) -> None:
        """Free the replicas that nothing else refers to. Any thread may call this at any time."""
        for _ in range(len(self._tangles)):
            try:
                tangle = self._tangles.popleft()
            except IndexError:
                return
            tangle.attempts += 1
            if tangle.is_unreachable():
                tangle.cut()
            elif tangle.attempts < _ATTEMPTS:
                self._tangles.append(tangle)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release()
