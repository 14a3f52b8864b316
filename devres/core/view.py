"""Frozen views: a resource and its arguments, made again from a key for a plan's code to run on."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from devres import _native
from devres._torch import BUFFERS, MODULES, PARAMETERS
from devres.core import sources, state
from devres.core.containers import Contents, Copy
from devres.core.key import (
    Ancestor,
    Inputs,
    Key,
    Node,
    Parts,
    Snapshot,
    State,
    Value,
    parts_node,
    parts_of,
)
from devres.core.sources import Source

# For each parameter, buffer and child in a resource's state, by its path, whether it has been read.
Reads: TypeAlias = dict[str, bool]


class PlanInputs(NamedTuple):
    """What `build`, `update` and `destroy` are given, and what was copied for it."""

    inputs: Inputs
    copies: list[Copy]
    sources: Mapping[Snapshot, Source]  # kept as long as the plan, which may point into them
    refusals: list[str]  # of members that `depends_on` omits, which `getattr` may have swallowed


def thaw(key: Key) -> Inputs:
    """Inputs that match the key, over its own snapshots."""
    return _Thawer({}).inputs(key)


def thaw_for_reading(key: Key) -> Inputs:
    """As `thaw`, but with derived tensors computed, as a build would see them."""
    return _Thawer({}, derives=True).inputs(key)


def thaw_for_plan(key: Key, device: torch.device, reads: Reads | None = None) -> PlanInputs:
    """Inputs with sources of their own. The view notes in `reads` what is read of it."""
    own = {snapshot: sources.copy_to(snapshot.value, device) for snapshot in key.snapshots}
    thawer = _Thawer(own, derives=True, reads=reads)
    return PlanInputs(thawer.inputs(key), thawer.copies, own, thawer.refusals)


class _Thawer:
    def __init__(
        self, own: Mapping[Snapshot, Source], derives: bool = False, reads: Reads | None = None
    ) -> None:
        self.own, self.derives, self.reads = own, derives, reads
        self.views: list[object] = []  # around the present node
        self.copies: list[Copy] = []
        self.refusals: list[str] = []
        self.stand_ins: frozenset[str] = frozenset()

    def inputs(self, key: Key) -> Inputs:
        self.stand_ins = key.stand_ins
        args = tuple(self.value(node, "") for node in key.args)
        kwargs = {name: self.value(node, "") for name, node in key.keywords.items()}
        return Inputs(self.module(key.state, "self"), args, kwargs)

    def value(self, node: Node, path: str) -> object:
        if isinstance(node, Value):
            return node.value
        if isinstance(node, Snapshot):
            return self.own.get(node, node.value)
        if isinstance(node, Ancestor):
            return self.views[-1 - node.distance]
        return self.parts(node, path) if isinstance(node, Parts) else self.module(node, path)

    def parts(self, node: Parts, path: str) -> object:
        # A function keeps its identity, unless a variable in its closure has moved on.
        if node.fixed is not None and _native.node_matches(node, node.fixed):
            return node.fixed
        original, form = node.original, node.form
        if original is not None and original.written.get(None) is original.live:
            return original.live
        parts = {key: self.value(part, where) for key, where, part in parts_of(node, path)}
        if original is None:
            return form.assemble(node.type, parts)
        container = form.assemble(node.type, parts | original.written)

        def baseline(contents: Contents) -> Parts:
            nodes = tuple(Value(part, None) for part in contents.values())
            return parts_node(node.type, form, contents, nodes)

        if self.derives:
            self.copies.append(Copy(container, original, path, baseline))
        return container

    def module(self, node: State, path: str) -> Any:
        view: Any = object.__new__(node.type)
        attributes = vars(view)
        attributes.update(node.skeleton)
        if isinstance(view, _native.Lookup):
            attributes[state.FROZEN] = self.copies  # which must last as long as the view
        tables: dict[str | None, Any] = {PARAMETERS: {}, BUFFERS: {}, MODULES: {}}
        if self.reads is not None or node.absent is not None:
            tables = {name: _Table(self.reads, path) for name in tables}
            if node.absent is not None:
                tables[MODULES].refuse = functools.partial(
                    _refuse, node.type, node.hidden, self.refusals
                )
        if self.reads is not None:
            # A lookup in a child resource reads all of that one's state, and the tables never hear.
            is_read = any(isinstance(each, _native.Lookup) for each in [*self.views, view][1:])
            for field in node.fields + node.children:
                if field.table:
                    self.reads.setdefault(f"{path}.{field.name}", is_read)
        attributes.update(tables)
        self.views.append(view)
        for name, child, table in node.fields + node.children:
            tables.get(table, attributes)[name] = self.value(child, f"{path}.{name}")
        self.views.pop()
        if isinstance(parametrizations := tables[MODULES].get("parametrizations"), nn.ModuleDict):
            _keep_out_of_parametrize_cache(view, parametrizations)
        for name, compute in node.derived.items() if self.derives else ():
            if f"{path}.{name}".removeprefix("self.") not in self.stand_ins:
                attributes[name] = compute(view)
        return view


class _Table(dict[str, Any]):
    """A view's parameters, buffers or children, where devres needs to hear of what is asked for.

    `nn.Module.__getattr__` goes through these, children last. Overriding that method instead would
    slow every live resource, and torch.compile with it.
    """

    def __init__(self, reads: Reads | None, path: str) -> None:
        self.reads, self.path = {} if reads is None else reads, path
        self.refuse: Callable[[object], None] | None = None  # called for what is not there

    def __contains__(self, name: object) -> bool:
        if self.refuse is not None and not super().__contains__(name):
            self.refuse(name)
        return super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        self._note_read([name])
        return super().__getitem__(name)

    def items(self) -> Any:
        self._note_read(self)
        return super().items()

    def values(self) -> Any:
        self._note_read(self)
        return super().values()

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return dict, (dict(self.items()),)

    def _note_read(self, names: Iterable[str]) -> None:
        self.reads.update({f"{self.path}.{name}": True for name in names})


def _refuse(kind: type, hidden: frozenset[str], refusals: list[str], name: object) -> None:
    message = (
        f"{kind.__name__} has no attribute {name!r} in build(), update() or destroy(), which see "
        f"only those that {kind.__name__}.depends_on lists. If a plan needs it, add it there."
    )
    if name in hidden and not refusals:
        refusals.append(message)
    raise AttributeError(message)


def _keep_out_of_parametrize_cache(view: nn.Module, parametrizations: nn.ModuleDict) -> None:
    """Under `parametrize.cached()`, a view would read and fill the cache of the live module.

    That cache is found through a property of a class that torch made for this one module, and that
    its views share. Turning it off instead would affect other threads.
    """
    vars(view).setdefault(state.FROZEN, True)
    for name in parametrizations:
        if type(known := vars(type(view)).get(name)) is property:
            setattr(type(view), name, _Parametrized(known, name))


class _Parametrized(property):
    def __init__(self, live: Any, name: str) -> None:
        def get(module: Any) -> Tensor:
            is_frozen = state.FROZEN in module.__dict__
            return module.parametrizations[name]() if is_frozen else live.fget(module)

        super().__init__(get, live.fset)
