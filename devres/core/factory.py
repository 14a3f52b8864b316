"""`devres.resource`: a resource from a function, without a subclass."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from devres.core import bindings
from devres.core.resource import DeviceResource


def resource(
    factory: Callable[..., Any],
    *,
    destroy: Callable[[Any], None] | None = None,
    plan_nbytes: Callable[[Any], int] | None = None,
    shareable: bool = False,
) -> DeviceResource:
    """Make a resource whose plans come from `factory(device, *args)`.

    Tensors and arrays that the factory binds or closes over count as the resource's own state: it
    sees snapshots of them, and an edit gives a new plan. It may not refer to a module.
    """
    for role, function in ("factory", factory), ("destroy", destroy), ("plan_nbytes", plan_nbytes):
        if not callable(function) and (function is not None or role == "factory"):
            raise TypeError(
                f"devres.resource: {role} must be a function, not {type(function).__name__}. "
                "Pass what makes, frees or measures a plan, as in resource(lambda device: ...)."
            )
    if any(isinstance(leaf, nn.Module) for leaf in bindings.leaves(factory)):
        raise TypeError(
            f"devres.resource({_name_of(factory)}): the factory binds or closes over a module, so "
            "its plans would go stale when the module is replicated. Pass the tensor to use() "
            "instead: resource(lambda device, weight: ...), then use(x, self.weight)."
        )
    return FactoryResource(factory, destroy, plan_nbytes, shareable)


class FactoryResource(DeviceResource):
    """Pickles name this class, `Callback` and their attributes, so those must stay as they are."""

    def __init__(
        self,
        factory: Callable[..., Any],
        destroy: Callable[[Any], None] | None,
        plan_nbytes: Callable[[Any], int] | None,
        shareable: bool,
    ) -> None:
        super().__init__()
        self.factory, self.shareable = factory, shareable
        for name, function in ("destroy", destroy), ("plan_nbytes", plan_nbytes):
            if function is not None:
                setattr(self, name, Callback(function))

    def build(self, device: torch.device, *args: Any) -> Any:
        return self.factory(device, *args)

    def extra_repr(self) -> str:
        return _name_of(self.factory)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """`deepcopy` does not look inside a function, so the copy would follow our tensors."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = self.__getstate__()
        copy_source = functools.partial(copy.deepcopy, memo=memo)
        factory = bindings.replace_sources(state.pop("factory"), copy_source)
        twin.__setstate__(copy.deepcopy(state, memo) | {"factory": factory})
        return twin


class Callback:
    """Keeps what `destroy` and `plan_nbytes` refer to from counting as the plan's state."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, plan: object) -> Any:
        return self.function(plan)


def _name_of(factory: Any) -> str:
    while isinstance(factory, functools.partial):
        factory = factory.func
    return getattr(factory, "__qualname__", type(factory).__name__)
