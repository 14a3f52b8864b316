"""Finds resources whose plain attributes differ between ranks.

DDP gives every rank the parameters and buffers of rank 0, and nothing else. A resource that keeps
its trajectory or its tolerance in a plain attribute builds a different plan on each rank, silently.
"""

from __future__ import annotations

import contextlib
import hashlib
import reprlib
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from devres.parallel import pool_links
from devres.parallel.findings import Finding
from devres.parallel.inventory import Inventory, join
from devres.parallel.layouts import PLAN_CACHE
from devres.parallel.pool_wire import bytes_of

_NOT_STATE = frozenset({*vars(nn.Module()), PLAN_CACHE, "max_plans", "source_check"})
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype)
_DEEPEST = 100
_RANKS_SHOWN = 4


class Value(NamedTuple):
    digest: bytes
    text: str


Attributes = dict[str, dict[str, Value]]
"""Each resource's plain attributes, by its path and their name."""

_MISSING = Value(b"", "missing")


def differences_between_ranks(module: nn.Module) -> list[Finding]:
    """One finding per resource, the same on every rank. Every rank must make this call."""
    if not pool_links.has_ranks():
        return []
    group = pool_links.new_host_group()
    try:
        return compare(
            dict(enumerate(pool_links.gather(group, lambda: describe_resources(module))))
        )
    finally:
        pool_links.end_group(group)


def describe_resources(module: nn.Module) -> Attributes:
    inventory = Inventory(module)
    digests = _Digests(inventory.owned)
    return {
        path: {name: Value(digests.of(value), _show(value)) for name, value in _plain_state(each)}
        for path, each in inventory.modules
        if PLAN_CACHE in vars(each) or _is_nufft(each)
    }


def describe_other_state(module: nn.Module) -> dict[str, bytes]:
    """Digests of what is saved but is no parameter or buffer: extra state, packed weights."""
    owned = Inventory(module).owned
    digests, state = _Digests(owned), module.state_dict(keep_vars=True)
    registered = dict(module.named_parameters()).keys() | dict(module.named_buffers()).keys()
    return {
        k: digests.of(v) for k, v in state.items() if id(v) not in owned and k not in registered
    }


def compare(by_rank: Mapping[int, Attributes]) -> list[Finding]:
    findings = []
    for path in dict.fromkeys(path for resources in by_rank.values() for path in resources):
        if absent := [rank for rank, resources in by_rank.items() if path not in resources]:
            problem = f"This resource is missing on {_name_ranks(absent)}."
            findings.append(Finding(path, problem, "Build the same model on every rank."))
        elif differences := list(_differences({r: each[path] for r, each in by_rank.items()})):
            findings.append(
                Finding(
                    path,
                    "This resource builds different plans on different ranks, since plain "
                    f"attributes are not synchronised: {'; '.join(differences)}.",
                    "Keep the value in a buffer (register_buffer), which follows rank 0, or give "
                    "every rank the same one. If it is meant to differ, pass it to use().",
                )
            )
    return findings


def _differences(by_rank: dict[int, dict[str, Value]]) -> Iterator[str]:
    for name in dict.fromkeys(name for values in by_rank.values() for name in values):
        groups: dict[bytes, tuple[str, list[int]]] = {}
        for rank, values in by_rank.items():
            digest, text = values.get(name, _MISSING)
            groups.setdefault(digest, (text, []))[1].append(rank)
        if len(groups) > 1:
            shown = list(groups.values())[:_RANKS_SHOWN]
            places = ", ".join(f"{text} on {_name_ranks(ranks)}" for text, ranks in shown)
            yield f"{name} differs ({places}{', ...' if len(shown) < len(groups) else ''})"


def _name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}{more}"


def _is_nufft(module: nn.Module) -> bool:
    """It keeps the settings of its resources. It is found by name, to import no NUFFT code."""
    return any(base.__module__ == "devres.nufft.module" for base in type(module).__mro__)


def _plain_state(resource: nn.Module) -> Iterator[tuple[str, Any]]:
    """A plan may also depend on the attributes of children. Resources among them speak alone."""
    if _is_nufft(resource):
        yield from _plain(resource).items()
        return
    pending, seen = [("", resource)], {id(resource)}
    for path, module in pending:
        yield from ((join(path, name), value) for name, value in _plain(module).items())
        for name, child in module.named_children():
            if id(child) not in seen and PLAN_CACHE not in vars(child):
                seen.add(id(child))
                pending.append((join(path, name), child))


def _plain(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _NOT_STATE and not name.startswith("_devres")
    }


def _show(value: Any) -> str:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, (*_SCALARS, tuple, list, dict, np.generic)):
        return reprlib.repr(value)
    return f"a {type(value).__name__}"


class _Digests:
    """Hashes values by content, in a way that does not depend on the process or the device."""

    def __init__(self, synchronised: Mapping[int, Any]) -> None:
        # Values are kept with their digests, so that no temporary's id is used twice.
        self._known = {key: (b"synchronised", value) for key, value in synchronised.items()}

    def of(self, value: Any, depth: int = 0) -> bytes:
        if id(value) not in self._known:
            self._known[id(value)] = (b"cycle", value)
            digest = hashlib.blake2b(type(value).__qualname__.encode(), digest_size=16)
            if depth < _DEEPEST:
                with contextlib.suppress(Exception):  # What cannot be read is compared by type.
                    for part in self._parts(value, depth + 1):
                        digest.update(part)
            self._known[id(value)] = (digest.digest(), value)
        return self._known[id(value)][0]

    def _parts(self, value: Any, depth: int) -> list[Any]:
        if isinstance(value, _SCALARS):
            return [ascii(value).encode()]
        if isinstance(value, torch.device):  # Its index is meant to differ.
            return [value.type.encode()]
        if isinstance(value, torch.Tensor):
            layout = f"{value.dtype}{tuple(value.shape)}".encode()
            dense = value.dequantize() if value.is_quantized else value.to_dense()
            return [layout] if value.is_meta else [layout, bytes_of(dense)]
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            return [f"{value.dtype}{value.shape}".encode(), value.tobytes()]
        if isinstance(value, (set, frozenset)):
            return sorted(self.of(item, depth) for item in value)
        if isinstance(value, Mapping):
            return sorted(self.of(k, depth) + self.of(v, depth) for k, v in value.items())
        return [self.of(item, depth) for item in _contents(value)]


def _contents(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return list(value)
    if isinstance(value, (type, types.ModuleType)):
        return [value.__name__]
    if isinstance(value, types.FunctionType):
        cells = [_cell_contents(cell) for cell in value.__closure__ or ()]
        return [value.__qualname__, value.__defaults__, value.__kwdefaults__, *cells]
    if isinstance(value, nn.Module):  # Not registered, so its tensors are not synchronised either.
        own = [*value.parameters(recurse=False), *value.buffers(recurse=False)]
        return [_plain(value), *own, *value.children()]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # A lock or a handle: there is nothing to compare but what is attached.
        return [getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
