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
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, starmap
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from devres.parallel.replicas.layouts import Layout

# From Python 3.14 the interpreter does not count some of its own references, and too low a count
# would empty a replica that is in use. Where this is untested, the collector does the job.
COUNTS_REFERENCES = sys.implementation.name == "cpython" and sys.version_info < (3, 14)

# Enough for a few forward passes before one backward. After that it is the collector's job.
_ATTEMPTS = 10


class CycleMember(NamedTuple):
    """An object on a cycle, and the attributes through which the cycle may pass."""

    obj: object
    layout: Layout
    names: tuple[object, ...]


class ReplicaCycles:
    """The cycles of replicas that may be garbage. It has a last try when it is collected itself."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[list[CycleMember], int]] = deque()

    def add(self, members: list[CycleMember]) -> None:
        if COUNTS_REFERENCES:
            self._waiting.append((members, _ATTEMPTS))

    def release(self) -> None:
        """Free the replicas that nothing else refers to. Any thread may call this at any time."""
        for _ in range(len(self._waiting)):
            try:
                members, attempts = self._waiting.popleft()
            except IndexError:
                return
            if is_unreachable(members):
                _empty(members)
            elif attempts > 1:
                self._waiting.append((members, attempts - 1))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release()


def on_cycles(edges: list[tuple[int, int]]) -> set[int]:
    """The vertices on a cycle or between two. Once those are emptied, the rest is freed unaided."""
    holders = {holder for holder, _ in edges}
    edges = [edge for edge in edges if edge[1] in holders]  # most lead to a layer and end there
    downstream = _below_cycles(edges)
    return _below_cycles([(target, holder) for holder, target in edges if holder in downstream])


def _below_cycles(edges: list[tuple[int, int]]) -> set[int]:
    """What remains after peeling off every vertex that has no holder left, less the leaves."""
    targets = defaultdict(list)
    for holder, target in edges:
        targets[holder].append(target)
    holders = Counter(target for _, target in edges)
    free = [key for key in targets if key not in holders]
    for key in free:
        for target in targets.pop(key, ()):
            holders[target] -= 1
            if not holders[target]:
                free.append(target)
    return set(targets)


def is_unreachable(members: list[CycleMember]) -> bool:
    """Whether the members' reference counts are explained by the members alone."""
    group = [member.obj for member in members]
    group += _private_containers(group)
    arrays = [obj for obj in group if issubclass(type(obj), np.ndarray)]  # hidden from `gc`
    # A replica may be running in another thread. These iterators are all drained in one step of
    # the interpreter, so the counts and the references are those of a single moment.
    moment: Iterator[Any] = chain(
        map(sum, [map(sys.getrefcount, group)]),
        starmap(gc.get_referents, [group]),
        map(list, map(attrgetter("flat"), arrays)),
    )
    total, *held = moment
    ours = _counting_overhead() * len(group) + len(members) + len(arrays)
    is_member = set(map(id, group)).__contains__
    return total == ours + sum(map(is_member, map(id, chain(*held))))


def _counting_overhead() -> int:
    """The references that a list and `map` add to each item whose references are counted."""
    return sum(map(sys.getrefcount, [object()]))


def _private_containers(objects: list[object]) -> list[object]:
    """The containers that have a single holder among these objects, such as a `__dict__`."""
    found: list[object] = []
    is_single = (_counting_overhead() + 1).__eq__
    while objects:
        objects = gc.get_referents(*objects)
        objects = list(compress(objects, map({dict, list, tuple}.__contains__, map(type, objects))))
        objects = list(compress(objects, list(map(is_single, map(sys.getrefcount, objects)))))
        found += objects
    return found


def _empty(members: Iterable[CycleMember]) -> None:
    for obj, layout, names in members:
        if layout.fill:
            layout.fill(obj, ())
        layout.write(obj, dict.fromkeys(names).items())
