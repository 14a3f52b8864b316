"""Notices a resource that wastes its time, and says once what changed and what would cure it."""

import collections
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from devres import _native
from devres.core import devices, sources, state
from devres.core import key as keys
from devres.core.key import Key, Node, Parts, Snapshot, State, Value
from devres.core.view import Reads

_REMEMBERED = 4096  # evicted keys
_COMEBACKS_OF_ONE, _COMEBACKS_OF_ALL = 3, 32  # of evicted keys, before a warning
_PATIENCE = 8  # rebuilds for one cause, or slow comparisons, before a warning


class _Eviction(NamedTuple):
    times: int
    last_used: int
    limit: int
    is_budget: bool


class History:
    """What has happened to one resource's plans on one device."""

    def __init__(self, resource: Any, device: torch.device, warned: set[str]) -> None:
        self.name, self.device = type(resource).__name__, device
        self.reads: Reads | None = None  # kept only while an edit is under suspicion
        self._max_plans_name = resource._max_plans_name or f"{self.name}.max_plans"
        self._expects_edits = resource._expects_edits
        self._always_read = resource._always_state
        self._is_shared = resource.scope == "process"
        self._can_update = not getattr(resource.update, "does_nothing", False)
        self._warned = warned  # the topics, for all of the resource's devices
        self._evictions: dict[int, _Eviction] = {}  # by fingerprint
        self._comebacks = 0
        self._has_evicted_abandoned = self._has_seen_return = False
        self._causes: collections.Counter[str] = collections.Counter()
        self._comparisons: list[tuple[float, float]] = []  # when each ended, and what it took

    # Plans that are evicted, and asked for again

    def note_eviction(self, key: Key, last_used: int, limit: int, is_budget: bool = False) -> None:
        self._has_evicted_abandoned |= not is_budget and is_abandoned(key)
        if (fingerprint := self._fingerprint(key)) is None:
            return
        earlier = self._evictions.pop(fingerprint, None)
        count = 1 + (earlier.times if earlier else 0)
        self._evictions[fingerprint] = _Eviction(count, last_used, limit, is_budget)
        if len(self._evictions) > _REMEMBERED:
            # Every other one goes, not the older half, so that a longer cycle is still noticed.
            self._evictions = dict([*self._evictions.copy().items()][::2])

    def recall(self, key: Key) -> int | None:
        """When a plan for this key was last used, if there has been one and it was evicted."""
        eviction = self._evictions.get(self._fingerprint(key) or 0) if self._evictions else None
        self._has_seen_return |= eviction is not None
        return eviction.last_used if eviction else None

    @property
    def is_streaming(self) -> bool:
        """Whether plans for tensors that are gone have filled the cache, and none has recurred."""
        return self._has_evicted_abandoned and not self._has_seen_return

    def note_comeback(self, neighbour: Key, key: Key) -> None:
        if "rebuilding" in self._warned:
            return
        self._comebacks += 1
        eviction = self._evictions.get(self._fingerprint(key) or 0)
        if not eviction or (
            eviction.times < _COMEBACKS_OF_ONE and self._comebacks < _COMEBACKS_OF_ALL
        ):
            return
        if eviction.is_budget:
            cure = (
                f"the budget of {eviction.limit:,} bytes is too small. "
                f"Raise it with devres.registry.set_budget('{self.device}', nbytes)"
            )
        else:
            cure = f"max_plans = {eviction.limit} is too small. Raise {self._max_plans_name}"
        paths = _listed([*_differences(neighbour, key)])
        self._warn(
            "rebuilding",
            f"{self.name} keeps rebuilding the same plans on {self.device}, because {cure}."
            + (f" The plans differ in {paths}." if paths else ""),
        )

    def _fingerprint(self, key: Key) -> int | None:
        """Tells most keys apart, and unlike a key it keeps nothing alive."""
        if not key.fingerprint:
            with suppress(torch.OutOfMemoryError), devices.plain_execution(self.device):
                hashes = map(_hash, keys.nodes_by_path(key).values())
                key.fingerprint.append(hash((key.digest, *hashes)))
        return key.fingerprint[0] if key.fingerprint else None

    # Plans that are never asked for again

    def note_newcomer(self, neighbour: Key, key: Key, is_full: bool) -> None:
        """New values need new plans, but a new object that goes by identity may be a slip."""
        if "rebuilding" in self._warned:
            return
        if not (self._is_shared or (is_full and any(map(_has_identity, _arguments(key))))):
            return
        changes = _differences(neighbour, key)
        if changes and all(map(_has_identity, changes.values())) and self._count(changes):
            self._warn(
                "rebuilding",
                f"{self.name} keeps rebuilding its plan on {self.device}, because "
                f"{_listed([*changes])} is another object each time, and is compared by identity. "
                "Keep its settings in a tuple, dict or dataclass instead, or use the same object "
                f"again. If the objects do recur, raise {self._max_plans_name}.",
            )

    def note_edit(self, old: Key, new: Key) -> None:
        """The new key differs from the old one through an edit of the state, or of a source."""
        if "rebuilding" in self._warned or self._expects_edits:
            return
        origins = {id(snapshot.origin) for snapshot in old.snapshots}

        def is_edit(path: str, node: Node | None) -> bool:
            if isinstance(node, Snapshot) and node in new.passed:
                return id(node.origin) in origins
            return path.startswith("self")

        changes = {p: node for p, node in _differences(old, new).items() if is_edit(p, node)}
        only_sources = all(isinstance(node, Snapshot) for node in changes.values())
        if not changes or (only_sources and self._can_update):
            return
        is_due = self._count(changes)
        if self.reads is None and any(self._causes[_member_of(path)] > 1 for path in changes):
            self.reads = {}
        if not is_due:
            return
        reads, self.reads = (self.reads or {}).copy(), None
        self._causes.clear()
        # Only the use of a parameter, buffer or child can be seen. Any other may have been read.
        unread = tuple(path + end for path, is_read in reads.items() if not is_read for end in ".[")
        read = [path for path in changes if not f"{path}.".startswith(unread)]
        if any(self._is_trained(path, changes[path], reads) for path in read):
            return  # training has to rebuild
        cure = self._cure(read, only_sources)
        if not read and any(reads.get(f"self.{_member_of(path)}") for path in changes):
            cure += " A child counts as a whole, so keep what build() reads of it on the resource."
        self._warn(
            "rebuilding",
            f"{self.name} keeps rebuilding its plan on {self.device}, because "
            f"{_listed(read or [*changes])} keeps changing. {cure}",
        )

    def _is_trained(self, path: str, node: Node | None, reads: Reads) -> bool:
        """Whether it is a learned tensor that a build surely reads."""
        is_argument = not path.startswith("self")
        is_read = is_argument or path in reads or _member_of(path) in self._always_read
        return is_read and isinstance(node, Snapshot) and node.is_learned

    def _count(self, changes: dict[str, Node | None]) -> bool:
        members = set(map(_member_of, changes))
        self._causes.update(members)
        return any(self._causes[member] >= _PATIENCE for member in members)

    def _cure(self, read: list[str], only_sources: bool) -> str:
        update = "define update(), which points a plan at new values"
        narrow = f"list the attributes that it does read in {self.name}.depends_on"
        if not read:
            return f"build() never reads that, so {narrow}."
        if not read[0].startswith("self"):
            return f"If that is meant, {update}."
        other = update if only_sources else "pass it to use(), so that each value keeps its plan"
        return f"If build() does not read that, {narrow}. If it does, {other}."

    # Comparisons that cost more than the work between them

    def note_comparison(self, key: Key, seconds: float) -> None:
        (comparisons := self._comparisons).append((time.perf_counter(), seconds))
        if len(comparisons) <= _PATIENCE:
            return
        ((start, _), *window), self._comparisons = comparisons, []
        comparing, elapsed = sum(taken for _, taken in window), window[-1][0] - start
        # A trusted version is timed too, and may be half of a loop that does nothing else.
        if comparing < elapsed / 2 or comparing < len(window) * 1e-4:
            return
        largest = max(key.snapshots, key=lambda snapshot: sources.nbytes(snapshot.value))
        is_tensor = isinstance(largest.value, torch.Tensor)
        self._warn(
            "comparing",
            f"{self.name} spends {comparing / elapsed:.0%} of this loop comparing "
            f"{key.snapshots[largest]} ({sources.nbytes(largest.value) / 2**20:.0f} MiB) with its "
            "snapshot. If it is the same tensor each time, and only torch's operations edit it, "
            "set source_check = 'version'."
            + ("" if is_tensor else " An array has no version, so keep it as a tensor."),
        )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=_depth_of_user())


def is_abandoned(key: Key) -> bool:
    """Whether a source that was passed for it is gone, and no other has ever had its values."""
    return any(s.memory and s.memory() is None and not s.recurs for s in key.passed)


def _hash(node: Node) -> int:
    if isinstance(node, Snapshot):
        return sources.checksum(node.value)
    if not isinstance(node, Value) or isinstance(node.value, list):  # a log was once followed
        return 0
    if node.hash is None:
        return id(node.value)
    return hash(repr(node.value)) if node.hash is ... else node.hash


def _arguments(key: Key) -> list[Node]:
    return [node for path, node in keys.nodes_by_path(key).items() if not path.startswith("self")]


def _has_identity(node: Node | None) -> bool:
    return isinstance(node, Value) and node.hash is None and state.hides_edits(node.value)


def _differences(old: Key, new: Key) -> dict[str, Node | None]:
    """The outermost paths at which two keys differ, with what the new one has there."""
    before, after = keys.nodes_by_path(old), keys.nodes_by_path(new)
    found: dict[str, Node | None] = {}
    inside: tuple[str, ...] = ()
    for path in after | before:
        if not path.startswith(inside) and not _is_same(before.get(path), after.get(path)):
            inside = f"{path}.", f"{path}["
            holder, is_revision, _ = path.partition(state.REVISION)
            if not is_revision:
                found[path] = after.get(path)
            elif isinstance(name := after.get(f"{holder}{state.REVISION}[0]"), Value):
                found[f"{holder}{name.value}"] = after.get(f"{holder}{name.value}")
    return found


def _is_same(old: Node | None, new: Node | None) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(new, Snapshot | Value):
        return _native.node_matches(old, new.value)
    if isinstance(old, Parts) and isinstance(new, Parts):
        return old.type is new.type and len(old.nodes) == len(new.nodes)
    if isinstance(old, State) and isinstance(new, State):
        return old.type is new.type
    return old == new


def _member_of(path: str) -> str:
    return path.removeprefix("self.").partition(".")[0].partition("[")[0]


def _listed(paths: list[str]) -> str:
    return " and ".join(paths[:2] + ["more"] * (len(paths) > 2))


def _depth_of_user() -> int:
    """The `stacklevel` of the innermost caller that is neither devres nor torch."""
    ours = tuple(f"{folder}/" for folder in (Path(__file__).parents[1], *torch.__path__))
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(ours):
        frame, depth = frame.f_back, depth + 1
    return depth
