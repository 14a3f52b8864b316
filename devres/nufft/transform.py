"""The plan of a transform, and the resource that keeps such plans."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

import devres
from devres.nufft import backends, host
from devres.nufft.backends import LibraryPlan, Spec
from devres.nufft.recipe import Recipe
from devres.nufft.settings import MAX_MODES, check_finite

_PI = math.pi * (1 + 2**-23)  # float32 rounds pi up
_FARTHEST_EXACT_POINT = 1e4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# A batch of points gets a library plan each, up to this much; beyond it they take turns with one.
_BATCH_NBYTES = 2**28


class Transform:
    """Library plans for one set of points, or for a batch of sets."""

    def __init__(self, recipe: Recipe, points: Tensor, targets: Tensor | None = None) -> None:
        self._recipe = recipe
        self._library = backends.load(recipe.backend)
        self._spec: Spec | None = None
        self._plans: list[LibraryPlan] = []
        try:
            self.set_points(points, targets)
        except BaseException:
            self.close()
            raise

    def set_points(self, points: Tensor, targets: Tensor | None = None) -> None:
        recipe = self._recipe
        given = [points] if targets is None else [points, targets]
        sources = [torch.atleast_2d(each.cpu() if recipe.on_host else each) for each in given]
        prepare = _prepare_for_grid if targets is None else _prepare_for_targets
        spec, sources = prepare(recipe, self._library, *sources)

        self.points = points
        self._on_host = sources[0].is_cpu
        self._paired = points.ndim == 3
        self._sets = list(zip(*sources, strict=True)) if self._paired else [tuple(sources)]
        self._is_direct = not (self._paired or recipe.on_host or spec.dtype != recipe.dtype)
        # Libraries pad every axis to twice their kernel's width. Type 3 oversamples twice over.
        factor = self._library.oversampling(spec)
        lengths = [max(16, factor * size) for size in spec.shape]
        grid = math.prod(lengths) * (1 if targets is None else 1 + factor ** len(lengths))
        self._work_nbytes = grid * spec.dtype.itemsize
        self._require_memory(self._work_nbytes + 2 * sources[0].nbytes)

        if spec != self._spec:
            self.close()
        self._spec, self._work_dtype = spec, spec.dtype
        self._aim(0, 0)
        fit = len(self._sets) * self._plans[0].nbytes <= _BATCH_NBYTES
        for index in range(1, len(self._sets) if fit or len(self._plans) > 1 else 1):
            self._aim(index, index)

        held = {each.data_ptr(): each for each in (*given, *sources)}.values()
        self.nbytes = sum(each.nbytes for each in held) + sum(p.nbytes for p in self._plans)

    def _aim(self, slot: int, index: int) -> None:
        """Make the library plan in `slot` serve the set of points at `index`."""
        assert self._spec is not None
        if slot == len(self._plans):
            self._plans.append(self._library(self._spec, *self._sets[index]))
        elif not self._plans[slot].set_points(*self._sets[index]):
            outdated, self._plans[slot] = (
                self._plans[slot],
                self._library(self._spec, *self._sets[index]),
            )
            outdated.close()

    def __call__(self, kind: int, data: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Transform contiguous `data` into a new tensor of that shape."""
        nbytes = self._work_nbytes + math.prod(shape) * data.element_size()
        if nbytes >= host.WORTH_CHECKING:
            self._require_memory(nbytes)
        if self._is_direct:
            return self._plans[0].compute(data, shape, kind != self._recipe.kind)

        work = data.to("cpu" if self._on_host else data.device, self._work_dtype)
        out = work.new_empty(shape)
        if not self._paired:
            self._execute(self._plans[0], kind, work, out)
        elif len(self._plans) == len(self._sets):
            for plan, part, out_part in zip(self._plans, work, out, strict=True):
                self._execute(plan, kind, part, out_part)
        else:
            for index in range(len(self._sets)):
                self._aim(0, index)
                self._execute(self._plans[0], kind, work[index], out[index])
        return out.to(data.dtype).to(data.device)

    def _execute(self, plan: LibraryPlan, kind: int, data: Tensor, out: Tensor) -> None:
        if kind == self._recipe.kind:
            plan.execute(data, out)
        else:
            plan.execute_adjoint(data, out)

    def _require_memory(self, nbytes: float) -> None:
        if self._on_host:
            host.require_memory(nbytes, "This NUFFT")

    def close(self) -> None:
        while self._plans:
            self._plans.pop().close()


def _prepare_for_grid(
    recipe: Recipe, library: type[LibraryPlan], points: Tensor
) -> tuple[Spec, list[Tensor]]:
    reach = check_finite(points)
    exact = (
        library.exact_points
        and recipe.dtype == torch.complex64
        and points.dtype == torch.float32
        and reach <= _FARTHEST_EXACT_POINT
    )
    outputs = min(math.prod(recipe.shape), points.shape[-1])
    spec = _spec(recipe, library, recipe.shape, () if exact else recipe.shape, outputs)
    spec = _in_double_if_crowded(spec, library, points, [2 * math.pi] * len(spec.shape))
    if reach > _PI and not (exact and spec.dtype == recipe.dtype):
        points = points.double()
        wrapped = torch.remainder(points + math.pi, 2 * math.pi) - math.pi
        points = torch.where(points.abs() > math.pi, wrapped, points)
    return spec, [points.to(spec.dtype.to_real())]


def _prepare_for_targets(
    recipe: Recipe, library: type[LibraryPlan], points: Tensor, targets: Tensor
) -> tuple[Spec, list[Tensor]]:
    # Phases are rounded in proportion to their size, as on a grid whose modes reach as far.
    phase = points.shape[-2] * check_finite(points) * check_finite(targets, "targets")
    extents = zip(_half_widths(points), _half_widths(targets), strict=True)
    sizes = [min(1e30, 4 * ours * theirs / math.pi + 2) for ours, theirs in extents]
    if math.prod(sizes) > MAX_MODES:
        raise ValueError(
            f"Points and targets this widely spread need a grid of about {math.prod(sizes):.1e} "
            f"modes, and the limit is {MAX_MODES:,}. The phase is their plain product, in "
            "radians: check their units, or transform clusters separately."
        )
    rounded_like = (math.ceil(min(1e30, 2 * phase)),)
    least = library.least_eps(rounded_like, torch.complex128)
    if least > (1e-4 if recipe.eps_is_default else recipe.eps):
        raise ValueError(
            f"eps={recipe.eps:g} is out of reach with phases of up to {phase:.1e} radians: the "
            f"least is {least:.2g}. Raise eps, or shift points and targets towards zero."
        )
    # Powers of two, so that a plan still fits when its points have moved a little.
    shape = tuple(2 ** int(math.log2(size)) for size in sizes)
    spec = _spec(recipe, library, shape, rounded_like, targets.shape[-1])
    if not library.supports(tuple(4 * size for size in shape)):
        raise ValueError(
            f"Points and targets this widely spread need about {shape} modes, an axis too long "
            f"for {recipe.backend}. Check their units, or transform clusters separately."
        )
    spans = [2 * half or 1.0 for half in _half_widths(points)]
    spec = _in_double_if_crowded(spec, library, points, spans)
    return spec, [each.to(spec.dtype.to_real()) for each in (points, targets)]


def _in_double_if_crowded(
    spec: Spec, library: type[LibraryPlan], points: Tensor, spans: list[float]
) -> Spec:
    """Summing many points into one cell, as at the centre of a radial scan, loses digits."""
    count, allowed = points.shape[-1], spec.eps / library.rounding_per_neighbour(spec)
    if spec.dtype == torch.complex128 or count <= allowed:
        return spec
    # A sample in which a cell at the limit holds 30 points, picked out of step with any pattern.
    taken = min(count, math.ceil(30 * count / allowed))
    if taken < count:
        picks = (np.arange(taken) * _GOLDEN_RATIO % 1 * count).astype(np.int64)
        points = points[..., torch.from_numpy(picks).to(points.device)]
    sets = points.cpu().double().numpy().reshape(-1, len(spans), taken)
    cells = np.arange(len(sets), dtype=float)[:, None]
    for axis, (size, span) in enumerate(zip(spec.shape, spans, strict=True)):
        cells = cells * size + np.rint(sets[:, axis] / span % 1 * size) % size
    fullest = np.unique(cells, return_counts=True)[1].max() * count / taken
    return spec if fullest <= allowed else dataclasses.replace(spec, dtype=torch.complex128)


def _half_widths(points: Tensor) -> list[float]:
    widths = points.amax(-1).double() - points.amin(-1).double()
    return (widths.reshape(-1, points.shape[-2]).amax(0) / 2).tolist()


def _spec(
    recipe: Recipe,
    library: type[LibraryPlan],
    shape: tuple[int, ...],
    rounded_like: tuple[int, ...],
    outputs: int,
) -> Spec:
    reachable = recipe.eps >= library.least_eps(rounded_like, recipe.dtype)
    dtype = recipe.dtype if reachable else torch.complex128
    # A handful of outputs may all happen to be small, which magnifies their relative error.
    margin = 20 if outputs < 16 else 2 if outputs < 128 else 1
    eps = max(min(recipe.eps, 0.03) / margin, library.least_eps(rounded_like, dtype))
    return Spec(
        recipe.kind, shape, recipe.sign, eps, dtype, recipe.fft_order, recipe.batch, recipe.threads
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is how torch, Python or any of the libraries says that memory ran out."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        library.is_out_of_memory(error) for library in backends.loaded()
    )


class NufftPlans(devres.DeviceResource):
    """Used as `use(data, recipe, points)`, with the targets last for type 3."""

    def build(self, device: torch.device, recipe: Recipe, *points: Tensor) -> Transform:
        return Transform(recipe, *points)

    def update(
        self, plan: Transform, device: torch.device, recipe: Recipe, *points: Tensor
    ) -> bool:
        plan.set_points(*points)
        return True

    def destroy(self, plan: Transform) -> None:
        plan.close()

    def plan_nbytes(self, plan: Transform) -> int:
        return plan.nbytes

    def is_out_of_memory(self, error: BaseException) -> bool:
        return is_out_of_memory(error)
