"""What a NUFFT library must offer to serve as a backend.

A backend is a subclass of `LibraryPlan`. It checks nothing, because its caller guarantees that:

- points and targets are finite, contiguous, never edited, on the plan's device, of shape
  `(d, M)` with M > 0, and of the real dtype of `spec.dtype`; for types 1 and 2 they lie
  in [-pi, pi], unless `exact_points`;
- `spec.eps` is at least `least_eps`, and all sizes fit in 32 bits;
- data and output are contiguous, of `spec.dtype`, on the plan's device, and free of autograd
  history and of lazy conjugation;
- the plan is built, re-pointed and closed with its device current, and is used by one thread
  at a time, on the stream that was current when it was built.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Spec:
    """Everything about a plan but its points.

    Type 1 maps points to modes, type 2 modes to points and type 3 points to targets. Row `i` of
    the points goes with axis `i` of the modes, which are in C order.
    """

    kind: int
    shape: tuple[int, ...]  # for type 3, an estimate of the modes that the extents amount to
    sign: int  # of the exponent in `execute`
    eps: float  # the relative error to aim at; the library may need a margin to meet it
    dtype: torch.dtype  # complex64 or complex128
    fft_order: bool = False
    batch: int = 1  # transforms per call; 1 where `any_batch`
    threads: int = 1


class LibraryPlan(ABC):
    """One plan of one library, for one set of points."""

    install: ClassVar[str]  # the command that installs the library
    two_way: ClassVar[bool] = False  # whether `execute_adjoint` works, for types 1 and 2
    any_batch: ClassVar[bool] = False  # whether one plan takes any number of transforms
    # Whether it places single-precision points on its grid in double precision, so that
    # neither their size nor the grid's adds to the error.
    exact_points: ClassVar[bool] = False

    nbytes: int  # memory held on the plan's device, beyond the points that it was given

    @abstractmethod
    def __init__(self, spec: Spec, points: Tensor, targets: Tensor | None = None) -> None: ...

    @staticmethod
    @abstractmethod
    def load() -> None:
        """Import the library, or raise ImportError. Importing the backend's file must not."""

    @abstractmethod
    def execute(self, data: Tensor, out: Tensor) -> None:
        """Overwrite `out` with the transform of `data`.

        Both have the same leading axes, of any number, which multiply to the batch.
        """

    def execute_adjoint(self, data: Tensor, out: Tensor) -> None:
        """As `execute`, with the conjugate transpose."""
        raise TypeError(f"{type(self).__name__} runs in one direction only")

    def compute(self, data: Tensor, shape: tuple[int, ...], adjoint: bool) -> Tensor:
        """Either of the two, into a new tensor. A backend may know a shorter way."""
        out = data.new_empty(shape)
        (self.execute_adjoint if adjoint else self.execute)(data, out)
        return out

    def set_points(self, points: Tensor, targets: Tensor | None = None) -> bool:
        """Switch to other points of the same shape. False means that a new plan is as cheap."""
        return False

    def close(self) -> None:  # noqa: B027 (most libraries need only their last reference dropped)
        """Free the library's plan."""

    @staticmethod
    def oversampling(spec: Spec) -> float:
        """A lower bound on the work grid's length over the modes', for checking memory."""
        return 1.2

    @staticmethod
    def supports(shape: tuple[int, ...]) -> bool:
        """Whether no axis is too long for the library."""
        return True

    @staticmethod
    def rounding_per_neighbour(spec: Spec) -> float:
        """The error that each point in a cell adds when they are summed in single precision."""
        return 2e-8

    @staticmethod
    def least_eps(shape: tuple[int, ...], dtype: torch.dtype) -> float:
        """The least error that the library reaches in this precision.

        Rounding a coordinate shifts the phase of mode n by n times as much, so the floor rises
        with the longest axis.
        """
        rounding = torch.finfo(dtype).eps
        return rounding * max(40.0, 0.6 * math.hypot(*shape))

    @staticmethod
    def is_out_of_memory(error: BaseException) -> bool:
        """Whether `error` is the library's own way of saying that memory ran out."""
        return False
