"""From the user's settings and data to the key of a plan: which library, asked for what."""

import functools
from typing import NamedTuple

import torch

from devres.nufft import backends, host
from devres.nufft.settings import Settings

_DEFAULT_EPS = {torch.complex64: 1e-4, torch.complex128: 1e-9}
_LEAST_SINGLE_EPS = 1e-6  # a few roundings of the result
_LOOSEST_DEFAULT_EPS = 1e-3

# Below this many points and modes together, threads cost more time than they save.
_LEAST_THREADED_SIZE = 4096


class Recipe(NamedTuple):
    backend: str
    on_host: bool  # whether data has to be copied to the host and back
    kind: int
    shape: tuple[int, ...]
    sign: int
    eps: float
    eps_is_default: bool
    dtype: torch.dtype
    fft_order: bool
    batch: int
    threads: int


def recipe_for(
    kind: int, settings: Settings, dtype: torch.dtype, device: torch.device, batch: int, size: int
) -> Recipe:
    threads = host.thread_count() if size >= _LEAST_THREADED_SIZE else 1
    return _recipe(kind, settings, dtype, device, batch, threads)


@functools.lru_cache(maxsize=512)
def _recipe(
    kind: int,
    settings: Settings,
    dtype: torch.dtype,
    device: torch.device,
    batch: int,
    threads: int,
) -> Recipe:
    names, on_host = backends.candidates(settings.backend, device)
    on_cpu = on_host or device.type == "cpu"
    name, eps = _choose(names, settings, dtype, on_cpu)
    library = backends.load(name)
    if kind == 1 and library.two_way:
        return _recipe(2, settings, dtype, device, batch, threads)
    if batch > 1 and library.any_batch:
        return _recipe(kind, settings, dtype, device, 1, threads)
    return Recipe(
        backend=name,
        on_host=on_host,
        kind=kind,
        shape=settings.shape,
        sign=-settings.sign if kind == 1 else settings.sign,
        eps=eps,
        eps_is_default=settings.eps is None,
        dtype=dtype,
        fft_order=settings.fft_order,
        batch=batch,
        threads=threads if on_cpu else 1,
    )


def _choose(
    names: list[str], settings: Settings, dtype: torch.dtype, on_cpu: bool
) -> tuple[str, float]:
    """The first library that reaches the accuracy, if need be by working in double precision."""
    shape, eps = settings.shape, settings.eps
    asked, names = names, [name for name in names if backends.load(name).supports(shape)]
    if not names:
        raise ValueError(
            f"A grid of shape {shape} has an axis too long for {' or '.join(asked)}. Use "
            "FINUFFT, or leave out axes of length 1."
        )
    floors = {name: backends.load(name).least_eps(shape, torch.complex128) for name in names}
    least = max(min(floors.values()), _LEAST_SINGLE_EPS if dtype == torch.complex64 else 0.0)
    if eps is None:
        eps = max(_DEFAULT_EPS[dtype], least)
        # Most GPUs are so slow in double precision that a looser default is the better deal.
        native = backends.load(names[0]).least_eps(shape, dtype)
        if not on_cpu and native <= _LOOSEST_DEFAULT_EPS:
            eps = max(eps, native)
    elif eps < least:
        raise ValueError(
            f"eps={eps:g} is out of reach for {dtype} data"
            + (f" on a grid of shape {shape}" if shape else "")
            + f" with {' or '.join(names)}: the least is {least:.2g}. Raise eps"
            + (", or use complex128 data." if dtype == torch.complex64 else ".")
        )
    return next(name for name in names if floors[name] <= eps), eps
