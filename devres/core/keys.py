"""Keys: a frozen record of all that a plan depends on.

A key is a tree of the nodes below, with snapshots at its leaves. csrc/match.cpp reads their fields
by position, so the two files change together.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from types import CellType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from devres import _native
from devres._native import Lookup, Snapshot
from devres.core import devices, sources
from devres.core import torch_private as private

CACHE = "_devres_cache"

# Entries of a module's __dict__ that no plan depends on: some always there, some not.
_BOOKKEEPING = private.MODULE_BOOKKEEPING | {CACHE}
_OPTIONAL = (private.IS_REPLICA, private.FORMER_PARAMETERS, private.COMPILED_CALL)
_OPTIONAL_IN_RESOURCES = (*_OPTIONAL, "source_check", "max_plans")
NOT_STATE = _BOOKKEEPING.union(_OPTIONAL_IN_RESOURCES)


class Check(IntEnum):
    """How sources are compared; see csrc/snapshot.h."""

    CAPTURED = 2
    QUIET = 3
    LAYOUT = 4


class Value(NamedTuple):
    value: object
    hash: int | None  # None: unhashable, so compared by identity


class Items(NamedTuple):
    type: type
    items: tuple["Node", ...]
    constant: tuple[object, ...] | None  # the tuple itself, if there is no source in it


class Cell(NamedTuple):
    """A variable in a factory's closure, which counts only while it could hold a source."""

    contents: "Node | None"
    cell: CellType


class OwnMethod(NamedTuple):
    """An attribute bound to its own module, which a frozen view binds to itself."""

    function: Callable[..., Any]


class Field(NamedTuple):
    name: str
    node: "Node"
    table: str | None  # where a frozen view keeps it; None for a plain attribute


class State(NamedTuple):
    type: type
    fields: tuple[Field, ...]
    children: tuple[Field, ...]
    bookkeeping: int
    optional: tuple[str, ...]
    skeleton: dict[str, object]  # the rest of a frozen view's __dict__


class Key(NamedTuple):
    state: State
    args: tuple["Node", ...]
    shareable: bool

    @property
    def name(self) -> str:
        return self.state.type.__name__


Node: TypeAlias = Value | Items | Cell | OwnMethod | State | Snapshot


class Frozen(NamedTuple):
    """What `build`, `update` and `destroy` are given."""

    view: Any
    args: tuple[object, ...]


def matches(key: Key, resource: object, args: tuple[object, ...] | None, check: Check) -> bool:
    """Compare a key with live values. With `args` None, only the resource's state counts."""
    return _native.matches(key, resource, args, check)


def freeze(resource: Any, args: tuple[object, ...], device: torch.device) -> Key:
    with devices.plain_execution(device):
        freezer = _Freezer(type(resource).__name__, device)
        frozen_args = tuple(
            freezer.node(value, f"argument {position} after the device", is_argument=True)
            for position, value in enumerate(args, 1)
        )
        key = Key(freezer.state(resource, "self"), frozen_args, bool(resource.shareable))
        # Other streams will compare against the snapshots without waiting.
        if any(isinstance(snapshot.value, Tensor) for snapshot in snapshots(key)):
            devices.finish_current_stream(device)
    return key


class _Freezer:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    def node(self, value: object, path: str, is_argument: bool = False) -> Node:
        if isinstance(value, Tensor | np.ndarray):
            if reason := sources.why_unusable(value):
                raise ValueError(f"{self.name}: {path} {reason}.")
            snapshot = Snapshot(value)
            snapshot.value = sources.copy_to(value, self.device)
            return snapshot
        if isinstance(value, tuple):
            items = tuple(self.node(item, path, is_argument) for item in value)
            return Items(type(value), items, value if all(map(_is_constant, items)) else None)
        if isinstance(value, CellType):
            return self.cell(value, path)
        if is_argument and isinstance(getattr(value, "__self__", value), nn.Module):
            raise TypeError(
                f"{self.name}: {path} is a module, or bound to one, so the plan would go stale "
                "when its weights change. Pass the tensor that it needs: use(x, layer.weight)."
            )
        try:
            return Value(value, hash(value))
        except TypeError:
            if not is_argument:
                return Value(value, None)
        raise TypeError(
            f"{self.name}: {path} is or holds an unhashable {type(value).__name__}. Pass a tuple, "
            "a tensor, a NumPy array or a frozen dataclass instead."
        )

    def cell(self, cell: CellType, path: str) -> Cell:
        contents = contents_of(cell)
        refuse_bound_module(contents, self.name)
        is_followed = isinstance(contents, Tensor | np.ndarray | tuple)
        return Cell(self.node(contents, path) if is_followed else None, cell)

    def state(self, module: nn.Module, path: str) -> State:
        attributes = vars(module).copy()
        if not isinstance(attributes.get(private.PARAMETERS), dict):
            raise TypeError(
                f"{self.name}: {path} is a script module, whose state cannot be followed. Keep it "
                "outside the resource, and pass the tensors that the plan needs to use()."
            )
        optional = _OPTIONAL_IN_RESOURCES if isinstance(module, Lookup) else _OPTIONAL
        skeleton = {name: attributes.pop(name) for name in _BOOKKEEPING & attributes.keys()}
        bookkeeping = len(skeleton)
        # A replica holds its parameters as plain attributes: torch's only, ours as well.
        for name, parameter in skeleton[private.PARAMETERS].copy().items():
            if name in attributes and attributes[name] is parameter:
                del attributes[name]
        former_parameters = attributes.pop(private.FORMER_PARAMETERS, ())
        attributes.pop(private.COMPILED_CALL, None)
        skeleton |= {name: attributes.pop(name) for name in optional if name in attributes}
        skeleton["training"] = False  # train() does not invalidate, so a build must not see it
        if isinstance(skeleton.get(CACHE), _native.Cache):
            skeleton[CACHE] = weakref.ref(skeleton[CACHE])

        def field(name: str, value: object, table: str | None) -> Field:
            if isinstance(value, MethodType) and value.__self__ is module:
                return Field(name, OwnMethod(value.__func__), table)
            if table == private.MODULES and isinstance(value, nn.Module):
                return Field(name, self.state(value, f"{path}.{name}"), table)
            return Field(name, self.node(value, f"{path}.{name}"), table)

        def fields_in(table: str) -> tuple[Field, ...]:
            members = skeleton.pop(table).copy()
            return tuple(field(name, value, table) for name, value in members.items())

        plain = tuple(
            field(name, value, private.PARAMETERS if name in former_parameters else None)
            for name, value in attributes.items()
        )
        fields = plain + fields_in(private.PARAMETERS) + fields_in(private.BUFFERS)
        children = fields_in(private.MODULES)
        return State(type(module), fields, children, bookkeeping, optional, skeleton)


def contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def refuse_bound_module(value: object, name: str) -> None:
    if isinstance(value, tuple):
        for item in value:
            refuse_bound_module(item, name)
    elif isinstance(getattr(value, "__self__", value), nn.Module):
        raise TypeError(
            f"{name}: the factory binds or closes over a module, so its plans would go stale when "
            "the module changes or is replicated. Pass the tensor to use() instead: "
            "resource(lambda device, weight: ...), then use(x, self.weight)."
        )


def _is_constant(node: Node) -> bool:
    return isinstance(node, Value) or (isinstance(node, Items) and node.constant is not None)


def thaw(key: Key, copies: Mapping[Snapshot, object] | None = None) -> Frozen:
    """The frozen view and arguments that a key describes, with its snapshots or these copies."""
    copies = copies or {}
    return Frozen(_thaw(key.state, copies), tuple(_thaw(node, copies) for node in key.args))


def _thaw(node: Node, copies: Mapping[Snapshot, object], module: object = None) -> object:
    if isinstance(node, Snapshot):
        return copies.get(node, node.value)
    if isinstance(node, Value):
        return node.value
    if isinstance(node, OwnMethod):
        return MethodType(node.function, module)
    if isinstance(node, Cell):
        if node.contents is None or _is_constant(node.contents):
            return node.cell  # still shared, so that `nonlocal` keeps working
        return CellType(_thaw(node.contents, copies))
    if isinstance(node, Items):
        if node.constant is not None:
            return node.constant
        return getattr(node.type, "_make", node.type)([_thaw(item, copies) for item in node.items])
    view: object = object.__new__(node.type)
    attributes = vars(view)
    attributes.update(node.skeleton)
    attributes.update({private.PARAMETERS: {}, private.BUFFERS: {}, private.MODULES: {}})
    for name, child, table in node.fields + node.children:
        (attributes[table] if table else attributes)[name] = _thaw(child, copies, view)
    return view


def snapshots(node: Key | Node) -> Iterator[Snapshot]:
    if isinstance(node, Snapshot):
        yield node
    for child in branches(node):
        yield from snapshots(child)


def branches(node: Key | Node) -> tuple[Node, ...]:
    if isinstance(node, Key):
        return (node.state, *node.args)
    if isinstance(node, State):
        return tuple(field.node for field in node.fields + node.children)
    if isinstance(node, Cell):
        return () if node.contents is None else (node.contents,)
    return node.items if isinstance(node, Items) and node.constant is None else ()


def describe(key: Key, device: torch.device) -> str:
    """Names the resource, device and arguments, for logs and errors."""
    arguments = ", ".join(map(_describe, key.args))
    return f"{key.name} on {device}" + (f" with arguments ({arguments})" if key.args else "")


def _describe(node: Node) -> str:
    if isinstance(node, Snapshot):
        return f"{node.value.dtype}{list(node.value.shape)}"
    if isinstance(node, Items):
        shown = [*map(_describe, node.items[:8]), *(["..."] if len(node.items) > 8 else [])]
        return f"({', '.join(shown)})"
    try:
        return repr(node[0])[:80]
    except Exception:
        return f"<{type(node[0]).__name__}>"
