"""The three transforms as functions, over one bounded cache of plans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devres.nufft import entry
from devres.nufft.settings import cached_settings, check_points, check_shape, check_tensor
from devres.nufft.store import SHARED


def type1(
    points: Tensor,
    values: Tensor,
    shape: int | Sequence[int],
    *,
    eps: float | None = None,
    sign: int = +1,
    fft_order: bool = False,
) -> Tensor:
    """Sum values at points onto a grid: f_n = Σ_j c_j exp(sign·i·k_j·(n - N//2)).

    Args:
        points: In radians, of shape `(d, M)`, or `(M,)` in one dimension. Points of shape
            `(B, d, M)` pair with the first axis of the values.
        values: Of shape `(..., M)`. The result has shape `(..., *shape)` and their precision.
        shape: The grid, of 1 to 3 axes.
        eps: The relative error to aim at: by default 1e-4 in single precision, 1e-9 in double.
        sign: Of the exponent.
        fft_order: Whether mode 0 comes first, as from `torch.fft.fftn`, and not in the middle.
    """
    if torch.compiler.is_compiling():
        sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    else:
        sizes = check_shape(shape)
    opposite = -sign if sign in (-1, 1) else sign
    return _transform((sizes, eps, opposite, fft_order, None, "auto"), 1, "values", values, points)


def type2(
    points: Tensor,
    modes: Tensor,
    *,
    eps: float | None = None,
    sign: int = -1,
    fft_order: bool = False,
) -> Tensor:
    """Evaluate a grid of modes at points: c_j = Σ_n f_n exp(sign·i·k_j·(n - N//2)).

    The last `d` axes of `modes` are the grid, and become one of length `M`. The other arguments
    are those of `type1`, which is this function's adjoint.
    """
    ndim = check_points(points)
    check_tensor(modes, "modes")
    if modes.ndim < ndim:
        raise ValueError(
            f"Points of shape {tuple(points.shape)} are {ndim}-dimensional, so modes needs at "
            f"least {ndim} axes, but has shape {tuple(modes.shape)}. Points are laid out as (d, M)."
        )
    sizes = tuple(modes.shape[-ndim:])
    return _transform((sizes, eps, sign, fft_order, None, "auto"), 2, "modes", modes, points)


def type3(
    points: Tensor, values: Tensor, targets: Tensor, *, eps: float | None = None, sign: int = +1
) -> Tensor:
    """Sum values at points onto other points: f_l = Σ_j c_j exp(sign·i·s_l·x_j).

    `targets` has shape `(d, L)`, `(L,)` or `(B, d, L)`, and the result `(..., L)`. Nothing is
    periodic here: the work grows with the product of the extents of points and targets.
    """
    settings = ((), eps, sign, False, None, "auto")
    if torch.compiler.is_compiling():
        from devres.nufft import compiled

        return compiled.type3(None, settings, values, points, targets)
    return entry.type3(SHARED, cached_settings(*settings), values, points, targets)


def _transform(settings: tuple[Any, ...], *rest: Any) -> Tensor:
    if torch.compiler.is_compiling():
        from devres.nufft import compiled

        return compiled.transform(None, False, settings, *rest)
    return entry.transform(SHARED, False, cached_settings(*settings), *rest)
