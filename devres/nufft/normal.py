"""Σ_c conj(S_c) AᴴWA S_c, by a Toeplitz kernel or by two transforms, whichever is cheaper."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

import devres
from devres.nufft import backends, host
from devres.nufft.convolution import layout_for
from devres.nufft.costs import Costs, estimate
from devres.nufft.job import Pin, is_capturing, plain_values, run_transform
from devres.nufft.recipe import Recipe, recipe_for
from devres.nufft.settings import MAX_MODES, Settings
from devres.nufft.store import Store
from devres.nufft.toeplitz import (
    History,
    Tally,
    convolve_with_torch,
    padded_shape,
    source_nbytes,
)
from devres.nufft.transform import is_out_of_memory

# Elements of work memory per chunk of coils. A device needs large chunks to be kept busy.
_HOST_CHUNK, _DEVICE_CHUNK = 2**15, 2**24
# Up to this many modes the method never changes between calls: little is at stake, and finite
# differences, as in gradcheck, would magnify the step from one approximation to the other.
_MOST_MODES_WITHOUT_TALLY = 1024
# Each attempt at a kernel for which there is no memory also empties the device of idle plans.
_CALLS_BEFORE_RETRY = 200


def run_normal(
    store: Store,
    settings: Settings,
    x: Tensor,
    weights: Tensor | None,
    maps: Tensor | None,
    pin: Pin,
) -> Tensor:
    """Compute it for tensors that have memory of their own. Autograd sees nothing."""
    points = pin.points()
    shape, count = settings.shape, points.shape[-1]
    coils = 1 if maps is None else len(maps)
    images = x.numel() and x.numel() // math.prod(shape) * coils
    if not (images and count):
        return x.new_zeros(x.shape)

    x = plain_values(x)
    maps = None if maps is None else plain_values(maps)
    recipe = recipe_for(2, settings, x.dtype, x.device, 1, count + math.prod(shape))
    costs, history = estimate(shape, count, recipe.eps, recipe.backend), store.history[x.device]
    if history.calls_to_do_without > 0:
        history.calls_to_do_without -= 1
    elif costs.saving_per_image > 0 and has_room_to_double(recipe, x, points, weights, coils):
        with store.tallies.use(x, shape, points, weights) as (tally, snapshot, leases, _):
            pin.keep(snapshot)
        if _wants_kernel(history, tally, costs, x, shape, images):
            try:
                key = recipe, settings.scale**2
                if key not in leases:
                    leases[key] = store.kernels.use(x, *key, points, weights)
                with leases[key] as (kernel, _):
                    return _by_kernel(store, settings, kernel, x, maps)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                history.calls_to_do_without = _CALLS_BEFORE_RETRY

    factor = None if weights is None else weights.detach().to(x.device, x.dtype.to_real())

    def by_transforms(chunk: Tensor) -> Tensor:
        samples = run_transform(store, settings, 2, chunk, points, pin=pin)
        if factor is not None:
            samples.mul_(factor)
        return run_transform(store, settings, 1, samples, points, pin=pin)

    return _in_chunks(by_transforms, x, maps, shape, count + math.prod(shape))


def has_room_to_double(
    recipe: Recipe, x: Tensor, points: Tensor, weights: Tensor | None, coils: int
) -> bool:
    """Whether the limits and the budget allow work on the doubled grid."""
    shape = recipe.shape
    size = math.prod(padded_shape(shape))
    if size > MAX_MODES or not backends.load(recipe.backend).supports(padded_shape(shape)):
        return False
    budget = devres.registry.budget(x.device)
    if budget is None:
        return True
    nbytes = size * x.dtype.to_real().itemsize
    if x.is_cpu:
        nbytes += layout_for(shape, x.dtype, x.numel() // math.prod(shape), coils).nbytes
    return bool(nbytes + 2 * source_nbytes(points, weights) <= budget)


def _wants_kernel(
    history: History, tally: Tally, costs: Costs, x: Tensor, shape: tuple[int, ...], images: int
) -> bool:
    """Build the kernel once doing without has cost as much as building it.

    Whatever the caller does next, the total is then within twice the best possible.
    """
    tally.calls += 1
    if tally.wants_kernel or is_capturing(x):
        return tally.wants_kernel
    tally.images += images
    previous, history.latest = history.latest, tally
    tally.wants_kernel = (
        tally.images * costs.saving_per_image >= costs.kernel
        or math.prod(shape) <= _MOST_MODES_WITHOUT_TALLY
        or torch.are_deterministic_algorithms_enabled()
        # A later build would stall a device that seemed warm. So there it is done at once,
        # unless the last points were used only once.
        or (not x.is_cpu and (previous is None or previous.calls > 1))
    )
    return tally.wants_kernel


def _by_kernel(
    store: Store, settings: Settings, kernel: Tensor, x: Tensor, maps: Tensor | None
) -> Tensor:
    shape, fft_order = settings.shape, settings.fft_order
    if not x.is_cpu:
        convolve = functools.partial(convolve_with_torch, kernel, fft_order=fft_order)
        return _in_chunks(convolve, x, maps, shape, kernel.numel())
    host.require_memory(x.nbytes, "The result of `normal`")
    out = x.new_empty(x.shape)
    images = x.numpy().reshape(-1, *shape)
    layout = layout_for(shape, x.dtype, len(images), 1 if maps is None else len(maps))
    with store.workspaces.use(x, layout) as workspace:
        workspace.apply(
            kernel.numpy(),
            images,
            None if maps is None else maps.numpy(),
            out.numpy().reshape(-1, *shape),
            fft_order,
        )
    return out


def _in_chunks(
    apply: Callable[[Tensor], Tensor],
    x: Tensor,
    maps: Tensor | None,
    shape: tuple[int, ...],
    work_per_image: int,
) -> Tensor:
    """Σ_c conj(maps[c]) · apply(maps[c] · x), in work memory that does not grow with the coils."""
    size = max(1, (_HOST_CHUNK if x.is_cpu else _DEVICE_CHUNK) // work_per_image)
    step = size if maps is None else max(1, size // len(maps))
    out = x.new_zeros(x.shape)
    chunks = zip(x.view(-1, *shape).split(step), out.view(-1, *shape).split(step), strict=True)
    for images, total in chunks:
        if maps is None:
            total.copy_(apply(images))
            continue
        for coils in maps.split(size):
            total.add_(apply(images.unsqueeze(1) * coils).mul_(coils.conj()).sum(1))
    return out
