"""`devres.resource`: a resource from a function, without a subclass."""

import functools
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from devres.core import keys
from devres.core.resource import DeviceResource


def resource(
    factory: Callable[..., Any],
    *,
    destroy: Callable[[Any], None] | None = None,
    plan_nbytes: Callable[[Any], int] | None = None,
    shareable: bool = False,
) -> DeviceResource:
    """Make a resource whose plans come from `factory(device, *args)`.

    Tensors and arrays that the factory directly binds or closes over count as the resource's own
    state: it sees snapshots of them, and an edit gives a new plan. It may not refer to a module.
    """
    for role, function in ("factory", factory), ("destroy", destroy), ("plan_nbytes", plan_nbytes):
        if not callable(function) and (function is not None or role == "factory"):
            raise TypeError(
                f"devres.resource: {role} must be a function, not {type(function).__name__}. "
                "Pass what makes, frees or measures a plan, as in resource(lambda device: ...)."
            )
    return FactoryResource(factory, destroy, plan_nbytes, shareable)


class FactoryResource(DeviceResource):
    """Pickles name this class and its attributes, so they must stay as they are."""

    def __init__(
        self,
        factory: Callable[..., Any],
        destroy: Callable[[Any], None] | None,
        plan_nbytes: Callable[[Any], int] | None,
        shareable: bool,
    ) -> None:
        super().__init__()
        self.shareable = shareable
        if destroy is not None:
            vars(self)["destroy"] = destroy
        if plan_nbytes is not None:
            vars(self)["plan_nbytes"] = plan_nbytes
        self._adopt(factory)

    def _adopt(self, factory: Callable[..., Any]) -> None:
        self._bound = _bound_by(factory)
        self._template = _Template(factory)

    def build(self, device: torch.device, *args: Any) -> Any:
        return _rebind(self._template.factory, self._bound)(device, *args)

    def extra_repr(self) -> str:
        return _name_of(self._template.factory)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_bound"]
        state["factory"] = state.pop("_template").factory
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "factory"})
        self._adopt(state["factory"])


class _Template:
    """Stays equal when `devres.replicate` copies it, so that replicas still share their plans."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        self.factory, self.identity = factory, object()

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Template) and other.identity is self.identity


def _name_of(factory: Any) -> str:
    while isinstance(factory, functools.partial):
        factory = factory.func
    return getattr(factory, "__qualname__", type(factory).__name__)


def _bound_by(factory: Any) -> tuple[Any, ...]:
    """The sources in a factory, as nested tuples with None in the place of all else."""
    name = f"devres.resource({_name_of(factory)})"
    keys.refuse_bound_module(factory, name)

    def sources_among(values: Any) -> tuple[object, ...]:
        keys.refuse_bound_module(tuple(values), name)
        return tuple(value if _holds_source(value) else None for value in values)

    if isinstance(factory, functools.partial):
        keywords = factory.keywords.values()
        return _bound_by(factory.func), sources_among(factory.args), sources_among(keywords)
    if isinstance(factory, MethodType):
        return _bound_by(factory.__func__), sources_among([factory.__self__])
    if isinstance(factory, BuiltinMethodType):
        return sources_among([factory.__self__])
    if isinstance(factory, FunctionType):
        cells = factory.__closure__ or ()  # the cells themselves, as variables can be reassigned
        keys.refuse_bound_module(tuple(map(keys.contents_of, cells)), name)
        keywords = (factory.__kwdefaults__ or {}).values()
        return cells, sources_among(factory.__defaults__ or ()), sources_among(keywords)
    return ()


def _holds_source(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_source, value))
    return isinstance(value, torch.Tensor | np.ndarray)


def _rebind(factory: Any, bound: tuple[Any, ...]) -> Callable[..., Any]:
    """A copy of the factory with the snapshots in `bound` in the place of its sources."""
    if isinstance(factory, functools.partial):
        inner, args, keywords = bound
        return functools.partial(
            _rebind(factory.func, inner),
            *_merge(factory.args, args),
            **_merge_named(factory.keywords, keywords),
        )
    if isinstance(factory, MethodType):
        inner, owner = bound
        return MethodType(_rebind(factory.__func__, inner), *_merge([factory.__self__], owner))
    if isinstance(factory, BuiltinMethodType) and bound[0] is not None:
        return getattr(bound[0], factory.__name__)
    if isinstance(factory, FunctionType):
        cells, defaults, keywords = bound
        defaults = _merge(factory.__defaults__ or (), defaults)
        copy = FunctionType(
            factory.__code__, factory.__globals__, factory.__name__, defaults, cells
        )
        copy.__kwdefaults__ = _merge_named(factory.__kwdefaults__ or {}, keywords)
        return copy
    return factory


def _merge(originals: Any, snapshots: tuple[object, ...]) -> tuple[object, ...]:
    pairs = zip(originals, snapshots, strict=True)
    return tuple(original if snapshot is None else snapshot for original, snapshot in pairs)


def _merge_named(originals: dict[str, Any], snapshots: tuple[object, ...]) -> dict[str, Any]:
    return dict(zip(originals, _merge(originals.values(), snapshots), strict=True))
