"""Keys: a frozen record of all that a plan depends on.

A key is a tree of the nodes below, with snapshots at its leaves. csrc/match.cpp reads their fields
by position, so the two files change together.
"""

import weakref
from collections.abc import Iterator, Mapping
from enum import IntEnum
from types import CellType
from typing import Any, NamedTuple, TypeAlias

import torch

from devres import _native
from devres import _torch as private
from devres._native import Snapshot
from devres.core import bindings

CACHE = "_devres_cache"
STAND_INS = "_devres_stand_ins"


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


class Parts(NamedTuple):
    """A value that `bindings` takes apart, or a dict of keywords."""

    type: type
    names: tuple[str, ...]
    nodes: tuple["Node", ...]
    original: object  # None if it leads to a source or a module


class Ancestor(NamedTuple):
    """A reference back to a module around it, as in a method bound to the resource."""

    distance: int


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
    learned: tuple["weakref.ref[torch.Tensor]", ...]  # sources that autograd computed

    @property
    def name(self) -> str:
        return self.state.type.__name__


Node: TypeAlias = Value | Items | Parts | Ancestor | State | Snapshot


class Frozen(NamedTuple):
    """What `build`, `update` and `destroy` are given."""

    view: Any
    args: tuple[object, ...]


def matches(key: Key, resource: object, args: tuple[object, ...] | None, check: Check) -> bool:
    """Compare a key with live values. With `args` None, only the resource's state counts."""
    return _native.matches(key, resource, args, check)


def is_constant(node: Node) -> bool:
    """Whether comparing the value as a whole would do as well."""
    if isinstance(node, Parts):
        return node.type is not CellType and all(map(is_constant, node.nodes))
    return isinstance(node, Value) or (isinstance(node, Items) and node.constant is not None)


def thaw(key: Key, copies: Mapping[Snapshot, object] | None = None) -> Frozen:
    """The frozen view and arguments that a key describes, with its snapshots or these copies."""
    copies = copies or {}
    return Frozen(_thaw(key.state, copies), tuple(_thaw(node, copies) for node in key.args))


def _thaw(node: Node, copies: Mapping[Snapshot, object], views: tuple[object, ...] = ()) -> object:
    if isinstance(node, Snapshot):
        return copies.get(node, node.value)
    if isinstance(node, Value):
        return node.value
    if isinstance(node, Ancestor):
        return views[node.distance]
    if isinstance(node, Items):
        if node.constant is not None:
            return node.constant
        return bindings.assemble_tuple(node.type, [_thaw(n, copies, views) for n in node.items])
    if isinstance(node, Parts):
        # A function keeps its identity, unless a variable in its closure has moved on.
        if node.original is not None and _native.node_matches(node, node.original):
            return node.original
        parts = (_thaw(part, copies, views) for part in node.nodes)
        return bindings.assemble(node.type, dict(zip(node.names, parts, strict=True)))
    view: object = object.__new__(node.type)
    attributes = vars(view)
    attributes.update(node.skeleton)
    attributes.update({private.PARAMETERS: {}, private.BUFFERS: {}, private.MODULES: {}})
    for name, child, table in node.fields + node.children:
        (attributes[table] if table else attributes)[name] = _thaw(child, copies, (view, *views))
    return view


def branches(node: Key | Node) -> tuple[Node, ...]:
    if isinstance(node, Key):
        return (node.state, *node.args)
    if isinstance(node, State):
        return tuple(field.node for field in node.fields + node.children)
    if isinstance(node, Parts):
        return node.nodes
    return node.items if isinstance(node, Items) and node.constant is None else ()


def walk(node: Key | Node) -> Iterator[Key | Node]:
    yield node
    for child in branches(node):
        yield from walk(child)


def snapshots(node: Key | Node) -> list[Snapshot]:
    return [each for each in walk(node) if isinstance(each, Snapshot)]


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
    if isinstance(node, Parts):
        return f"a {node.type.__name__}"
    try:
        return repr(node[0])[:80]
    except Exception:
        return f"<{type(node[0]).__name__}>"
