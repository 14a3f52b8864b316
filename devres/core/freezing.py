"""Makes a key from a live resource and the arguments of `use`."""

import weakref
from types import CellType, CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from devres import _native
from devres import _torch as private
from devres._native import Lookup, Snapshot
from devres.core import bindings, devices, keys, sources
from devres.core.keys import CACHE, Ancestor, Field, Items, Key, Node, Parts, State, Value

# Entries of a module's __dict__ that no plan depends on: some always there, some not.
_BOOKKEEPING = private.MODULE_BOOKKEEPING | {CACHE}
_OPTIONAL = (private.IS_REPLICA, private.FORMER_PARAMETERS, private.COMPILED_CALL)
_OPTIONAL_IN_RESOURCES = (*_OPTIONAL, "source_check", "max_plans", keys.STAND_INS)
NOT_STATE = _BOOKKEEPING.union(_OPTIONAL_IN_RESOURCES)


def freeze(resource: Any, args: tuple[object, ...], device: torch.device) -> Key:
    with devices.plain_execution(device):
        freezer = _Freezer(type(resource).__name__, device)
        frozen_args = tuple(
            freezer.node(value, f"argument {position} after the device", must_hash=True)
            for position, value in enumerate(args, 1)
        )
        state = freezer.state(resource, "self")
        key = Key(state, frozen_args, bool(resource.shareable), tuple(freezer.learned))
        # Other streams will compare against the snapshots without waiting.
        if any(isinstance(snapshot.value, Tensor) for snapshot in keys.snapshots(key)):
            devices.finish_current_stream(device)
    return key


class _Freezer:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.modules: list[nn.Module] = []  # around the present value; none for an argument
        self.learned: list[weakref.ref[Tensor]] = []
        self.opaque: set[int] = set()  # a function's outputs, and the functions being taken apart

    def node(self, value: object, path: str, must_hash: bool = False) -> Node:
        if isinstance(value, Tensor | np.ndarray):
            if reason := sources.why_unusable(value):
                raise ValueError(f"{self.name}: {path} {reason}.")
            if isinstance(value, Tensor) and not value.is_leaf:
                self.learned.append(weakref.ref(value))
            snapshot = Snapshot(value)
            snapshot.value = sources.copy_to(value, self.device)
            return snapshot
        if isinstance(value, tuple):
            items = tuple(self.node(item, path, must_hash) for item in value)
            return Items(type(value), items, value if all(map(keys.is_constant, items)) else None)
        if isinstance(value, nn.Module):
            return self.module(value, path)
        if id(value) in self.opaque or isinstance(value, CodeType):
            return Value(value, None)
        if (parts := bindings.parts_of(value)) is not None:
            node = self.parts(value, parts, path)
            if not keys.is_constant(node):
                return node
        try:
            return Value(value, hash(value))
        except TypeError:
            if not must_hash:
                return Value(value, None)
        raise TypeError(
            f"{self.name}: {path} is or holds an unhashable {type(value).__name__}. Pass a tuple, "
            "a tensor, a NumPy array or a frozen dataclass instead."
        )

    def parts(self, value: object, parts: dict[str, Any], path: str) -> Parts:
        guard = set() if isinstance(value, CellType) else {id(value)}
        self.opaque |= bindings.assigned_cells(value) | guard
        nodes = tuple(
            self.parts(part, part.copy(), path)
            if callable(value) and name in bindings.KEYWORDS and type(part) is dict
            else self.node(part, path)
            for name, part in parts.items()
        )
        self.opaque -= guard
        node = Parts(type(value), tuple(parts), nodes, None)
        is_copied = any(isinstance(each, Snapshot | State | Ancestor) for each in keys.walk(node))
        return node if is_copied else node._replace(original=value)

    def module(self, module: nn.Module, path: str) -> Node:
        if not self.modules:
            raise TypeError(
                f"{self.name}: {path} is a module, or bound to one, so the plan would go stale "
                "when its weights change. Pass the tensor that it needs: use(x, layer.weight)."
            )
        for distance, ancestor in enumerate(reversed(self.modules)):
            if module is ancestor:
                return Ancestor(distance)
        return self.state(module, path)

    def state(self, module: nn.Module, path: str) -> State:
        attributes = vars(module).copy()
        if not isinstance(attributes.get(private.PARAMETERS), dict):
            raise TypeError(
                f"{self.name}: {path} is a script module, whose state cannot be followed. Keep it "
                "outside the resource, and pass the tensors that the plan needs to use()."
            )
        skeleton = {name: attributes.pop(name) for name in _BOOKKEEPING & attributes.keys()}
        bookkeeping = len(skeleton)
        parameters, buffers, children = (
            skeleton.pop(table).copy()
            for table in (private.PARAMETERS, private.BUFFERS, private.MODULES)
        )
        # A replica holds its parameters as plain attributes: torch's only, ours as well.
        for name in attributes.pop(private.FORMER_PARAMETERS, ()):
            if name in attributes:
                parameters[name] = attributes.pop(name)
        attributes.pop(private.COMPILED_CALL, None)
        optional = _OPTIONAL_IN_RESOURCES if isinstance(module, Lookup) else _OPTIONAL
        optional += getattr(type(module), "_not_state", ())
        skeleton |= {name: attributes.pop(name) for name in optional if name in attributes}
        skeleton["training"] = False  # train() does not invalidate, so a build must not see it
        if isinstance(skeleton.get(CACHE), _native.Cache):
            skeleton[CACHE] = weakref.ref(skeleton[CACHE])

        def fields(members: dict[str, object], table: str | None) -> tuple[Field, ...]:
            return tuple(
                Field(name, self.node(value, f"{path}.{name}"), table)
                for name, value in members.items()
            )

        self.modules.append(module)
        own = fields(attributes, None) + fields(parameters, private.PARAMETERS)
        own += fields(buffers, private.BUFFERS)
        below = fields(children, private.MODULES)
        self.modules.pop()
        return State(type(module), own, below, bookkeeping, optional, skeleton)
