"""Σ_c conj(S_c)·AᴴWA(S_c·x), by a Toeplitz kernel or by two transforms, and its derivatives.

Here the leading axes of points, weights and maps all pair with the first axes of `x`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from devres.core import Lease, is_out_of_memory
from devres.core.registry import registry
from devres.nufft import host, plan, transforms
from devres.nufft.checks import Settings, moved
from devres.nufft.convolution import correlation, costs, kernel
from devres.nufft.convolution.chunks import Operands, chunk_size, in_chunks, part
from devres.nufft.convolution.convolve import convolve, work_nbytes
from devres.nufft.store import SHARED, Store
from devres.operator import (
    FrozenCall,
    FrozenMap,
    LinearMap,
    Tensors,
    apply,
    are_ordinary,
    pull_back,
)


def normal(
    store: Store,
    settings: Settings,
    x: Tensor,
    points: Tensor,
    weights: Tensor | None,
    maps: Tensor | None,
    basis: Tensor | None,
    method: str,
) -> Tensor:
    """For checked arguments, and a complex `x` that has been broadcast to the whole batch."""
    given = {"points": points, "weights": weights, "basis": basis}
    tensors = {name: each for name, each in given.items() if each is not None}
    if maps is not None:
        # Users align the maps with the last axes of the batch.
        missing = x.ndim + (basis is None) - maps.ndim
        is_shared = maps.ndim == len(settings.shape) + 1
        tensors["maps"] = maps if is_shared else maps[(None,) * missing]
    return apply(NufftNormal.of(settings.shape, settings[1:], method), store, x, tensors, False)


@dataclass(frozen=True)
class NufftNormal(LinearMap):
    options: tuple[object, ...]  # the rest of the `Settings`
    method: str

    unfrozen = ("maps",)  # too large to copy on every call

    @property
    def settings(self) -> Settings:
        return Settings._make((self.shape, *self.options))

    def result_shape(self, x: Tensor, tensors: Tensors, adjoint: bool) -> Sequence[int]:
        return x.shape

    def freeze(
        self, owner: Store, x: Tensor, tensors: Tensors, adjoint: bool, for_backward: bool
    ) -> FrozenMap:
        return _FrozenNormal(owner, self.settings, self.method, x, tensors, for_backward)

    def default_owner(self) -> Store:
        return SHARED

    def vmap_axis(self, tensors: Tensors) -> int:
        cores = {"points": 2, "weights": 1, "maps": len(self.shape) + 1}
        return max(0, *(tensors[name].ndim - n for name, n in cores.items() if name in tensors))

    def gradients(self, call: FrozenCall, x: Tensor, y: Tensor, names: Sequence[str]) -> Tensors:
        others = [name for name in names if name != "maps"]
        found = {"maps": self._by_maps(call, x, y)} if "maps" in names else {}
        if others and self._can_correlate(call.tensors, x, y):
            found |= self._by_correlation(call, x, y, others)
        elif others:
            found |= self._by_transforms(call, x, y, others)
        return found

    def derivative(self, call: FrozenCall, x: Tensor, tangents: Tensors) -> Tensor:
        """The gradients are linear in y, and their transpose is (dA)·x."""

        def gradients(y: Tensor) -> list[Tensor]:
            found = self.gradients(call, x, y, list(tangents))
            return [found[name] for name in tangents]

        return pull_back(gradients, [torch.zeros_like(x)], list(tangents.values()))[0]

    def _by_maps(self, call: FrozenCall, x: Tensor, y: Tensor) -> Tensor:
        """From Σ_c Re⟨S_c y, T S_c x⟩, where T is this map without maps. No coil image is saved."""
        axis = self._batch_ndim(call.tensors, x)
        ones = torch.ones(1, *self.shape, dtype=x.dtype, device=x.device)

        def product(maps: Tensor) -> list[Tensor]:
            maps = _with_batch(moved(maps, x), len(self.shape) + 1, axis)
            maps = maps.unsqueeze(axis + 1) if "basis" in call.tensors else maps
            return [call.apply(x.unsqueeze(axis) * maps, False, maps=ones) * maps.conj()]

        found = []
        for maps in self._coil_groups(call.tensors["maps"], x, x.numel()):
            coils = maps.shape[-len(self.shape) - 1]
            each = y.unsqueeze(axis).expand(*y.shape[:axis], coils, *y.shape[axis:])
            found += pull_back(product, [maps], [each])
        return torch.cat(found, -len(self.shape) - 1)

    def _by_transforms(
        self, call: FrozenCall, x: Tensor, y: Tensor, names: Sequence[str]
    ) -> Tensors:
        """From Re⟨A y, W A x⟩, which takes no adjoint."""

        def product(maps: Tensor | None, *values: Tensor) -> list[Tensor]:
            tensors = call.tensors | dict(zip(names, values, strict=True))
            # The cache replaces the plan of a computed tensor, such as a view, at the next step.
            others = tensors["points"][...], maps, tensors.get("basis")
            ax, ay = (transforms.forward(call.owner, self.settings, v, *others) for v in (x, y))
            if "weights" in tensors:
                ax = ax * transforms.aligned(tensors["weights"], ax)
            return [(ay.conj() * ax).real.sum()]

        groups: Sequence[Tensor | None] = [None]
        if "maps" in call.tensors:
            batch_ndim = self._batch_ndim(call.tensors, x)
            maps = _with_batch(call.tensors["maps"], len(self.shape) + 1, batch_ndim)
            samples = math.prod(x.shape[: -len(self.shape)]) * call.tensors["points"].shape[-1]
            groups = self._coil_groups(maps, x, x.numel() + samples)
        values, one = [call.tensors[name] for name in names], x.real.new_ones(())
        totals = [torch.zeros_like(each) for each in values]
        for group in groups:
            found = pull_back(functools.partial(product, group), values, [one])
            totals = [total + each for total, each in zip(totals, found, strict=True)]
        return dict(zip(names, totals, strict=True))

    def _can_correlate(self, tensors: Tensors, x: Tensor, y: Tensor) -> bool:
        """Only for a plain backward pass, and only on the CPU, where the costs were measured."""
        points, weights, maps = tensors["points"], tensors.get("weights"), tensors.get("maps")
        count = points.shape[-1]
        if not (
            x.is_cpu
            and all(each.numel() for each in (x, *tensors.values()))
            and self.method != "transforms"
            and not torch.is_grad_enabled()
            and are_ordinary(x, [y, *tensors.values()])
            and "basis" not in tensors
            and math.prod(points.shape[:-2]) == 1
            and (weights is None or (weights.numel() == count and not weights.is_complex()))
        ):
            return False
        coils = 1 if maps is None else maps.shape[-len(self.shape) - 1]
        images = math.prod(x.shape[: -len(self.shape)]) * coils
        recipe = plan.recipe_for(2, self.settings, x.dtype, x.device, 1, 1)
        pays = costs.correlation_pays(self.shape, count, recipe.eps, images)
        return pays and correlation.can_correlate(recipe)

    def _by_correlation(
        self, call: FrozenCall, x: Tensor, y: Tensor, names: Sequence[str]
    ) -> Tensors:
        settings, tensors = self.settings, call.tensors
        points, weights, maps = tensors["points"], tensors.get("weights"), tensors.get("maps")
        if maps is not None:
            maps = _with_batch(maps, len(self.shape) + 1, self._batch_ndim(tensors, x))

        eps = plan.recipe_for(2, settings, x.dtype, x.device, 1, 1).eps
        found = correlation.gradients(settings, eps, x, y, points, weights, maps, names)
        return {name: found[name].to(tensors[name]).view_as(tensors[name]) for name in names}

    def _batch_ndim(self, tensors: Tensors, x: Tensor) -> int:
        return x.ndim - len(self.shape) - ("basis" in tensors)

    def _coil_groups(self, maps: Tensor, x: Tensor, elements_per_coil: int) -> Sequence[Tensor]:
        return maps.split(chunk_size(x, max(1, elements_per_coil)), -len(self.shape) - 1)


class _FrozenNormal(FrozenMap):
    """The method of one call and its leases, so that the backward pass computes as it did."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        method: str,
        x: Tensor,
        tensors: Tensors,
        for_backward: bool,
    ) -> None:
        self._store, self._settings, self._method = store, settings, method
        self._tensors = {name: each for name, each in tensors.items() if name != "maps"}
        self._needs_snapshots = for_backward
        self._transforms: dict[plan.Recipe, Lease[plan.Transform]] = {}
        self._kernel: Lease[kernel.Kernel] | None = None

        points, weights, basis = tensors["points"], tensors.get("weights"), tensors.get("basis")
        shape, count = settings.shape, points.shape[-1]
        if method == "transforms" or not (x.numel() and count):
            return
        own = plan.recipe_for(2, settings, x.dtype, x.device, 1, count + math.prod(shape))
        recipe = kernel.kernel_recipe(settings, own, x.device)
        self._form = form = kernel.KernelForm.of(weights, basis)
        self._nbytes = math.prod(kernel.kernel_shape(shape, points, weights, form))
        self._nbytes *= x.element_size() // 2

        # The one decision. Only a lack of memory lets anything but shapes and settings into it.
        if method == "toeplitz" and recipe is None:
            raise ValueError(
                f'method="toeplitz" works on a grid of {kernel.padded_shape(shape)}, about twice '
                f'{shape}, which is too large for {own.backend}. Use method="auto".'
            )
        if method == "toeplitz" or (
            recipe is not None
            and costs.kernel_pays(shape, count, own.eps, form)
            and self._is_within_budget(x)
            and store.kernels.may_fit(x.device, self._nbytes)
        ):
            self._kernel = store.kernels.use(x, settings, recipe, points, weights, basis)

    def _is_within_budget(self, x: Tensor) -> bool:
        budget = registry.budget(x.device)
        if budget is None:
            return True
        sources = sum(each.nbytes for each in self._tensors.values())
        work = work_nbytes(x, self._settings.shape, self._form.channels)
        return self._nbytes + sources + work <= budget

    def tensors(self) -> Tensors:
        return self._tensors

    def compute(self, x: Tensor, adjoint: bool, /, **unfrozen: Tensor) -> Tensor:
        if x.is_cpu:
            host.require_memory(x.nbytes, "The result of `normal`")
        result, axis = x.new_empty(x.shape), -len(self._settings.shape) - 1
        images, out = x.detach(), result
        if "basis" not in self._tensors:
            images, out = images.unsqueeze(axis), out.unsqueeze(axis)
        if (maps := unfrozen.get("maps")) is not None:
            maps = _with_batch(maps.detach(), -axis, images.ndim + axis)
        operands = Operands(images, maps, out, images.ndim + axis)

        snapshots: Tensors | None = None
        if not (x.numel() and operands.coils and self._tensors["points"].numel()):
            result, snapshots = result.zero_(), {}
        elif self._kernel is not None:
            try:
                snapshots = self._by_kernel(self._kernel, operands, adjoint)
            except Exception as error:
                if self._method == "toeplitz" or not is_out_of_memory(error):
                    raise
                self._store.kernels.note_out_of_memory(x.device, self._nbytes)
                self._kernel = None
        if snapshots is None:
            snapshots = self._by_transforms(operands, adjoint)

        if self._needs_snapshots:  # what a plan holds already is shared, not copied again
            self._needs_snapshots = False
            self._tensors = {
                name: snapshots[name] if name in snapshots else each.detach().clone()
                for name, each in self._tensors.items()
            }
        return result

    def _by_kernel(self, lease: Lease[kernel.Kernel], operands: Operands, adjoint: bool) -> Tensors:
        """Fill in the result, and return the snapshots that the plan holds."""
        store, settings, matrix = self._store, self._settings, kernel.arrange(self._form)[1]
        if adjoint and self._form.has_complex_weights:
            matrix = kernel.conjugate_transpose(matrix)
        with lease as built:
            store.doubt_unit(settings, built.reach, built.sources["points"].shape[-1])
            planes = _with_batch(built.planes, len(settings.shape) + 1, operands.batch_ndim)
            convolve(store.workspaces, planes, matrix, settings.fft_order, operands)
            return built.sources

    def _by_transforms(self, operands: Operands, adjoint: bool) -> Tensors:
        """Fill in the result, and return the snapshots that the plan holds."""
        settings, points, snapshots = self._settings, self._tensors["points"], {}
        shape, count, sets = settings.shape, points.shape[-1], points.shape[:-2]
        images, batch_ndim, size = operands.images, operands.batch_ndim, count + math.prod(shape)
        weights, basis = self._tensors.get("weights"), self._tensors.get("basis")
        if weights is not None:
            weights = _with_batch(weights.detach(), 1, batch_ndim + 2)
            weights = weights.conj() if adjoint else weights
        basis = None if basis is None else moved(basis.detach(), images)

        def transform(kind: int, data: Tensor, index: int) -> Tensor:
            leading = data.shape[: batch_ndim + 2]
            recipe = plan.recipe_for(
                kind, settings, data.dtype, data.device, math.prod(leading), size
            )
            if recipe not in self._transforms:
                self._transforms[recipe] = self._store.transforms.use(data, recipe, points)
            with self._transforms[recipe] as built:
                snapshots["points"] = built.points
                self._store.doubt_unit(settings, built.reach, count)
                data = transforms.plain_values(data)
                return built(kind, data, (*leading, *(shape if kind == 1 else [count])), index)

        def there_and_back(chunk: Operands, coils: Tensor) -> Tensor:
            index = 0
            for some, length in zip(chunk.region, sets, strict=False):
                index = index * length + some.start % length
            samples = transform(2, coils, index)
            if basis is not None:
                samples = samples.mul_(basis).sum(-2, keepdim=True)
            if weights is not None:
                samples.mul_(moved(part(weights, chunk.region), samples))
            if basis is not None:
                samples = samples * basis.conj()
            coils = transform(1, samples, index)
            return coils if settings.norm is None else coils.mul_(settings.scale**2)

        def work(chunk: Operands) -> None:
            chunk.fill(functools.partial(there_and_back, chunk))

        most = chunk_size(images, images.shape[batch_ndim] * size)
        singly = max((axis + 1 for axis, length in enumerate(sets) if length > 1), default=0)
        in_chunks(work, operands, most, singly)
        return snapshots


def _with_batch(tensor: Tensor, core_ndim: int, batch_ndim: int) -> Tensor:
    """With axes of size 1 between its leading axes and its last `core_ndim`, to make up a batch."""
    leading = tensor.ndim - core_ndim
    if leading == batch_ndim:
        return tensor
    return tensor[(slice(None),) * leading + (None,) * (batch_ndim - leading)]
