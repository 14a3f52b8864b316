"""Lists a model's own modules and tensors, and finds what in its attributes leads back to them."""

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress, groupby, islice
from typing import Any

from torch import Tensor, nn

from devres.parallel.replicas import _torch
from devres.parallel.replicas.layouts import (
    ATOMS,
    Attributes,
    Layout,
    Layouts,
    Objects,
    Owned,
    is_ours,
)

# Containers that show all they hold to `gc.get_referents`, but for keys that are strings.
_TRANSPARENT = (list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict)
_FEW = 64
_DEEPEST_PLAIN_DATA = 8


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def keeps_plans(cls: type) -> bool:
    """Whether it is a resource, or a layer of ours that is made of resources."""
    is_layer = issubclass(cls, nn.Module) and not issubclass(cls, nn.DataParallel)
    return is_layer and any(map(is_ours, cls.__mro__))


class Inventory:
    """A model's modules and tensors. Each appears once, however often it is registered."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
        self.modules: list[tuple[str, nn.Module]] = []
        """As `named_modules` gives them, unless a class has overridden that."""
        self.tensors: list[Tensor] = []
        self.owned: dict[int, object] = {}
        pending: list[tuple[str, nn.Module | None]] = [("", model)]
        while pending:
            path, module = pending.pop()
            if module is None or id(module) in self.owned:
                continue
            self.owned[id(module)] = module
            self.modules.append((path, module))
            children, parameters, buffers = _torch.registered(module)
            for tensor in (*parameters.values(), *buffers.values()):
                if tensor is not None and id(tensor) not in self.owned:
                    self.owned[id(tensor)] = tensor
                    self.tensors.append(tensor)
            if children:
                pending += [(join(path, name), child) for name, child in children.items()][::-1]


def searched_attributes(attributes: Attributes) -> Attributes:
    """A module's attributes, less torch's registries, its empty dicts of hooks, and atoms."""
    return {
        name: value
        for name, value in attributes.items()
        if (name not in _torch.STOCK_ATTRIBUTES or (name not in _torch.REGISTRIES and value))
        and type(value) not in ATOMS
    }


@dataclass(slots=True)
class ObjectNode:
    """An object that was searched."""

    obj: Any
    layout: Layout
    parts: Objects
    attributes: Attributes
    holders: list[int] = field(default_factory=list)
    """The ids of what refers to the object, starting with the one on its shortest path. Direct
    links would form cycles, and keep the model's attributes alive until the next collection."""


class References:
    """A breadth-first search from the attributes of the model's modules.

    Args:
        roots: each module's path, the module, and the attributes to start from.
        owned: the objects to look for, by id. The search does not pass through them.
        ignored: the ids of other objects not to pass through.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, nn.Module, Attributes]],
        owned: Owned,
        layouts: Layouts,
        ignored: Container[int] = (),
    ) -> None:
        self.nodes: dict[int, ObjectNode] = {}
        self.root_paths: dict[int, str] = {}
        self.reached: list[tuple[int, int]] = []
        """Each reference to an owned object: the holder's id and that object's."""
        self._layouts = layouts
        self._known_plain: set[int] = set()
        for path, module, attributes in roots:
            self.nodes[id(module)] = ObjectNode(module, layouts.of_module(module), (), attributes)
            self.root_paths[id(module)] = path
        self._search(owned, ignored)

        self.leading = {holder for holder, _ in self.reached}
        """The nodes, roots included, from which an owned object can be reached."""
        pending = list(self.leading)
        while pending:
            for holder in self.nodes[pending.pop()].holders:
                if holder not in self.leading:
                    self.leading.add(holder)
                    pending.append(holder)

    def _search(self, owned: Owned, ignored: Container[int]) -> None:
        nodes, layouts = self.nodes, self._layouts
        queue = list(nodes.values())
        # A hook may have filed its results under an earlier call's replica, which shares the
        # model's buffers. If that counted, the hook would write to a copy from then on.
        skips_replicas = not _torch.is_replica(next(iter(owned.values())))
        for node in queue:
            holder = id(node.obj)
            for child in self.children(node):
                key, layout = id(child), layouts[type(child)]
                if key in owned:
                    self.reached.append((holder, key))
                elif layout is not None and key not in ignored:
                    if key not in nodes:
                        if skips_replicas and _torch.is_replica(child):
                            continue
                        parts = () if self._is_flat_table(child) else layout.parts(child, owned)
                        nodes[key] = ObjectNode(child, layout, parts, layout.read(child))
                        queue.append(nodes[key])
                    nodes[key].holders.append(holder)

    def children(self, node: ObjectNode) -> list[object]:
        """What a node refers to, less any large mass of plain data."""
        parts = self._without_plain_data(node.parts) if node.parts else ()
        return [*parts, *node.attributes.values()]

    def _is_flat_table(self, obj: Any) -> bool:
        """Whether it is a long list or dict of atoms, whose parts are then not worth listing."""
        if type(obj) not in (list, dict) or len(obj) <= _FEW:
            return False
        values = obj if type(obj) is list else gc.get_referents(obj)
        return not (self._searched(_classes(values[:_FEW])) or self._searched(_classes(values)))

    def _without_plain_data(self, parts: Objects) -> Objects:
        """Takes no Python step for each value, so that a million of them cost little.

        Nothing is remembered between calls: a list has no version, and comparing it with a saved
        copy would take a parameter for the number that it equals.
        """
        size = self._count_if_plain(parts)
        if size is not None:  # A few containers get a visit, since replicas may write to them.
            return parts if size <= _FEW else ()
        kept: list[object] = []
        pending = [parts]
        while pending:  # Halving finds the few rows of a long table that are not plain.
            some = pending.pop()
            if len(some) <= _FEW:
                kept += some
            else:
                halves = some[len(some) // 2 :], some[: len(some) // 2]
                pending += [half for half in halves if self._count_if_plain(half) is None]
        return kept

    def _count_if_plain(self, values: Objects) -> int | None:
        """How many values there are at all depths, if all are atoms and built-in containers."""
        count = 0
        seen: set[int] = set()
        for _ in range(_DEEPEST_PLAIN_DATA):
            count += len(values)
            searched = self._searched(classes := _classes(values))
            if not searched:
                self._known_plain |= seen
                return count
            if not all(issubclass(cls, _TRANSPARENT) for cls in searched):
                return None
            containers = values
            if searched != classes:
                containers = list(compress(values, map(searched.__contains__, map(type, values))))
            # Short rows of atoms, as in most tables, are cheaper to read than to keep track of.
            if searched <= {list, tuple} and sum(map(len, containers)) <= 8 * len(containers):
                inside = gc.get_referents(*containers)
                if not self._searched(_classes(inside)):
                    self._known_plain |= seen
                    return count + len(inside)
            # Other data may be shared or circular, so no container is opened twice.
            by_id = dict(zip(map(id, containers), containers, strict=True))
            if not self.nodes.keys().isdisjoint(by_id.keys()):
                return None
            unseen = set(by_id).difference(seen).difference(self._known_plain)
            values = gc.get_referents(*compress(by_id.values(), map(unseen.__contains__, by_id)))
            seen |= unseen
        return None

    def _searched(self, classes: set[type]) -> set[type]:
        return set(filter(self._layouts.__getitem__, classes))

    def ancestry(self, key: int) -> list[ObjectNode]:
        """The nodes on the shortest way from a root down to this one."""
        nodes = [self.nodes[key]]
        while id(nodes[-1].obj) not in self.root_paths:
            nodes.append(self.nodes[nodes[-1].holders[0]])
        return nodes[::-1]

    def path(self, key: int) -> str:
        """How a node is reached from the model, such as `encoder.nodes['a'].layer`."""
        nodes = self.ancestry(key)
        steps = "".join(map(_step, nodes, nodes[1:]))
        return (self.root_paths[id(nodes[0].obj)] + steps).removeprefix(".")


def _classes(values: Objects) -> set[type]:
    """`groupby` passes over a run of one class twice as fast as a set, but starts a run slowly."""
    runs = [cls for cls, _ in islice(groupby(values, type), _FEW)] if len(values) > _FEW else []
    return set(runs if 0 < len(runs) < _FEW else map(type, values))


def attribute_name(name: object) -> str:
    return str(getattr(name, "__name__", name))


def item_name(key: object) -> str:
    return f"[{key!r}]" if isinstance(key, str | int) else f"[<{type(key).__name__}>]"


def _step(holder: ObjectNode, child: ObjectNode) -> str:
    for name, value in holder.attributes.items():
        if value is child.obj:
            return "." + attribute_name(name)
    index = list(map(id, holder.parts)).index(id(child.obj))
    if holder.layout.labels:
        return holder.layout.labels[index]
    if holder.layout.is_native:
        return ".<internal>"
    if not issubclass(type(holder.obj), Mapping):
        return f"[{index}]"
    size = len(holder.parts) // 2
    return f".keys()[{index}]" if index < size else item_name(holder.parts[index - size])
