"""Which members of a module are its state or its settings, and what devres asks about them."""

import collections
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from logging import Logger
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, EllipsisType, MethodDescriptorType, ModuleType
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from devres import _torch
from devres._native import Lease, Lookup
from devres._torch import BUFFERS, MODULES, PARAMETERS
from devres.core import containers, sources
from devres.core.containers import ATOMS

Module = TypeVar("Module", bound=nn.Module)

# What devres keeps in a module's __dict__.
CACHE = "_devres_cache"
FROZEN = "_devres_frozen"  # marks a frozen view
STAND_INS = "_devres_stand_ins"  # in a twin: the names of the tensors that were replaced
REVISION = "_devres_revision"  # state like any other, replaced when an assignment may hide an edit

# Entries of a module's __dict__ that no plan depends on: some always there, some not.
BOOKKEEPING = _torch.MODULE_BOOKKEEPING | {CACHE}
_OPTIONAL = (FROZEN, _torch.IS_REPLICA, _torch.FORMER_PARAMETERS, _torch.COMPILED_CALL)
_OPTIONAL_IN_RESOURCES = (*_OPTIONAL, STAND_INS, "source_check", "max_plans", "scope")
_NEVER_STATE = BOOKKEEPING.union(_OPTIONAL)
_NEVER_STATE_IN_RESOURCES = BOOKKEEPING.union(_OPTIONAL_IN_RESOURCES)

# What `prune` and the older `weight_norm` and `spectral_norm` compute a tensor from.
_DERIVED_FROM = ("_orig", "_mask", "_g", "_v", "_u")


# A name, its value, and the dict of torch's that it belongs in: None for a plain attribute.
Member: TypeAlias = tuple[str, Any, str | None]


def _are_names(value: object) -> bool:
    if not isinstance(value, tuple | list):
        return False
    return all(isinstance(name, str) and "." not in name for name in value)


# For each setting, its test and the repair.
SETTINGS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "source_check": (lambda value: value in ("content", "version"), "'content' or 'version'"),
    "scope": (lambda value: value in ("instance", "process"), "'instance' or 'process'"),
    "max_plans": (
        lambda value: isinstance(value, int | np.integer) and bool(value >= 0),
        "a whole number, 0 or more",
    ),
    "depends_on": (
        lambda value: value is None or _are_names(value),
        "None, or a tuple of the names of its own attributes, such as ('points',)",
    ),
}


def check_setting(resource: object, name: str, value: object) -> None:
    is_valid, repair = SETTINGS[name]
    if not is_valid(value):
        raise ValueError(
            f"{type(resource).__name__}.{name} is {value!r}. Set it to {repair}. devres reads this "
            "setting, so an attribute of your own needs another name."
        )


def check_settings(resource: object) -> None:
    """Those of the class too, which no `__setattr__` has seen."""
    for name in SETTINGS:
        check_setting(resource, name, getattr(resource, name))


def is_frozen(module: nn.Module) -> bool:
    return FROZEN in vars(module)


def optional_names(module: nn.Module) -> tuple[str, ...]:
    """Attributes that it may or may not have, and that are not state."""
    return _OPTIONAL_IN_RESOURCES + module._not_state if isinstance(module, Lookup) else _OPTIONAL


def selected_names(module: nn.Module) -> set[str] | None:
    """The only names that can be state, if the module is a resource with `depends_on`."""
    if not isinstance(module, Lookup) or module.depends_on is None:
        return None
    attributes, listed = vars(module), (*module.depends_on, *module._always_state)
    # The frozen view shares the class. If an attribute that overrides one of the class's were left
    # out, a build would read the class's value in its place, rather than fail.
    defaults, inherited = _names_in_class(type(module))
    names = {*listed, *defaults, *inherited.intersection(attributes), "depends_on", "shareable"}
    if attributes[_torch.FORWARD_PRE_HOOKS]:
        derived = _torch.derived_tensors(module).keys() & listed
        names.update(name + suffix for name in derived for suffix in _DERIVED_FROM)
    if any(name in dict.get(attributes[MODULES], "parametrizations", ()) for name in listed):
        names.add("parametrizations")
    return names.difference(optional_names(module), BOOKKEEPING) | {REVISION}


_class_names: "WeakKeyDictionary[type, tuple[set[str], set[str]]]" = WeakKeyDictionary()


def _names_in_class(kind: type) -> tuple[set[str], set[str]]:
    """The plain values that a resource's class adds to DeviceResource, and all of its names."""
    if (known := _class_names.get(kind)) is None:
        ours = kind.__mro__[kind.__mro__.index(Lookup) - 1].__mro__
        added = (item for base in kind.__mro__ if base not in ours for item in vars(base).items())
        defaults = {name for name, v in added if name[:2] != "__" and not hasattr(v, "__get__")}
        known = _class_names[kind] = defaults, set(dir(kind))
    return known


def members(module: nn.Module, is_child: bool = False) -> list[Member]:
    """A module's state, one level deep. A build may call a child, so a child's hooks count too."""
    attributes = vars(module).copy()
    if isinstance(module, Lookup):
        skipped, not_state = _NEVER_STATE_IN_RESOURCES, module._not_state
    else:
        skipped, not_state = _NEVER_STATE, ()
    former = attributes.get(_torch.FORMER_PARAMETERS, ())  # plain attributes in torch's replicas
    found: list[Member] = [
        (name, attributes[name], PARAMETERS if name in former else None)
        for name in attributes
        if name not in skipped and name not in not_state
    ]
    for table in PARAMETERS, BUFFERS, MODULES:
        if attributes[table]:
            found += [(name, value, table) for name, value in [*dict.items(attributes[table])]]
    if (selected := selected_names(module)) is not None:
        found = [member for member in found if member[0] in selected]
    if is_child:
        hooks = _torch.FORWARD_PRE_HOOKS, _torch.FORWARD_HOOKS
        found += [(name, attributes[name], None) for name in hooks]
    return found


def is_state(module: nn.Module, name: str) -> bool:
    selected = selected_names(module)
    if selected is not None:
        return name in selected
    return name not in BOOKKEEPING and name not in optional_names(module)


def is_followed(module: nn.Module) -> bool:
    """False for a script module, which keeps its state in C++, and for a weak proxy."""
    return issubclass(type(module), nn.Module) and isinstance(vars(module).get(PARAMETERS), dict)


class Visits(collections.Counter[int]):
    """Ends the walk through modules that keep lists of each other, whose paths are countless.

    A module's state counts where it is first met. Where the walk is cut off, it goes by identity.
    """

    def allow(self, module: nn.Module, depth: int) -> bool:
        self[id(module)] += depth < 32
        return depth < 32 and self[id(module)] <= 3


def _leaves(
    value: object, path: str, around: tuple[int, ...] = (), visits: Visits | None = None
) -> Iterator[tuple[str, object]]:
    """As `containers.leaves`, but going on through modules."""
    for leaf_path, leaf in containers.leaves(value, path):
        if not isinstance(leaf, nn.Module) or not is_followed(leaf):
            yield leaf_path, leaf
            continue
        visits = Visits() if visits is None else visits
        if id(leaf) not in around and (leaf is value or visits.allow(leaf, len(around))):
            for name, member, _ in members(leaf, is_child=bool(around)):
                if type(member) not in ATOMS:
                    member_path = f"{leaf_path}.{name}" if leaf_path else name
                    yield from _leaves(member, member_path, (*around, id(leaf)), visits)


def state_tensors(resource: nn.Module) -> dict[str, Tensor]:
    """Each live tensor that the resource's plans depend on, as `child.weight` or `gains[0]`."""
    found = {}
    for name, value, _ in members(resource):
        kind = type(value)
        if kind in ATOMS or (kind in (tuple, torch.Size) and ATOMS.issuperset(map(type, value))):
            continue
        if issubclass(kind, Tensor):
            found[name] = value
        else:
            leaves = _leaves(value, name, (id(resource),))
            found.update((path, leaf) for path, leaf in leaves if isinstance(leaf, Tensor))
    return found


def plain_state(resource: nn.Module) -> dict[str, object]:
    """The resource's own attributes that are state, without parameters, buffers and children."""
    found = members(resource)
    return {name: value for name, value, table in found if table is None and name != REVISION}


def identity_paths(resource: nn.Module) -> dict[str, object]:
    """The mutable objects in a resource's state whose edits no plan would follow, by path."""
    return {path: leaf for path, leaf in _leaves(resource, "") if hides_edits(leaf)}


def may_hide_edits(resource: nn.Module, value: object, is_the_same: bool) -> bool:
    """Whether assigning this value must invalidate, because comparing it might not.

    Another object is left to its `__eq__` and `__hash__`. The same one always equals itself, and
    its hash need not cover all that a build reads.
    """
    test = _may_be_edited if is_the_same else hides_edits
    return any(test(leaf) for _, leaf in _leaves(value, "", (id(resource),)))


_NEVER_EDITED = (
    *(type, ModuleType, BuiltinFunctionType, MethodDescriptorType, EllipsisType, Enum, Number),
    *(str, bytes, range, PurePath, Logger, np.generic, np.dtype, np.ufunc),
    *(torch.layout, torch.memory_format, Lease),
    Tensor,  # if not followed it has no values, like the one that FSDP assigns in each step
)


def _may_be_edited(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return sources.why_unusable(leaf) is not None
    if isinstance(leaf, np.void):  # unlike NumPy's other scalars, a record is a view of its array
        return True
    is_plain = type(leaf) in ATOMS or type(leaf) is object
    return not (is_plain or isinstance(leaf, _NEVER_EDITED))


def hides_edits(leaf: object) -> bool:
    """Whether a leaf can be edited, yet is compared by identity."""
    if not _may_be_edited(leaf):
        return False
    try:  # a leaf that has a form is too large, or has parts that are not followed
        return bool(containers.form_of(leaf)) or hash(leaf) in (id(leaf), object.__hash__(leaf))
    except TypeError:
        return True


def standing_in(resource: Module, tensors: Mapping[str, Tensor]) -> Module:
    """A shallow twin that shares the resource's plans, with these tensors in place of its own.

    The names are those of `state_tensors`, or of a parameter or buffer that is None. A plan for
    some stand-ins does not outdate the plans for others, just as with arguments.
    """
    twin = object.__new__(type(resource))
    attributes = vars(twin)
    attributes.update(vars(resource))
    if CACHE in attributes:
        attributes[STAND_INS] = frozenset(tensors).union(attributes.get(STAND_INS, ()))
    for path, tensor in tensors.items():
        name = path.partition(".")[0].partition("[")[0]
        if name in attributes:
            attributes[name] = _replaced(attributes[name], name, path, tensor)
            continue
        table = next((t for t in (PARAMETERS, BUFFERS, MODULES) if name in attributes[t]), None)
        if table is None:
            raise AttributeError(f"{type(resource).__name__} has no tensor named {path!r}.")
        value = _replaced(attributes[table][name], name, path, tensor)
        attributes[table] = {**attributes[table], name: value}
    return twin


def _replaced(value: object, path: str, target: str, tensor: Tensor) -> Any:
    """The value at `path`, with the tensor in place of what it has at `target`."""
    if path == target:
        return tensor
    if not target.startswith((f"{path}.", f"{path}[")):
        return value
    if isinstance(value, nn.Module):
        return standing_in(value, {target[len(path) + 1 :]: tensor})
    return containers.replace_leaves(
        value, path, lambda leaf_path, leaf: _replaced(leaf, leaf_path, target, tensor)
    )
