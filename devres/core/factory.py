"""`devres.resource`: a resource from a function, without a subclass."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any, Literal, Self, TypeVar

import torch
from torch import nn

from devres.core import containers
from devres.core.resource import DeviceResource
from devres.core.sources import SOURCE_TYPES

Plan = TypeVar("Plan")


def resource(
    factory: Callable[..., Plan],
    *,
    destroy: Callable[[Plan], object] | None = None,
    plan_nbytes: Callable[[Plan], int] | None = None,
    shareable: bool = False,
    scope: Literal["instance", "process"] = "instance",
) -> DeviceResource[Plan]:
    """Make a resource whose plans come from `factory(device, *args, **kwargs)`.

    What the factory binds or closes over counts as the resource's own state: it sees snapshots of
    tensors and arrays, and an edit gives a new plan. It may not refer to a module.
    """
    for role, function in ("factory", factory), ("destroy", destroy), ("plan_nbytes", plan_nbytes):
        if not callable(function) and (function is not None or role == "factory"):
            raise TypeError(
                f"devres.resource: {role} must be a function, not {type(function).__name__}. "
                "Pass what makes, frees or measures a plan, as in resource(lambda device: ...)."
            )
    if any(isinstance(leaf, nn.Module) for leaf in _bound_by(factory, set())):
        raise TypeError(
            f"devres.resource({_name_of(factory)}): the factory binds or closes over a module, so "
            "its plans would go stale when the module is replicated. Pass the tensor to use() "
            "instead: resource(lambda device, weight: ...), then use(x, self.weight)."
        )
    made = FactoryResource(factory, destroy, plan_nbytes, shareable)
    if scope != made.scope:
        made.scope = scope
    return made


def _bound_by(value: object, seen: set[int]) -> Iterator[object]:
    """All that a callable binds, short of what is inside lists and dicts that it merely uses."""
    yield value
    if id(value) not in seen and (form := containers.form_of(value)) and not form.is_mutable:
        seen.add(id(value))
        for name, part in form.contents(value).items():
            is_keywords = name in ("keywords", "__kwdefaults__") and isinstance(part, dict)
            for each in part.values() if is_keywords else [part]:
                yield from _bound_by(each, seen)


class FactoryResource(DeviceResource):
    """Pickles name this class, `Callback` and their attributes, so those must stay as they are."""

    _always_state = ("factory",)
    _max_plans_name = "the max_plans of what devres.resource returned"

    def __init__(
        self,
        factory: Callable[..., Any],
        destroy: Callable[[Any], object] | None,
        plan_nbytes: Callable[[Any], int] | None,
        shareable: bool,
    ) -> None:
        super().__init__()
        self.factory, self.shareable = factory, shareable
        for name, function in ("destroy", destroy), ("plan_nbytes", plan_nbytes):
            if function is not None:
                setattr(self, name, Callback(function))

    def build(self, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        return self.factory(device, *args, **kwargs)

    def _family(self) -> object:
        return type(self), _name_of(self.factory)

    def extra_repr(self) -> str:
        return _name_of(self.factory)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """`deepcopy` does not look inside a function, so the copy would follow our tensors."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = self.__getstate__()

        def copied(path: str, leaf: object) -> object:
            return copy.deepcopy(leaf, memo) if isinstance(leaf, SOURCE_TYPES) else leaf

        factory = containers.replace_leaves(state.pop("factory"), "", copied)
        twin.__setstate__(copy.deepcopy(state, memo) | {"factory": factory})
        return twin


class Callback:
    """Keeps what `destroy` and `plan_nbytes` refer to from counting as the plan's state."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, plan: object) -> Any:
        return self.function(plan)

    def _identity(self) -> object:
        """Each unpickled copy of a plain function is a new object, with equal code."""
        function = self.function
        if isinstance(function, FunctionType) and not (
            function.__closure__ or function.__defaults__
        ):
            return function.__code__
        return function if isinstance(function, Hashable) else id(function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Callback) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


def _name_of(factory: Any) -> str:
    while isinstance(factory, functools.partial):
        factory = factory.func
    return getattr(factory, "__qualname__", type(factory).__name__)
