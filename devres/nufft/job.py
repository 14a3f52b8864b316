"""One call of a transform, with all that its derivatives will need later."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from devres.nufft import host, torch_private
from devres.nufft.recipe import Recipe, recipe_for
from devres.nufft.settings import Settings
from devres.nufft.store import Store, find_store, handle_for


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Pin:
    """The points as they were in the forward pass, whatever happens to them afterwards.

    Saving them for backward would raise after an in-place edit and miss one through `.data`.
    Cloning them would cost memory on every call, and hide from the cache which tensor they are.
    So the pin shares the snapshot that the first plan was built from.
    """

    def __init__(self, source: Tensor, trusts_versions: bool) -> None:
        self.source = source
        self.trusts_versions = trusts_versions
        self.snapshot: Tensor | None = None
        self._stamp: tuple[Any, ...] = ()
        self._leases: dict[Recipe, Any] = {}

    def keep(self, snapshot: Tensor) -> None:
        if self.snapshot is None:
            self.snapshot = snapshot
            self._stamp = self._read_stamp()

    def points(self) -> Tensor:
        """The source while it is unchanged, since the cache recognises it without comparing."""
        source, snapshot = self.source, self.snapshot
        if snapshot is None:
            return source
        if not self._stamp or self._stamp != self._read_stamp():
            return snapshot
        if is_capturing(snapshot) or (self.trusts_versions and self._stamp[0] is not None):
            return source
        unchanged = source.device == snapshot.device and torch.equal(source, snapshot)
        return source if unchanged else snapshot

    def lease(self, store: Store, where: Tensor, recipe: Recipe) -> Any:
        if recipe not in self._leases:
            self._leases[recipe] = store.transforms.use(where, recipe, self.points())
        return self._leases[recipe]

    def _read_stamp(self) -> tuple[Any, ...]:
        source = self.source
        return torch_private.edit_count(source), source.data_ptr(), source.device, source.shape


@dataclass(frozen=True)
class Job:
    """What travels through autograd beside the tensors. With a pin, it supplies the points."""

    owner: Store | Tensor | None  # a handle, or None for the shared store, when being compiled
    settings: Settings
    pin: Pin | None = None

    @property
    def store(self) -> Store:
        return self.owner if isinstance(self.owner, Store) else find_store(self.owner)

    @property
    def handle(self) -> Tensor | None:
        # Made afresh, so that a tracer sees a constant of its own kind.
        return handle_for(self.owner.number) if isinstance(self.owner, Store) else self.owner


def plain_values(data: Tensor) -> Tensor:
    """As libraries need them: contiguous, without history and without lazy conjugation."""
    if data.requires_grad:
        data = data.detach()
    if data.is_contiguous() and not (data.is_conj() or data.is_neg()):
        return data
    if data.is_cpu:
        host.require_memory(data.nbytes, "A contiguous copy of the data")
    return data.contiguous().resolve_conj().resolve_neg()


def result_shape(
    kind: int, data: Tensor, points: Tensor, targets: Tensor | None, grid: tuple[int, ...]
) -> tuple[int, ...]:
    if kind == 1:
        return (*data.shape[:-1], *grid)
    if targets is None:
        return (*data.shape[: -len(grid)], points.shape[-1])
    return (*data.shape[:-1], targets.shape[-1])


def route(
    settings: Settings,
    kind: int,
    data: Tensor,
    points: Tensor,
    targets: Tensor | None,
    device: torch.device,
) -> tuple[Recipe | None, tuple[int, ...]]:
    """The plan to use, or None if there is nothing to sum, and the shape of the result."""
    shape = result_shape(kind, data, points, targets, settings.shape)
    inputs, outputs = data.numel(), math.prod(shape)
    if not (inputs and outputs):
        return None, shape
    batch = outputs // shape[-1] if kind == 2 else inputs // points.shape[-1]
    size = (inputs + outputs) // batch
    if points.ndim == 3:
        batch //= points.shape[0]
    return recipe_for(kind, settings, data.dtype, device, batch, size), shape


def run_transform(
    store: Store,
    settings: Settings,
    kind: int,
    data: Tensor,
    points: Tensor,
    targets: Tensor | None = None,
    pin: Pin | None = None,
) -> Tensor:
    """Compute a transform of tensors that have memory of their own. Autograd sees nothing."""
    if pin is not None and pin.snapshot is not None:
        points = pin.snapshot
    recipe, shape = route(settings, kind, data, points, targets, data.device)
    if recipe is None:
        return data.new_zeros(shape)
    if pin is not None:
        lease = pin.lease(store, data, recipe)
    elif targets is None:
        lease = store.transforms.use(data, recipe, points)
    else:
        lease = store.transforms.use(data, recipe, points, targets)
    with lease as transform:
        out: Tensor = transform(kind, plain_values(data), shape)
        if pin is not None:
            pin.keep(transform.points)
    return out if settings.norm is None else out.mul_(settings.scale)
