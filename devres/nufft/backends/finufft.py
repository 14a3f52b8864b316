"""FINUFFT, on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from devres._libraries import Library
from devres.core import as_array
from devres.nufft import host
from devres.nufft.backends.base import LibraryPlan, Spec


def _import() -> ModuleType:
    import finufft

    if not hasattr(finufft.Plan, "execute_adjoint"):
        raise ImportError(f"version {finufft.__version__} is older than 2.5")
    return finufft


class Plan(LibraryPlan):
    library = Library("finufft", "NUFFTs on the CPU", "pip install finufft", _import)
    two_way = True
    takes_new_points = True

    _input: tuple[int, ...]
    _output: tuple[int, ...]

    def __init__(self, spec: Spec, points: Tensor, targets: Tensor | None = None) -> None:
        finufft, count = self.library.load(), points.shape[1]
        # From 2.6 on it refuses tolerances near its floor, which `least_eps` has allowed for.
        lenient = {} if finufft.__version__.startswith("2.5") else {"allow_tol_too_small": 1}
        with host.planning, _memory_errors():
            self._plan = finufft.Plan(
                spec.kind,
                len(spec.shape) if spec.kind == 3 else spec.shape,
                n_trans=spec.batch,
                eps=_tolerance(spec),
                isign=spec.sign,
                dtype=np.complex64 if spec.dtype == torch.complex64 else np.complex128,
                modeord=int(spec.fft_order),
                showwarn=0,
                upsampfac=self.oversampling(spec),
                nthreads=spec.threads,
                **lenient,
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
        with host.planning, _memory_errors():
            self._plan.setpts(*points.numpy(), **named)
        return True

    def execute(self, data: Tensor, out: Tensor) -> None:
        with _memory_errors():
            self._plan.execute(
                as_array(data).reshape(self._input), out.numpy().reshape(self._output)
            )

    def execute_adjoint(self, data: Tensor, out: Tensor) -> None:
        given, wanted = as_array(data).reshape(self._output), out.numpy().reshape(self._input)
        with _memory_errors():
            self._plan.execute_adjoint(given, wanted)

    def close(self) -> None:
        with host.planning:
            del self._plan

    @staticmethod
    def rounding_per_neighbour(spec: Spec) -> float:
        return 1e-6 if Plan.oversampling(spec) == 1.25 and len(spec.shape) > 1 else 1e-7

    @staticmethod
    def oversampling(spec: Spec) -> float:
        # Little oversampling is fastest, but magnifies rounding errors, the more with each axis.
        single, ndim = spec.dtype == torch.complex64, len(spec.shape)
        if spec.kind != 3 and spec.eps >= ((1e-4, 1e-4, 2e-3)[ndim - 1] if single else 1e-5):
            return 1.25
        if spec.kind != 3 and spec.eps >= (1e-4 if single else 1e-9):
            return 1.45
        # Twice a power of two is a stride that FFTW's quick plans handle several times slower.
        return 2.05 if spec.kind != 3 and sum(size >= 64 for size in spec.shape) > 1 else 2.0


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "malloc" in str(error):
            raise MemoryError(f"FINUFFT ran out of host memory: {error}") from None
        raise


def _tolerance(spec: Spec) -> float:
    """FINUFFT's is a typical error, which the outermost modes exceed up to ten times."""
    return max(spec.eps / 6, 2 * torch.finfo(spec.dtype).eps)
