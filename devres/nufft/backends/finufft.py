"""FINUFFT, on the CPU."""

import math

import numpy as np
import torch
from torch import Tensor

from devres.nufft import host
from devres.nufft.backends.base import LibraryPlan, Spec

# FINUFFT's tolerance is a typical error, which small grids exceed more than twice.
_MARGIN = 3.0


class Plan(LibraryPlan):
    install = 'pip install "devres[nufft]"'
    two_way = True

    @staticmethod
    def load() -> None:
        import finufft

        if not hasattr(finufft.Plan, "execute_adjoint"):
            raise ImportError(f"version {finufft.__version__} is older than 2.5")

    def __init__(self, spec: Spec, points: Tensor, targets: Tensor | None = None) -> None:
        import finufft

        count = points.shape[1]
        options = {"upsampfac": _oversampling(spec, count), "nthreads": spec.threads}
        if "allow_tol_too_small" in dir(finufft.Plan.__init__.__globals__["_finufft"].FinufftOpts):
            options["allow_tol_too_small"] = 1
        with host.planning:
            self._plan = finufft.Plan(
                spec.kind,
                len(spec.shape) if spec.kind == 3 else spec.shape,
                n_trans=spec.batch,
                eps=max(spec.eps / _MARGIN, 2 * torch.finfo(spec.dtype).eps),
                isign=spec.sign,
                dtype=np.complex64 if spec.dtype == torch.complex64 else np.complex128,
                modeord=int(spec.fft_order),
                showwarn=0,
                **options,
            )
        self.set_points(points, targets)

        values, modes = (spec.batch, count), (spec.batch, *spec.shape)
        self.nbytes = 8 * count + 64 * sum(spec.shape)  # the sorted order, and tables per axis
        if targets is None:
            self._input, self._output = (values, modes) if spec.kind == 1 else (modes, values)
        else:
            self._input, self._output = values, (spec.batch, targets.shape[1])
            self.nbytes += 3 * (points.nbytes + targets.nbytes)  # rescaled copies and phases

    def set_points(self, points: Tensor, targets: Tensor | None = None) -> bool:
        named = {} if targets is None else dict(zip("stu", targets.numpy(), strict=False))
        with host.planning:
            self._plan.setpts(*points.numpy(), **named)
        return True

    def execute(self, data: Tensor, out: Tensor) -> None:
        self._plan.execute(data.numpy().reshape(self._input), out.numpy().reshape(self._output))

    def execute_adjoint(self, data: Tensor, out: Tensor) -> None:
        self._plan.execute_adjoint(
            data.numpy().reshape(self._output), out.numpy().reshape(self._input)
        )

    def close(self) -> None:
        with host.planning:
            del self._plan

    @staticmethod
    def is_out_of_memory(error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and "malloc" in str(error)


def _oversampling(spec: Spec, count: int) -> float:
    least = 5e-5 if spec.dtype == torch.complex64 else 1e-7
    sparse = count < 4 * math.prod(spec.shape)
    return 1.25 if spec.kind != 3 and spec.eps >= least and sparse else 2.0
