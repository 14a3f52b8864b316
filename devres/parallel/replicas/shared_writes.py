"""Warns when replicas store results in a place that they all share.

A dict that does not lead to the model is not copied, so after a hook's `self.features["a"] = y` a
forward may read what another replica wrote. Copying the dict would be no cure: programs rely on
finding the results in the original. So shared objects are compared with what they held before.
"""

import dataclasses
import gc
import threading
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from devres import _torch
from devres.parallel.replicas.layouts import Attributes, instance_dict, layout_of
from devres.parallel.replicas.search import (
    ObjectNode,
    References,
    attribute_name,
    item_name,
    keeps_plans,
)

# Anything longer is a table or a log, and comparing it after each batch would take too long.
_LONGEST = 256
_DEEPEST_RESULT = 4


class SharedWrites:
    """Watches the objects that replicas on `devices` share. Paths in `warned` are not repeated."""

    def __init__(
        self, references: References, devices: Sequence[torch.device], warned: set[str]
    ) -> None:
        self._references, self._warned = references, warned
        self._distinct_devices = devices if len(set(devices)) == len(devices) else ()
        shared = references.nodes.keys() - references.leading - references.root_paths.keys()
        nodes = [references.nodes[key] for key in shared] if len(devices) > 1 else []
        tensors = [node for node in nodes if issubclass(type(node.obj), torch.Tensor)]
        self._writes = [(node, _torch.count_writes(node.obj)) for node in tensors]
        self._remember(nodes)

    def warn(self) -> None:
        """Name each object in which a result has been stored since the last call."""
        for node, count in self._writes:
            if _torch.count_writes(node.obj) != count:
                self._warn_of(node, "")
        now = gc.get_referents(*self._holders)
        if len(now) == len(self._held) and all(map(is_, now, self._held)):
            return
        earlier = self._entries
        self._remember([node for node, _ in self._watched])
        for key, (items, attributes) in self._entries.items():
            old_items, old_attributes = earlier[key]
            places = [item_name(k) for k in self._contested(old_items, items, True)]
            places += [
                f".{attribute_name(n)}" for n in self._contested(old_attributes, attributes, False)
            ]
            if places:
                self._warn_of(self._references.nodes[key], places[0])

    def _remember(self, nodes: list[ObjectNode]) -> None:
        self._watched: list[tuple[ObjectNode, type | None]] = []
        # One call of `get_referents` on these shows whether anything has changed.
        self._holders: list[object] = []
        for node in nodes:
            obj, layout = node.obj, node.layout
            base: Any = _container_class(obj)
            if base.__len__(obj) <= _LONGEST if base else layout.has_dict or layout.fields:
                self._holders += [obj, instance_dict(obj)] if layout.has_dict else [obj]
                self._watched.append((node, base))
        self._held = gc.get_referents(*self._holders)
        self._entries = {
            id(node.obj): (_items(node.obj, base), node.layout.read(node.obj))
            for node, base in self._watched
        }

    def _contested(self, old: Attributes, new: Attributes, floats: bool) -> list[object]:
        """The keys under which one replica may find another's result.

        A new entry under a number is how results are collected, so it counts only once it is
        overwritten. A name counts at once, since the first batch may already have been mixed up.
        """
        return [
            key
            for key, value in new.items()
            if value is not old.get(key)
            and (key in old or isinstance(key, str))
            and not self._tells_replicas_apart(key, value)
            and (
                (floats and key in old and type(value) is float)
                or self._is_result(value, key in old)
            )
        ]

    def _is_result(self, value: object, overwrites: bool, depth: int = _DEEPEST_RESULT) -> bool:
        """Whether it holds data. A new list, or a new dict keyed by numbers, may only collect."""
        if isinstance(value, torch.Tensor | np.ndarray):
            return True
        if isinstance(value, Mapping):
            parts = [
                part
                for key, part in list(value.items())
                if (overwrites or isinstance(key, str))
                and not self._tells_replicas_apart(key, part)
            ]
        elif isinstance(value, tuple) or (overwrites and isinstance(value, list)):
            parts = list(value)
        elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
            parts = list(layout_of(type(value)).read(value).values())
        else:
            return False
        return depth > 0 and any(
            self._is_result(p, overwrites, depth - 1) for p in parts[:_LONGEST]
        )

    def _tells_replicas_apart(self, key: object, value: object) -> bool:
        if isinstance(key, tuple):
            return any(self._tells_replicas_apart(part, value) for part in key)
        if isinstance(key, str | torch.device):
            return any(str(device) in str(key) for device in self._distinct_devices)
        if isinstance(key, int):
            is_device = isinstance(value, torch.Tensor) and value.device.index == key
            is_thread = any(key in (each.ident, each.native_id) for each in threading.enumerate())
            return is_thread or (is_device and bool(self._distinct_devices))
        return isinstance(key, nn.Module | threading.Thread)

    def _warn_of(self, node: ObjectNode, place: str) -> None:
        holders = [type(each.obj) for each in self._references.ancestry(id(node.obj))]
        path = self._references.path(id(node.obj))
        # What `build` memoises in its resource is meant for all replicas.
        if path in self._warned or any(map(keeps_plans, holders)):
            return
        self._warned.add(path)
        warnings.warn(
            f"A replica stored a result in {path}{place}, but all replicas share this "
            f"{type(node.obj).__name__}, so one that reads it back may get another batch's. Assign "
            "a new one at the start of forward, as in `self.features = {}`, which gives each "
            "replica its own. To collect results, return them or append them to a list.",
            RuntimeWarning,
            stacklevel=2,
        )


def _container_class(obj: object) -> type | None:
    if type(obj) is deque:  # A longer one collects, and its entries shift as it does.
        return deque if obj.maxlen == 1 else None
    return next((base for base in (dict, list) if issubclass(type(obj), base)), None)


def _items(obj: Any, base: type | None) -> Attributes:
    if base is None:
        return {}
    if base is deque:
        return {-1: next(iter(obj.copy()), None)}
    return dict(list(dict.items(obj)) if base is dict else enumerate(list.copy(obj)))
