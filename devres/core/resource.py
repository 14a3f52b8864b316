"""The class that users derive from."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from devres._native import Lookup
from devres._torch import ObservedModule
from devres.core import devices, disposal, eviction, freezing, keys, lookup, moving
from devres.core.cache import Cache

Plan = TypeVar("Plan")
Method = TypeVar("Method", bound=Callable[..., Any])

# State like any other, replaced whenever an assignment could hide an edit.
_REVISION = "_devres_revision"


def does_nothing(method: Method) -> Method:
    """Marks a default, which `disposal.overrides` tells from a subclass's own method."""
    vars(method)["does_nothing"] = True
    return method


class DeviceResource(Lookup, ObservedModule, Generic[Plan]):
    """Declares an object that belongs to one device, and lends the right one on each.

    A subclass writes `build`. Assigned to a module, it then survives `.to()`, `DataParallel`, DDP,
    `deepcopy` and `torch.save`::

        with self.plan.use(x) as plan:
            return plan.execute(x)

    A plan depends on the device, the arguments of `use`, and the resource's attributes, parameters,
    buffers and children; a change in any of them gives a new one. The methods below run on a frozen
    view, whose tensors are private snapshots on the plan's device.

    Attributes:
        shareable: Whether one plan may serve all threads and streams at once.
        source_check: "content" compares tensors bit by bit. "version" is your promise that the same
            tensor at the same version is unchanged, which saves the comparison.
        max_plans: Idle plans kept per device; the least recently used goes first.
    """

    shareable: bool = False
    source_check: Literal["content", "version"] = "content"
    max_plans: int = 16

    # For devres's own subclasses.
    _not_state: tuple[str, ...] = ()  # attributes that the frozen view has, but no plan depends on
    _always_state: tuple[str, ...] = ()  # state, even where `depends_on` omits them
    _recurring_nbytes: int = 0  # room for plans that recur, beyond the default `max_plans`

    def __init__(self) -> None:
        super().__init__()
        lookup.cache_of(self)

    def build(self, device: torch.device, *args: Any) -> Any:
        """Make and return a plan for `device`, given the arguments of `use`."""
        raise NotImplementedError(
            f"{type(self).__name__} has no build(). "
            "Define `def build(self, device)`, returning the plan for that device."
        )

    @does_nothing
    def destroy(self, plan: Any) -> None:
        """Free a plan. Called once, when no lease holds it and its queued work is done."""

    @does_nothing
    def update(self, plan: Any, device: torch.device, *args: Any) -> bool:
        """Point an idle plan at new values of the same shapes and return True, or decline."""
        return False

    def plan_nbytes(self, plan: Any) -> int:
        """The plan's size, for the budget."""
        return 0

    def is_out_of_memory(self, error: Exception) -> bool:
        """Recognise a library's own way of saying so. torch's and Python's always count."""
        return eviction.is_out_of_memory(error)

    if TYPE_CHECKING:  # lets a subclass name its arguments
        build: Callable[..., Any]  # type: ignore[no-redef]
        update: Callable[..., bool]  # type: ignore[no-redef]

    def clear(self, device: devices.Where | None = None) -> None:
        """Release the plans on one device, or on all. A leased plan goes when its `with` ends."""
        only = None if device is None else devices.resolve(device, type(self).__name__)
        disposal.clear(lookup.cache_of(self).shelves(only))

    @property
    def plan_devices(self) -> set[torch.device]:
        """The devices that hold a plan."""
        return {shelf.device for shelf in lookup.cache_of(self).shelves() if shelf.with_plans()}

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_if_frozen(name)
        lookup.check_setting(self, name, value)
        super().__setattr__(name, value)
        cache = vars(self).get(keys.CACHE)
        if not isinstance(cache, Cache) or not cache.routes:
            return
        if name in ("max_plans", "source_check"):
            for shelf in lookup.read_settings(self).shelves():
                eviction.enforce_limits(shelf)
        elif name not in (*freezing.NOT_STATE, *self._not_state, "__dict__"):
            cache.allows_get = False
            if _hides_edits(value):
                vars(self)[_REVISION] = object()

    def __delattr__(self, name: str) -> None:
        self._refuse_if_frozen(name)
        super().__delattr__(name)

    def _refuse_if_frozen(self, name: str) -> None:
        if lookup.is_frozen(self):
            raise AttributeError(
                f"{type(self).__name__}: cannot change self.{name} in build(), update() or "
                "destroy(), which run on a frozen view, once for each plan. "
                "Keep the value in the plan that build() returns."
            )

    def _before_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        moving.before_conversion(self, lookup.cache_of(self), convert)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop(keys.CACHE, None)
        state.pop(_REVISION, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self)[keys.CACHE] = Cache(self)


def _hides_edits(value: object) -> bool:
    """Whether it is compared by identity, though it may have changed, as in `self.sizes += [1]`."""
    if isinstance(value, tuple):
        return any(map(_hides_edits, value))
    if isinstance(value, Tensor | np.ndarray | nn.Module) or callable(value):
        return False
    hasher = type(value).__hash__
    return hasher is None or (hasher is object.__hash__ and hasattr(value, "__dict__"))
