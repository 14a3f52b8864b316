"""Notices a resource that keeps rebuilding the plans that it has just evicted."""

import warnings

import torch

from devres._native import Snapshot
from devres.core import keys, sources

_REMEMBERED = 128  # a working set beyond this is not "the same few plans"
_PATIENCE = 3


class EvictionHistory:
    __slots__ = ("_evictions", "_warned")

    def __init__(self) -> None:
        self._evictions: dict[int, tuple[int, str]] = {}
        self._warned = False

    def record(self, key: keys.Key, device: torch.device, remedy: str) -> None:
        if self._warned:
            return
        fingerprint = hash((device, _fingerprint(key)))
        count, _ = self._evictions.pop(fingerprint, (0, remedy))
        self._evictions[fingerprint] = count + 1, remedy
        for oldest in list(self._evictions)[:-_REMEMBERED]:
            self._evictions.pop(oldest, None)

    def warn_if_rebuilding(self, key: keys.Key, device: torch.device) -> None:
        if self._warned or all(count < _PATIENCE for count, _ in self._evictions.copy().values()):
            return
        count, remedy = self._evictions.get(hash((device, _fingerprint(key))), (0, ""))
        if count >= _PATIENCE:
            self._warned = True
            warnings.warn(
                f"{key.name} keeps rebuilding the same plans on {device}, because {remedy}.",
                RuntimeWarning,
                stacklevel=4,  # the `with`
            )


def _fingerprint(node: keys.Key | keys.Node) -> int | None:
    if isinstance(node, Snapshot):
        return sources.checksum(node.value)
    if isinstance(node, keys.Value):
        return node.hash
    children = node.items if isinstance(node, keys.Items) else keys.branches(node)
    return hash(tuple(map(_fingerprint, children)))
