"""What an operator needs of a resource beyond `use`: its tensors, its twins and its frozen views."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from devres import _torch as private
from devres._native import Lease
from devres.core import bindings, freezing, keys

Module = TypeVar("Module", bound=nn.Module)


def view_of(lease: Lease) -> Any:
    """The frozen `self` that built the plan which this entered lease lends."""
    return lease._entry.frozen.view


def frozen_inputs(lease: Lease) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A frozen view, arguments and keywords over the lease's own snapshots. Never write to them."""
    return *keys.thaw(lease._key), {}


def standing_in(resource: Module, tensors: Mapping[str, Tensor]) -> Module:
    """A shallow twin that shares the resource's plans, with these tensors in place of its own."""
    twin = object.__new__(type(resource))
    attributes = vars(twin)
    attributes.update(vars(resource))
    if keys.CACHE in attributes:
        attributes[keys.STAND_INS] = frozenset(tensors).union(attributes.get(keys.STAND_INS, ()))
    for path, tensor in tensors.items():
        name, _, rest = path.partition(".")
        is_found = name in attributes
        if is_found:
            attributes[name] = standing_in(attributes[name], {rest: tensor}) if rest else tensor
        for table in private.PARAMETERS, private.BUFFERS, private.MODULES:
            if name in attributes[table]:
                value = standing_in(attributes[table][name], {rest: tensor}) if rest else tensor
                attributes[table], is_found = {**attributes[table], name: value}, True
        if not is_found:
            raise AttributeError(f"{type(resource).__name__} has no tensor named {name!r}.")
    return twin


def state_tensors(resource: nn.Module) -> dict[str, Tensor]:
    """Each live tensor that the resource's plans depend on, by its dotted name."""
    found: dict[str, Tensor] = {}
    _collect(resource, "", found, set())
    return found


def _collect(module: nn.Module, prefix: str, found: dict[str, Tensor], seen: set[int]) -> None:
    seen.add(id(module))
    attributes = vars(module)
    skipped = freezing.NOT_STATE.union(getattr(type(module), "_not_state", ()))
    tables = (attributes[name] for name in (private.PARAMETERS, private.BUFFERS, private.MODULES))
    for table in (*tables, attributes):
        for name, value in table.items():
            if name in skipped:
                continue
            if isinstance(value, Tensor):
                found[prefix + name] = value
            elif isinstance(value, nn.Module):
                if id(value) not in seen:
                    _collect(value, f"{prefix}{name}.", found, seen)
            else:
                inside = (leaf for leaf in bindings.leaves(value) if isinstance(leaf, Tensor))
                found.update({f"{prefix}{name}.{n}": leaf for n, leaf in enumerate(inside)})
