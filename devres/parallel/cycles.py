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
from collections.abc import Iterator
from itertools import chain, compress, starmap
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from devres.parallel.layouts import Layout

_CONTAINERS = frozenset({dict, list, tuple})
# The references that a sequence and `map` add to each item whose references are counted.
(_COUNTING_OVERHEAD,) = map(sys.getrefcount, [object()])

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

    def __init__(self, objects: list[Any], layouts: list[Layout], names: list[Any]) -> None:
        """`names` are each object's attributes through which it may loop."""
        self._objects, self._layouts, self._names = objects, layouts, names
        self.attempts = 0

    def is_unreachable(self) -> bool:
        group = (*self._objects, *_private_containers(self._objects))
        # Arrays hide their contents from the collector.
        classes = {cls for cls in set(map(type, group)) if issubclass(cls, np.ndarray)}
        arrays = list(compress(group, map(classes.__contains__, map(type, group))))
        # A replica may be running in another thread. These iterators are all drained in one step
        # of the interpreter, so the counts and the references are those of a single moment.
        moment: Iterator[Any] = chain(
            map(sum, [map(sys.getrefcount, group)]),
            starmap(gc.get_referents, [group]),
            map(list, map(attrgetter("flat"), arrays)),
        )
        total, *held = moment
        ours = _COUNTING_OVERHEAD * len(group) + len(self._objects) + len(arrays)
        is_member = set(map(id, group)).__contains__
        return total == ours + sum(map(is_member, map(id, chain(*held))))

    def cut(self) -> None:
        for obj, layout, names in zip(self._objects, self._layouts, self._names, strict=True):
            if layout.kind.clear:
                layout.kind.clear(obj)
            if names:
                layout.write(obj, dict.fromkeys(names).items())


def _private_containers(objects: list[Any]) -> list[Any]:
    """The containers that have a single holder among these objects, such as a `__dict__`."""
    found: list[Any] = []
    is_single = (_COUNTING_OVERHEAD + 1).__eq__
    while objects:
        objects = gc.get_referents(*objects)
        objects = list(compress(objects, map(_CONTAINERS.__contains__, map(type, objects))))
        objects = list(compress(objects, list(map(is_single, map(sys.getrefcount, objects)))))
        found += objects
    return found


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
