"""Copies what leads to a model's own modules and tensors, so that it leads to a replica's."""

from collections.abc import Iterable
from typing import Any

from devres.parallel.kinds import CannotCopy
from devres.parallel.layouts import instance_dict
from devres.parallel.references import Node, References

Copies = dict[int, Any]
"""One replica's counterpart of each object, by the original's id."""


class Rebinder:
    """Works out an order of copying once, and follows it for each replica.

    Every cycle passes through something mutable. So mutable objects are created empty, immutable
    ones are built after their parts, and then all are filled.
    """

    def __init__(self, references: References) -> None:
        self._references = references
        self._nodes = {
            key: node
            for key, node in references.nodes.items()
            if key in references.leading and key not in references.root_paths
        }
        self._mutable: list[Node] = []
        immutable: dict[int, Node] = {}
        for key, node in self._nodes.items():
            if node.layout.kind.fill or not node.parts:
                self._mutable.append(node)
            else:
                immutable[key] = node
        self._immutable = self._parts_first(immutable)
        self._unsettled_keys = self._keys_hashed_by_value()
        self._shared_dicts = [
            (key, id(instance_dict(node.obj)))
            for key, node in self._nodes.items()
            if node.layout.has_dict and id(instance_dict(node.obj)) in self._nodes
        ]
        self.held_weakly = self._held_only_weakly()
        """Objects whose copies would vanish at once unless the replica kept them."""

    def copy_into(self, copies: Copies) -> None:
        """Given a replica's modules and tensors, add a copy of everything that leads to them."""
        self._create(self._mutable, copies, with_parts=False)
        for key, dict_key in self._shared_dicts:  # as after `self.__dict__ = self`
            if key in copies and type(copies[dict_key]) is dict:
                copies[dict_key] = instance_dict(copies[key])
            elif key in copies:
                object.__setattr__(copies[key], "__dict__", copies[dict_key])
        if self._unsettled_keys:
            self._fill_until_hashes_settle(copies)
        else:
            self._create(self._immutable, copies, with_parts=True)
            _fill(self._nodes.values(), copies, copies)

    def copied(self) -> Iterable[Node]:
        return self._nodes.values()

    def _fill_until_hashes_settle(self, copies: Copies) -> None:
        """The hash of a key such as a frozen dataclass changes as the key is filled.

        No order suits every `__hash__`, so start from the original's values and repeat until a
        round has changed no hash. Each round settles one more level of keys within keys.
        """
        _fill(self._mutable, copies, {})
        previous = None
        for _ in range(len(self._unsettled_keys) + 3):
            for node in self._immutable:
                self._create([node], copies, with_parts=True)
                _fill([node], copies, copies)
            _fill(self._nodes.values(), copies, copies)
            hashes = [hash(copies[key]) for key in self._unsettled_keys]
            if hashes == previous:
                return
            previous = hashes
        raise self._refusal(self._unsettled_keys[0], "is a key whose hash keeps changing")

    def _create(self, nodes: Iterable[Node], copies: Copies, with_parts: bool) -> None:
        for node in nodes:
            parts = rebound(node.parts, copies) if with_parts else ()
            try:
                copies[id(node.obj)] = node.layout.kind.create(node.obj, parts)
            except (CannotCopy, TypeError) as error:
                reason = str(error) if type(error) is CannotCopy else f"cannot be copied ({error})"
                raise self._refusal(id(node.obj), reason) from None

    def _refusal(self, key: int, reason: str) -> TypeError:
        return TypeError(
            f"Cannot replicate {self._references.path(key)!r}: this "
            f"{type(self._nodes[key].obj).__name__} leads to one of the model's own modules, "
            f"parameters or buffers, so each replica needs a copy, but it {reason}. Keep the "
            "reference in a list, a dict or a plain object, or look it up on `self` in forward."
        )

    def _parts_first(self, nodes: dict[int, Node]) -> list[Node]:
        ordered: list[Node] = []
        seen: set[int] = set()
        pending = [(key, False) for key in nodes]
        while pending:
            key, parts_done = pending.pop()
            if parts_done:
                ordered.append(nodes[key])
            elif key not in seen:
                seen.add(key)
                pending.append((key, True))
                parts = filter(nodes.__contains__, map(id, nodes[key].parts))
                pending += [(part, False) for part in parts]
        return ordered

    def _keys_hashed_by_value(self) -> list[int]:
        keys: set[int] = set()
        for node in self._nodes.values():
            if node.layout.kind.hashed:
                hashed = node.layout.kind.hashed(node.parts)
                keys.update(filter(self._nodes.__contains__, map(id, hashed)))
        return [key for key in keys if type(self._nodes[key].obj).__hash__ is not object.__hash__]

    def _held_only_weakly(self) -> list[int]:
        targets = {
            key
            for node in self._nodes.values()
            if node.layout.kind.weak
            for key in map(id, node.parts)
            if key in self._nodes
        }
        if not targets:
            return []
        held: set[int] = set()
        pending = [self._references.nodes[key] for key in self._references.root_paths]
        while pending:
            node = pending.pop()
            weak = node.layout.kind.weak
            for child in node.attributes.values() if weak else self._references.children(node):
                if id(child) in self._nodes and id(child) not in held:
                    held.add(id(child))
                    pending.append(self._nodes[id(child)])
        return list(targets - held)


def rebound(values: Any, copies: Copies) -> list[Any]:
    """Each value's counterpart, or the value itself if it has none."""
    return list(map(copies.get, map(id, values), values))


def _fill(nodes: Iterable[Node], copies: Copies, counterparts: Copies) -> None:
    # Sets and dicts come last, since hashing a key may read its attributes.
    hashing = []
    for node in nodes:
        layout, copy = node.layout, copies[id(node.obj)]
        if fill := layout.kind.fill:
            if layout.kind.hashed is None:
                fill(copy, rebound(node.parts, counterparts))
            else:
                hashing.append((fill, copy, node.parts))
        if attributes := node.attributes:
            values = rebound(attributes.values(), counterparts)
            layout.write(copy, zip(attributes, values, strict=True))
    for fill, copy, parts in hashing:
        fill(copy, rebound(parts, counterparts))
