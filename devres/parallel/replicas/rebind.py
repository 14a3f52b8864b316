"""Copies what leads to a model's own modules and tensors, so that it leads to a replica's."""

from collections.abc import Iterable
from graphlib import TopologicalSorter

from devres.parallel.replicas._torch import Copies
from devres.parallel.replicas.layouts import CannotCopy, Objects, instance_dict
from devres.parallel.replicas.search import ObjectNode, References


class Rebinder:
    """Works out an order of copying once, and follows it for each replica.

    Every cycle passes through something mutable. So mutable objects are created empty, immutable
    ones are built after their parts, and then all are filled.
    """

    def __init__(self, references: References) -> None:
        self._references = references
        self.nodes = nodes = {
            key: node
            for key, node in references.nodes.items()
            if key in references.leading and key not in references.root_paths
        }
        """The objects that each replica needs a copy of."""
        for node in nodes.values():
            if node.layout.refusal:
                raise self._refusal(node, node.layout.refusal)
        immutable = {key for key, node in nodes.items() if node.parts and not node.layout.fill}
        needs = {key: immutable.intersection(map(id, nodes[key].parts)) for key in immutable}
        self._immutable = [nodes[key] for key in TopologicalSorter(needs).static_order()]
        self._mutable = [node for key, node in nodes.items() if key not in immutable]
        self._keys_hashed_by_value = [
            key
            for node in nodes.values()
            if node.layout.keys
            for key in filter(nodes.__contains__, map(id, node.layout.keys(node.parts)))
            if type(nodes[key].obj).__hash__ is not object.__hash__
        ]
        self._shared_dicts = [
            (id(node.obj), id(instance_dict(node.obj)))
            for node in self._mutable
            if node.layout.has_dict and id(instance_dict(node.obj)) in nodes
        ]
        self.held_weakly = self._held_only_weakly()
        """Objects whose copies would vanish at once unless the replica kept them."""

    def copy_into(self, copies: Copies) -> None:
        """Given a replica's modules and tensors, add a copy of everything that leads to them."""
        for node in self._mutable:
            self._create(node, (), copies)
        for key, dict_key in self._shared_dicts:  # as after `self.__dict__ = self`
            if type(copies[dict_key]) is dict:
                copies[dict_key] = instance_dict(copies[key])
            else:
                object.__setattr__(copies[key], "__dict__", copies[dict_key])
        if self._keys_hashed_by_value:
            self._fill_until_hashes_settle(copies)
            return
        for node in self._immutable:
            self._create(node, _rebound(node.parts, copies), copies)
        _fill(self.nodes.values(), copies, copies)

    def _fill_until_hashes_settle(self, copies: Copies) -> None:
        """The hash of a key such as a frozen dataclass changes as the key is filled.

        No order suits every `__hash__`, so start from the original's values and repeat until a
        round has changed no hash. Each round settles one more level of keys within keys.
        """
        keys, previous = self._keys_hashed_by_value, None
        _fill(self._mutable, copies, {})
        for _ in range(len(keys) + 3):
            for node in self._immutable:
                self._create(node, _rebound(node.parts, copies), copies)
                _fill([node], copies, copies)
            _fill(self.nodes.values(), copies, copies)
            hashes = [hash(copies[key]) for key in keys]
            if hashes == previous:
                return
            previous = hashes
        raise self._refusal(self.nodes[keys[0]], "is a key whose hash keeps changing")

    def _create(self, node: ObjectNode, parts: Objects, copies: Copies) -> None:
        try:
            copies[id(node.obj)] = node.layout.create(node.obj, parts)
        except CannotCopy as error:
            raise self._refusal(node, str(error)) from None
        except TypeError as error:
            raise self._refusal(node, f"cannot be copied ({error})") from None

    def _refusal(self, node: ObjectNode, reason: str) -> TypeError:
        return TypeError(
            f"Cannot replicate {self._references.path(id(node.obj))!r}: this "
            f"{type(node.obj).__name__} leads to one of the model's own modules, "
            f"parameters or buffers, so each replica needs a copy, but it {reason}. Keep the "
            "reference in a list, a dict or a plain object, or look it up on `self` in forward."
        )

    def _held_only_weakly(self) -> set[int]:
        nodes, references = self.nodes, self._references
        targets = {
            id(part) for node in nodes.values() if node.layout.is_weak for part in node.parts
        }
        targets &= nodes.keys()
        pending = [references.nodes[key] for key in references.root_paths] if targets else []
        held: set[int] = set()
        while pending:
            node = pending.pop()
            strong = node.attributes.values() if node.layout.is_weak else references.children(node)
            found = set(filter(nodes.__contains__, map(id, strong))) - held
            held |= found
            pending += map(nodes.__getitem__, found)
        return targets - held


def _rebound(values: Iterable[object], copies: Copies) -> list[object]:
    """Each value's counterpart, or the value itself if it has none."""
    return list(map(copies.get, map(id, values), values))


def _fill(nodes: Iterable[ObjectNode], copies: Copies, counterparts: Copies) -> None:
    hashing = []  # Sets and dicts come last, since hashing a key may read its attributes.
    for node in nodes:
        layout, copy = node.layout, copies[id(node.obj)]
        if layout.fill and layout.keys:
            hashing.append((layout.fill, copy, node.parts))
        elif layout.fill:
            layout.fill(copy, _rebound(node.parts, counterparts))
        if node.attributes:
            values = _rebound(node.attributes.values(), counterparts)
            layout.write(copy, zip(node.attributes, values, strict=True))
    for fill, copy, parts in hashing:
        fill(copy, _rebound(parts, counterparts))
