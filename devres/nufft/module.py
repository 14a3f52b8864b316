"""The NUFFT as a module that owns its points and plans."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from devres.nufft import entry
from devres.nufft.density import density_weights
from devres.nufft.operators import can_run_directly
from devres.nufft.settings import (
    cached_settings,
    check_finite,
    check_points,
    check_settings,
    check_shape,
)
from devres.nufft.store import Store
from devres.nufft.torch_private import AmendsConversions, Conversion, buffer_or_attribute, child

_POINT_DTYPES = (torch.float32, torch.float64)


class Nufft(AmendsConversions):
    """The operator A with (A x)_j = Σ_n x_n exp(sign·i·k_j·(n - N//2)), on any device.

    Plans are built on first use where the data is, and follow every edit of the points.
    Precision follows the data.

    Args:
        points: In radians, of shape `(d, M)`, row `i` going with axis `i` of the grid. `(M,)`
            serves in one dimension, and `(B, d, M)` pairs with the data's first axis. Kept as
            `points`: a parameter if it is one, and otherwise a buffer.
        shape: The grid, of 1 to 3 axes.
        eps: The relative error to aim at: by default 1e-4 in single precision, 1e-9 in double.
        sign: Of the exponent.
        fft_order: Whether mode 0 comes first, as for `torch.fft.fftn`, and not in the middle.
        norm: `"ortho"` scales A by 1/√∏N.
        backend: `"ducc0"`, `"finufft"`, `"cufinufft"`, or `"auto"` for the fastest installed.
        source_check: `"version"` promises that points and weights are edited only in ways that
            torch counts, which saves comparing them on each call, and on a GPU a wait.
    """

    points: Tensor

    def __init__(
        self,
        points: Tensor,
        shape: int | Sequence[int],
        *,
        eps: float | None = None,
        sign: int = -1,
        fft_order: bool = False,
        norm: str | None = None,
        backend: str = "auto",
        source_check: str = "content",
    ) -> None:
        super().__init__()
        settings = check_settings(check_shape(shape), eps, sign, fft_order, norm, backend)
        self.shape, self.eps, self.sign, self.fft_order, self.norm, self.backend = settings
        if not isinstance(points, Tensor):  # through NumPy, which keeps Python's floats double
            points = torch.as_tensor(np.array(points))
        check_points(points, len(self.shape))
        if can_run_directly(points) and not points.is_meta:
            check_finite(points)
        if isinstance(points, nn.Parameter):
            self.points = points
        else:
            wide = points if points.dtype in _POINT_DTYPES else points.float()
            self.register_buffer("points", wide)
        self.plans = Store(source_check)

    def forward(self, x: Tensor) -> Tensor:
        """A x: from `(..., *shape)` to `(..., M)`."""
        if torch.compiler.is_compiling():
            return self._compiled("transform", 2, "x", x, self.points)
        return self._transform(2, "x", x)

    def adjoint(self, y: Tensor) -> Tensor:
        """Aᴴ y: from `(..., M)` to `(..., *shape)`."""
        if torch.compiler.is_compiling():
            return self._compiled("transform", 1, "y", y, self.points)
        return self._transform(1, "y", y)

    def normal(
        self, x: Tensor, *, weights: Tensor | None = None, maps: Tensor | None = None
    ) -> Tensor:
        """Σ_c conj(S_c)·AᴴWA(S_c·x), of the shape of `x`, for weights `(M,)`, maps `(C, *shape)`.

        Once the same points and weights recur, this is a convolution with a cached kernel.
        """
        if torch.compiler.is_compiling():
            return self._compiled("normal", x, self.points, weights, maps)
        plans, settings = self.plans, cached_settings(*self._settings())
        return entry.normal(plans, plans.trusts_versions, settings, x, self.points, weights, maps)

    def density_weights(self) -> Tensor:
        """Positive weights `(M,)` with which `adjoint(weights * y)` comes near to inverting A.

        They are computed anew on each call, and are differentiable in the points.
        """
        # A store of its own, so that the plan for the doubled grid does not linger.
        doubled = (tuple(2 * size for size in self.shape), None, -1, False, None, self.backend)
        if torch.compiler.is_compiling():
            from devres.nufft import compiled

            weights: Tensor = compiled.density_weights(self.plans.handle, doubled, self.points)
        else:
            weights = density_weights(Store(), cached_settings(*doubled), self.points)
        return weights if self.norm is None else weights * math.prod(self.shape)

    @property
    def source_check(self) -> str:
        return self.plans.source_check

    @source_check.setter
    def source_check(self, value: str) -> None:
        self.plans.source_check = value

    def extra_repr(self) -> str:
        return (
            f"points={tuple(self.points.shape)}, shape={self.shape}, eps={self.eps}, "
            f"sign={self.sign}, fft_order={self.fft_order}, norm={self.norm!r}, "
            f"backend={self.backend!r}"
        )

    def _settings(self) -> tuple[Any, ...]:
        return self.shape, self.eps, self.sign, self.fft_order, self.norm, self.backend

    def _transform(self, kind: int, name: str, data: Tensor) -> Tensor:
        plans, points = child(self, "plans"), buffer_or_attribute(self, "points")
        settings = cached_settings(*self._settings())
        return entry.transform(plans, plans.trusts_versions, settings, kind, name, data, points)

    def _compiled(self, name: str, *rest: Any) -> Tensor:
        from devres.nufft import compiled

        plans, function = self.plans, getattr(compiled, name)
        result: Tensor = function(plans.handle, plans.trusts_versions, self._settings(), *rest)
        return result

    def _amend(self, convert: Conversion) -> Conversion:
        """Keep the points real and at least float32: half precision would move them silently."""
        stored = [self.points]
        if nn.utils.parametrize.is_parametrized(self, "points"):
            stored = list(self.get_submodule("parametrizations.points").parameters(recurse=False))
            stored += self.get_submodule("parametrizations.points").buffers(recurse=False)

        def convert_points(tensor: Tensor) -> Tensor:
            converted = convert(tensor)
            if converted.dtype in (*_POINT_DTYPES, tensor.dtype) or not any(
                tensor is each or (each.is_leaf and tensor is each.grad) for each in stored
            ):
                return converted
            widened = converted.dtype == torch.complex128
            return tensor.to(converted.device, torch.float64 if widened else tensor.dtype)

        return convert_points
