"""ducc0, on the CPU. It picks its own oversampling, and its FFTs need no planning."""

import numpy as np
import torch
from torch import Tensor

from devres.nufft.backends.base import LibraryPlan, Spec


class Plan(LibraryPlan):
    install = "pip install ducc0"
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
        self._run(data.numpy(), out.numpy(), False)

    def execute_adjoint(self, data: Tensor, out: Tensor) -> None:
        self._run(data.numpy(), out.numpy(), True)

    def compute(self, data: Tensor, shape: tuple[int, ...], adjoint: bool) -> Tensor:
        # Two trips through torch's dispatcher fewer, which small transforms notice.
        given = data.numpy()
        wanted = np.empty(shape, given.dtype)
        self._run(given, wanted, adjoint)
        return torch.from_numpy(wanted)

    def _run(self, given: np.ndarray, wanted: np.ndarray, adjoint: bool) -> None:
        minus = self._minus != adjoint
        if self._kind == 3:
            given, wanted = given.reshape(self._values), wanted.reshape(self._modes)
            self._plan.exec(forward=minus, points_in=given, points_out=wanted)
        elif (self._kind == 1) != adjoint:
            if given.ndim > 2:  # it takes at most one batch axis
                given, wanted = given.reshape(self._values), wanted.reshape(self._modes)
            self._plan.nu2u(forward=minus, points=given, out=wanted)
        else:
            if wanted.ndim > 2:
                given, wanted = given.reshape(self._modes), wanted.reshape(self._values)
            self._plan.u2nu(forward=minus, grid=given, out=wanted)

    @staticmethod
    def supports(shape: tuple[int, ...]) -> bool:
        # It sorts points by a 32-bit tile number, and may oversample two and a half times.
        return len(shape) < 2 or max(shape) <= (800_000 if len(shape) == 2 else 6400)

    @staticmethod
    def least_eps(shape: tuple[int, ...], dtype: torch.dtype) -> float:
        return max(2e-13, LibraryPlan.least_eps(shape, dtype))
