"""The three transforms and their derivatives, for arguments that have been checked.

Coil maps, a basis and the leading axes of the points are ordinary torch code around one call of
`devres.operator.apply`. That differentiates by the data itself, and by the points through the
rules here, which are written in further transforms on the same plan.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from devres.core import Lease, frozen_inputs
from devres.nufft import host
from devres.nufft.checks import Settings, Shape, moved
from devres.nufft.plan import Recipe, Transform, recipe_for
from devres.nufft.store import SHARED, Store
from devres.operator import FrozenCall, FrozenMap, LinearMap, Tensors, apply


def forward(
    store: Store,
    settings: Settings,
    x: Tensor,
    points: Tensor,
    maps: Tensor | None = None,
    basis: Tensor | None = None,
) -> Tensor:
    """From complex `(*batch, [K,] *shape)` to `(*batch, [C,] M)`."""
    if maps is not None:
        maps, coil_axis = _coil_factors(settings, maps, basis, x)
        x = x.unsqueeze(coil_axis) * maps
    y = transform(store, settings, 2, x, points)
    return y if basis is None else (y * moved(basis, y)).sum(-2)


def adjoint(
    store: Store,
    settings: Settings,
    y: Tensor,
    points: Tensor,
    maps: Tensor | None = None,
    basis: Tensor | None = None,
) -> Tensor:
    """From complex `(*batch, [C,] M)` to `(*batch, [K,] *shape)`."""
    if basis is not None:
        y = y.unsqueeze(-2) * moved(basis, y).conj()
    x = transform(store, settings, 1, y, points)
    if maps is None:
        return x
    maps, coil_axis = _coil_factors(settings, maps, basis, x)
    return (x * maps.conj()).sum(coil_axis)


def _coil_factors(
    settings: Settings, maps: Tensor, basis: Tensor | None, images: Tensor
) -> tuple[Tensor, int]:
    """The maps, shaped to multiply coil images, and the axis of the coils."""
    maps, axis = moved(maps, images), -len(settings.shape) - 1
    return (maps, axis) if basis is None else (maps.unsqueeze(axis), axis - 1)


def aligned(factor: Tensor, samples: Tensor) -> Tensor:
    """One number for each point, `(*leading, M)`, made ready to multiply `samples`."""
    between = [1] * (samples.ndim - factor.ndim)
    return moved(factor, samples).reshape(*factor.shape[:-1], *between, factor.shape[-1])


def type3(
    store: Store, settings: Settings, values: Tensor, points: Tensor, targets: Tensor
) -> Tensor:
    """A plan takes as many sets of targets as of points, so each is expanded to the other's."""
    ndim = max(points.ndim, targets.ndim)
    if ndim > 2:
        both = [torch.atleast_2d(each) for each in (points, targets)]
        both = [t.reshape(*t.shape[:-2], *[1] * (ndim - t.ndim), *t.shape[-2:]) for t in both]
        leading = torch.broadcast_shapes(both[0].shape[:-2], both[1].shape[:-2])
        points, targets = [each.expand(*leading, -1, -1) for each in both]
    return transform(store, settings, 3, values, points, targets)


def transform(
    store: Store,
    settings: Settings,
    kind: int,
    data: Tensor,
    points: Tensor,
    targets: Tensor | None = None,
) -> Tensor:
    """Each leading axis of the points has the size of the data's, or size 1."""
    tensors = {"points": points} if targets is None else {"points": points, "targets": targets}
    linear_map = (NufftType3 if kind == 3 else NufftType2).of(*settings)
    if points.ndim < 3:
        return apply(linear_map, store, data, tensors, kind == 1)
    # A plan takes one axis of sets of points, first. Axes that share their points go behind it.
    paired = [axis for axis, size in enumerate(points.shape[:-2]) if size != 1]
    front = list(range(len(paired)))
    data = data.movedim(paired, front)
    sets, rest = data.shape[: len(paired)], data.shape[len(paired) :]
    result = apply(linear_map, store, data.reshape(math.prod(sets), *rest), tensors, kind == 1)
    return result.reshape(*sets, *result.shape[1:]).movedim(front, paired).contiguous()


@dataclass(frozen=True)
class _NufftMap(LinearMap):
    """The fields are those of `Settings`. Exported graphs hold them, and the subclasses' names."""

    eps: float | None
    sign: int
    fft_order: bool
    norm: str | None
    backend: str
    periods: tuple[float, ...] | None
    doubts_unit: bool

    @property
    def settings(self) -> Settings:
        return Settings._make(vars(self).values())

    @abstractmethod
    def item_shapes(self, tensors: Tensors) -> tuple[Shape, Shape]:
        """Of one input and one output."""

    @abstractmethod
    def kind(self, adjoint: bool) -> int:
        """The type of transform that serves this direction."""

    @abstractmethod
    def arguments(self, adjoint: bool) -> tuple[str, ...]:
        """The names of the tensors that its plan is built from, in order."""

    def result_shape(self, x: Tensor, tensors: Tensors, adjoint: bool) -> Shape:
        before, after = self.item_shapes(tensors)[:: -1 if adjoint else 1]
        return (*x.shape[: -len(before)], *after)

    def freeze(
        self, owner: Store, x: Tensor, tensors: Tensors, adjoint: bool, for_backward: bool
    ) -> FrozenMap:
        leases = _Leases(self, owner, tensors, adjoint)
        if for_backward:
            leases.take_both_ways(x, adjoint)
        return leases

    def default_owner(self) -> Store:
        return SHARED

    def vmap_axis(self, tensors: Tensors) -> int:
        return 1 if tensors["points"].ndim > 2 else 0


class NufftType2(_NufftMap):
    """Type 1 is its adjoint.

    With n_a the mode numbers along axis a, the derivative of (A x)_j by the coordinate k_aj, in
    radians, is sign·i·A(n_a x)_j.
    """

    def item_shapes(self, tensors: Tensors) -> tuple[Shape, Shape]:
        return self.shape, (tensors["points"].shape[-1],)

    def kind(self, adjoint: bool) -> int:
        return 1 if adjoint else 2

    def arguments(self, adjoint: bool) -> tuple[str, ...]:
        return ("points",)

    def derivative(self, call: FrozenCall, x: Tensor, tangents: Tensors) -> Tensor:
        terms = [
            _row(tangents["points"], axis, slope) * slope
            for axis, slope in enumerate(self._slopes(call, x))
        ]
        return sum(terms[1:], terms[0]) * (self.sign * 1j)

    def gradients(self, call: FrozenCall, x: Tensor, y: Tensor, names: Sequence[str]) -> Tensors:
        return {"points": _gradient(self.sign, y, self._slopes(call, x), call.tensors["points"])}

    def _slopes(self, call: FrozenCall, x: Tensor) -> Iterator[Tensor]:
        """One transform for each axis, rather than one of a stack, reuses the forward's plan."""
        for axis, numbers in enumerate(mode_numbers(self.settings, x)):
            if self.periods is not None:
                numbers = numbers * (2 * math.pi / self.periods[axis])
            yield call.apply(x * numbers, False)


class NufftType3(_NufftMap):
    """The derivatives are those of type 2, with the other set's coordinates for mode numbers."""

    def item_shapes(self, tensors: Tensors) -> tuple[Shape, Shape]:
        return (tensors["points"].shape[-1],), (tensors["targets"].shape[-1],)

    def kind(self, adjoint: bool) -> int:
        return 3

    def arguments(self, adjoint: bool) -> tuple[str, ...]:
        return ("targets", "points") if adjoint else ("points", "targets")

    def derivative(self, call: FrozenCall, x: Tensor, tangents: Tensors) -> Tensor:
        # The phase is targets·points, so each tangent takes the place of its own factor.
        terms = []
        for name, tangent in tangents.items():
            factors = {**call.tensors, name: tangent}
            for axis in range(torch.atleast_2d(tangent).shape[-2]):
                inner = call.apply(x * _row(factors["points"], axis, x), False)
                terms.append(_row(factors["targets"], axis, inner) * inner)
        return sum(terms[1:], terms[0]) * (self.sign * 1j)

    def gradients(self, call: FrozenCall, x: Tensor, y: Tensor, names: Sequence[str]) -> Tensors:
        points, targets = call.tensors["points"], call.tensors["targets"]
        axes, found = range(torch.atleast_2d(points).shape[-2]), {}
        if "targets" in names:
            slopes = (call.apply(x * _row(points, axis, x), False) for axis in axes)
            found["targets"] = _gradient(self.sign, y, slopes, targets)
        if "points" in names:
            slopes = (call.apply(y * _row(targets, axis, y), True) for axis in axes)
            found["points"] = _gradient(-self.sign, x, slopes, points)
        return found


def _row(points: Tensor, axis: int, values: Tensor) -> Tensor:
    """The coordinates along one axis, shaped to multiply values at those points."""
    row = points.select(-2, axis) if points.ndim > 1 else points
    return aligned(row.flatten(0, -2) if points.ndim > 2 else row, values)


def _gradient(sign: int, values: Tensor, slopes: Iterable[Tensor], points: Tensor) -> Tensor:
    """Re(conj(values) · sign·i · slope) for each axis, summed over the batch."""
    batch = tuple(range(1 if points.ndim > 2 else 0, values.ndim - 1))
    conjugate = values.conj().resolve_conj()
    products = (conjugate * slope for slope in slopes)
    rows = [product.sum(batch) if batch else product for product in products]
    gradient = (torch.stack(rows, -2).imag * -sign).reshape(points.shape)
    return gradient.to(points.device).to(points.dtype)  # in this order, for want of float64


def mode_numbers(settings: Settings, like: Tensor) -> list[Tensor]:
    """For each axis of the grid, shaped to multiply the modes, in the dtype of `like`."""
    numbers = []
    for axis, size in enumerate(settings.shape):
        indices = torch.arange(size, device=like.device)
        if settings.fft_order:
            indices = (indices + size // 2) % max(size, 1)
        trailing = [1] * (len(settings.shape) - axis - 1)
        numbers.append((indices - size // 2).to(like.dtype).view(size, *trailing))
    return numbers


class _Leases(FrozenMap):
    """The plans of one call, for the points as they were then."""

    def __init__(
        self, linear_map: _NufftMap, store: Store, tensors: Tensors, adjoint: bool
    ) -> None:
        self._map, self._store, self._settings = linear_map, store, linear_map.settings
        self._item_shapes = before, after = linear_map.item_shapes(tensors)
        self._item_sizes = math.prod(before), math.prod(after)
        points = tensors["points"]
        self._sets = math.prod(points.shape[:-2]) if points.ndim > 2 else 1
        self._leases: dict[Recipe, Lease[Transform]] = {}
        self._names = linear_map.arguments(adjoint)  # of the first lease's tensors
        self._live: Tensors | None = tensors  # until leases hold snapshots of them

    def take_both_ways(self, x: Tensor, adjoint: bool) -> None:
        """A library may need another plan for the way back. Any later lease is on the snapshots.

        This one is taken now because the cache recognises the user's own tensor without comparing
        it, and updates the plan once that tensor is edited. It is built now because a lease without
        a plan is a miss on every call, which waits for the device and cannot be captured.
        """
        if batch := self._batch(x, adjoint):
            self._lease(x, adjoint, batch)
            with self._lease(x, not adjoint, batch):
                pass
            self._live = None

    def tensors(self) -> Tensors:
        if self._live is not None:
            return self._live
        _, (_, *snapshots), _ = frozen_inputs(next(iter(self._leases.values())))
        return dict(zip(self._names, snapshots, strict=True))

    def compute(self, x: Tensor, adjoint: bool, /, **unfrozen: Tensor) -> Tensor:
        before, after = self._item_shapes[:: -1 if adjoint else 1]
        shape, batch = tuple(x.shape)[: -len(before)] + after, self._batch(x, adjoint)
        if not batch:
            return x.new_zeros(shape)
        with self._lease(x, adjoint, batch) as plan:
            self._store.doubt_unit(self._settings, plan.reach, plan.count)
            result = plan(self._map.kind(adjoint), plain_values(x), shape)
        return result if self._settings.norm is None else result.mul_(self._settings.scale)

    def _batch(self, x: Tensor, adjoint: bool) -> int:
        """The number of transforms for each set of points, or 0 if there is nothing to sum."""
        if 0 in self._item_sizes or not self._sets:
            return 0
        return x.numel() // (self._sets * self._item_sizes[adjoint])

    def _lease(self, x: Tensor, adjoint: bool, batch: int) -> Lease[Transform]:
        kind, settings = self._map.kind(adjoint), self._settings
        if kind == 3 and adjoint:
            settings = settings._replace(sign=-settings.sign)
        recipe = recipe_for(kind, settings, x.dtype, x.device, batch, sum(self._item_sizes))
        lease = self._leases.get(recipe)
        if lease is None:
            points = map(self.tensors().__getitem__, self._map.arguments(adjoint))
            lease = self._leases[recipe] = self._store.transforms.use(x, recipe, *points)
        return lease


def plain_values(data: Tensor) -> Tensor:
    """As libraries need them: contiguous, without history and without lazy conjugation."""
    if data.requires_grad:
        data = data.detach()
    if data.is_contiguous() and not (data.is_conj() or data.is_neg()):
        return data
    if data.is_cpu:
        host.require_memory(data.nbytes, "A contiguous copy of the data")
    return data.contiguous().resolve_conj().resolve_neg()
