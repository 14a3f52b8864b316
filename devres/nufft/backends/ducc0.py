"""ducc0, on the CPU. It picks its own oversampling, and its FFTs need no planning."""

import numpy as np
import torch
from torch import Tensor

from devres.nufft.backends.base import LibraryPlan, Spec


class Plan(LibraryPlan):
    install = 'pip install "devres[ducc]"'
    two_way = True
    any_batch = True
    exact_points = True

    @staticmethod
    def load() -> None:
        import ducc0  # noqa: F401

    def __init__(self, spec: Spec, points: Tensor, targets: Tensor | None = None) -> None:
        from ducc0 import nufft

        self._minus = spec.sign < 0
        self._kind = spec.kind
        self._values = (-1, points.shape[1])
        self.nbytes = points.nbytes + 4 * points.shape[1]  # a sorted copy, and its order
        if targets is None:
            self._modes = (-1, *spec.shape)
            self._plan = nufft.plan(
                nu2u=spec.kind == 1,
                coord=points.numpy().T,
                grid_shape=spec.shape,
                epsilon=spec.eps,
                nthreads=spec.threads,
                fft_order=spec.fft_order,
            )
        else:
            self._modes = (-1, targets.shape[1])
            self.nbytes = 3 * (points.nbytes + targets.nbytes)  # rescaled copies and phases
            self._plan = nufft.experimental.plan3(
                coord_in=np.ascontiguousarray(points.numpy().T),
                coord_out=np.ascontiguousarray(targets.numpy().T),
                epsilon=spec.eps,
                nthreads=spec.threads,
            )

    def execute(self, data: Tensor, out: Tensor) -> None:
        if self._kind == 1:
            self._to_modes(data, out, self._minus)
        elif self._kind == 2:
            self._to_points(data, out, self._minus)
        else:
            self._plan.exec(
                forward=self._minus,
                points_in=data.numpy().reshape(self._values),
                points_out=out.numpy().reshape(self._modes),
            )

    def execute_adjoint(self, data: Tensor, out: Tensor) -> None:
        if self._kind == 1:
            self._to_points(data, out, not self._minus)
        else:
            self._to_modes(data, out, not self._minus)

    def _to_modes(self, data: Tensor, out: Tensor, minus: bool) -> None:
        values, modes = data.numpy().reshape(self._values), out.numpy().reshape(self._modes)
        self._plan.nu2u(forward=minus, points=values, out=modes)

    def _to_points(self, data: Tensor, out: Tensor, minus: bool) -> None:
        modes, values = data.numpy().reshape(self._modes), out.numpy().reshape(self._values)
        self._plan.u2nu(forward=minus, grid=modes, out=values)

    @staticmethod
    def least_eps(shape: tuple[int, ...], dtype: torch.dtype) -> float:
        return max(2e-13, LibraryPlan.least_eps(shape, dtype))
