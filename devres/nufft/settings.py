"""The settings of a transform, and the checks on what users pass."""

import functools
import math
import operator
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devres.nufft import backends

# cuFINUFFT counts both in 32 bits. One limit for all lets code move between machines.
MAX_MODES = MAX_POINTS = 2**31 - 1


class Settings(NamedTuple):
    """Plain values only, so that they can be written into a compiled graph."""

    shape: tuple[int, ...]  # empty for type 3
    eps: float | None
    sign: int  # of the type 2 or type 3 transform; type 1 is the adjoint of type 2
    fft_order: bool
    norm: str | None
    backend: str

    @property
    def scale(self) -> float:
        return 1.0 if self.norm is None else math.prod(self.shape) ** -0.5


def check_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if _is_iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be an int or a tuple of ints, not {shape!r}.") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(
            f"shape must be 1 to 3 sizes, none negative, not {sizes}. Leave out batch and coil "
            "axes: they are read from the data."
        )
    if math.prod(sizes) > MAX_MODES:
        raise ValueError(
            f"shape {sizes} has {math.prod(sizes):,} modes, and the limit is {MAX_MODES:,}. "
            "Transform the grid in parts."
        )
    return sizes


def _is_iterable(value: Any) -> bool:
    return hasattr(value, "__iter__") and getattr(value, "ndim", 1) > 0


def check_settings(
    shape: tuple[int, ...], eps: Any, sign: Any, fft_order: Any, norm: Any, backend: Any
) -> Settings:
    if eps is not None and not (isinstance(eps, Real) and 0 < float(eps) < 1):
        raise ValueError(f"eps is a relative error between 0 and 1, or None; got {eps!r}.")
    if sign not in (-1, 1):
        raise ValueError(f"sign must be -1 or +1, not {sign!r}.")
    if fft_order not in (False, True):
        raise ValueError(f"fft_order must be True or False, not {fft_order!r}.")
    if norm not in (None, "ortho"):
        raise ValueError(f'norm must be None or "ortho", not {norm!r}.')
    if backend != "auto" and backend not in backends.NAMES:
        raise ValueError(f'backend must be "auto" or one of {backends.NAMES}, not {backend!r}.')
    eps = None if eps is None else float(eps)
    return Settings(shape, eps, int(sign), bool(fft_order), norm, backend)


@functools.lru_cache(maxsize=256)
def cached_settings(shape: tuple[int, ...], *others: Any) -> Settings:
    return check_settings(shape and check_shape(shape), *others)


def check_tensor(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, not {type(value).__name__}. Use torch.as_tensor({name})."
        )


def check_points(points: Tensor, ndim: int | None = None, name: str = "points") -> int:
    """Return the number of dimensions, which must be `ndim` if that is given."""
    check_tensor(points, name)
    if points.is_complex():
        raise ValueError(
            f"{name} must be real. For kx + i*ky, pass torch.stack([{name}.real, {name}.imag])."
        )
    shape = points.shape
    rows = shape[-2] if len(shape) > 1 else 1
    if not (1 <= len(shape) <= 3 and 1 <= rows <= 3 and ndim in (None, rows)):
        d = "d" if ndim is None else ndim
        message = f"{name} must have shape ({d}, M) or (B, {d}, M), but have {tuple(shape)}."
        if len(shape) > 1 and shape[-1] in ((1, 2, 3) if ndim is None else (ndim,)):
            message += f" They seem to be laid out as (M, d): transpose them, as in {name}.mT."
        else:
            message += " There is one row for each of the 1 to 3 axes of the grid."
        raise ValueError(message)
    if shape[-1] > MAX_POINTS:
        raise ValueError(
            f"There are {shape[-1]:,} {name}, and the limit is {MAX_POINTS:,}. Transform them in "
            "parts."
        )
    return rows


def check_data(data: Tensor, core: tuple[int, ...], points: Tensor, name: str) -> None:
    """`data` must end in the axes `core`, and begin with the batch of the points, if any."""
    check_tensor(data, name)
    shape = data.shape
    if points.ndim < 3:
        if shape[-len(core) :] != core:
            raise ValueError(
                f"{name} must have shape (..., {_listed(core)}), but has {tuple(shape)}."
                + _advice(shape, core)
            )
    elif len(shape) <= len(core) or shape[-len(core) :] != core or shape[0] != points.shape[0]:
        raise ValueError(
            f"Points of shape {tuple(points.shape)} pair with the first axis of {name}, which must "
            f"have shape ({points.shape[0]}, ..., {_listed(core)}), but has {tuple(shape)}."
        )
    if points.is_meta and not data.is_meta:
        raise ValueError(
            "The points are on the meta device, and so have no values. Load or assign them first."
        )


def _listed(sizes: tuple[int, ...]) -> str:
    return ", ".join(map(str, sizes))


def _advice(shape: tuple[int, ...], core: tuple[int, ...]) -> str:
    if shape[-len(core) - 1 :] == (*core, 2):
        return " If its last axis holds real and imaginary parts, use torch.view_as_complex."
    return " Batch and coil axes come first."


def check_finite(points: Tensor, name: str = "points") -> float:
    """Return the largest magnitude. On an accelerator this waits for the device."""
    if points.numel() == 0:
        return 0.0
    if points.is_cpu and points.dtype in (torch.float32, torch.float64):
        # NumPy starts no threads, which would hang a forked child.
        array = points.numpy(force=True)
        reach = float(max(array.max(), -array.min()))
    else:
        reach = float(points.detach().abs().max())
    if not math.isfinite(reach):
        bad = ~points.isfinite()
        raise ValueError(
            f"The {name} must be finite, but {int(bad.sum())} of their coordinates are NaN or "
            f"infinite, the first at index {tuple(bad.nonzero()[0].tolist())}. Drop or replace "
            "them; if they are learned, the optimiser has diverged."
        )
    return reach


def as_complex(data: Tensor) -> Tensor:
    dtype = data.dtype
    if dtype is torch.complex64 or dtype is torch.complex128:
        return data
    return data.to(torch.complex128 if dtype is torch.float64 else torch.complex64)
