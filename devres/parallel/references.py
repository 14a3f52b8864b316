"""Finds everything in a model's attributes that leads back to its own modules and tensors."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from devres.parallel import torch_private
from devres.parallel.kinds import Owned, Parts
from devres.parallel.layouts import PLAN_CACHE, Attributes, Layout, Layouts


class Node:
    """An object that was searched.

    Nodes name each other by the ids of their objects. Direct links would form cycles, which would
    keep the model's attributes alive until the next garbage collection.
    """

    __slots__ = ("attributes", "holders", "layout", "obj", "parts")

    def __init__(self, obj: Any, layout: Layout, parts: Parts, attributes: Attributes) -> None:
        self.obj = obj
        self.layout = layout
        self.parts = parts
        self.attributes = attributes
        self.holders: list[int] = []
        """What refers to this object, starting with the one on its shortest path."""


class References:
    """A breadth-first search from the attributes of the model's modules.

    Args:
        roots: each module's path, the module, and the attributes to start from.
        owned: the objects to look for, by id. The search does not pass through them.
        ignored: the ids of other objects not to pass through.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any, Attributes]],
        owned: Owned,
        layouts: Layouts,
        ignored: Container[int] = (),
    ) -> None:
        self.nodes: dict[int, Node] = {}
        self.root_paths: dict[int, str] = {}
        self.reached: list[tuple[int, int]] = []
        """Each reference to an owned object: the holder's id and that object's."""
        self.leading: set[int] = set()
        """The nodes, roots included, from which an owned object can be reached."""
        self._layouts = layouts
        for path, module, attributes in roots:
            self.nodes[id(module)] = Node(module, layouts.of_module(module), (), attributes)
            self.root_paths[id(module)] = path
        self._search(owned, ignored)
        self._mark_holders()

    def _search(self, owned: Owned, ignored: Container[int]) -> None:
        nodes, layouts = self.nodes, self._layouts
        queue = list(nodes.values())
        # A hook may have filed its results under an earlier call's replica, which shares the
        # model's buffers. If that counted, the hook would write to a copy from then on.
        skips_replicas = not any(map(torch_private.is_replica, islice(owned.values(), 1)))
        for node in queue:
            holder = id(node.obj)
            for child in self.children(node):
                layout = layouts[type(child)]
                if layout is None:
                    continue
                key = id(child)
                if key in owned:
                    self.reached.append((holder, key))
                    self.leading.add(holder)
                elif key not in ignored:
                    found = nodes.get(key)
                    if found is None:
                        if skips_replicas and layout.is_module and torch_private.is_replica(child):
                            continue
                        parts = layout.kind.parts(child, owned)
                        found = nodes[key] = Node(child, layout, parts, layout.read(child))
                        queue.append(found)
                    found.holders.append(holder)

    def _mark_holders(self) -> None:
        nodes, leading = self.nodes, self.leading
        pending = list(leading)
        while pending:
            for holder in nodes[pending.pop()].holders:
                if holder not in leading:
                    leading.add(holder)
                    pending.append(holder)

    def children(self, node: Node) -> Iterable[Any]:
        """What a node refers to, less most of the plain data."""
        sift = self._layouts.worth_searching
        if not node.attributes:
            return sift(node.parts)
        values = [*node.attributes.values()]
        if PLAN_CACHE in node.attributes:
            values = [value for name, value in node.attributes.items() if name != PLAN_CACHE]
        return chain(sift(node.parts), sift(values)) if node.parts else sift(values)

    def ancestry(self, key: int) -> Iterator[int]:
        """A node, its holder and so on, up to and including a root."""
        yield key
        while key not in self.root_paths:
            key = self.nodes[key].holders[0]
            yield key

    def path(self, key: int) -> str:
        """How a node is reached from the model, such as `encoder.nodes['a'].layer`."""
        *below, root = self.ancestry(key)
        steps = [_step(self.nodes[self.nodes[child].holders[0]], child) for child in below]
        return (self.root_paths[root] + "".join(reversed(steps))).removeprefix(".")


def attribute_name(name: Any) -> str:
    return str(getattr(name, "__name__", name))


def _step(holder: Node, child: int) -> str:
    for name, value in holder.attributes.items():
        if id(value) == child:
            return "." + attribute_name(name)
    index = list(map(id, holder.parts)).index(child)
    return holder.layout.kind.label(holder.obj, holder.parts, index)
