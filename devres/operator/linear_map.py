"""What a linear map must say about itself, so that `apply` can differentiate and compile it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from devres import _torch

Tensors: TypeAlias = dict[str, Tensor]


class FrozenMap(ABC):
    """The leases and snapshots of one call. Its backward pass uses them again."""

    @abstractmethod
    def compute(self, x: Tensor, adjoint: bool, /, **unfrozen: Tensor) -> Tensor:
        """A x or Aᴴ x, as a new contiguous tensor with the dtype and device of `x`.

        `x` has memory of its own, but may be strided, lazily conjugated or require grad, and must
        not be changed. Derivatives call this in both directions, and under `vmap` with more axes.
        """

    def tensors(self) -> Tensors:
        """The values that the call's tensors had, but for the `unfrozen`."""
        return {}


class FrozenCall(NamedTuple):
    """What a derivative is written in terms of."""

    owner: Any  # the module that holds the plans
    frozen: FrozenMap | None  # None if vmap maps over a tensor, so that no one plan served the call
    tensors: Tensors  # the values of the forward pass, with history where higher orders need it
    apply: Callable[..., Tensor]  # the same map, differentiably: (x, adjoint, **other_unfrozen)


@dataclass(frozen=True)
class LinearMap(ABC):
    """The plain settings of a map y = A(tensors)·x, which keeps the dtype and device of `x`.

    A subclass is a frozen dataclass. A graph records the class's name and the fields, so these
    must be Python literals, and stay as they are for saved graphs to load. Only `shape` may hold
    symbolic sizes. The adjoint must map the result's shape back to that of `x`, so a caller
    broadcasts `x` first.
    """

    by_name: ClassVar[dict[str, type["LinearMap"]]] = {}
    # Tensors that no plan depends on. They reach each computation as keywords, and are saved for
    # backward as by any operation of torch's: without a copy, and with an error after an edit.
    unfrozen: ClassVar[tuple[str, ...]] = ()

    shape: tuple[int, ...]

    def __init_subclass__(cls) -> None:
        LinearMap.by_name[cls.__name__] = cls

    @classmethod
    def of(cls, *fields: object) -> "LinearMap":
        """As the constructor, but remembered: a small call would notice the time that takes."""
        if not torch.compiler.is_compiling():
            try:
                return _remembered(cls, fields)
            except TypeError:  # a symbolic size is unhashable
                pass
        return cls(*fields)  # type: ignore[arg-type]

    @abstractmethod
    def result_shape(self, x: Tensor, tensors: Tensors, adjoint: bool) -> Sequence[int]:
        """From shapes alone, as the tensors may be fake."""

    @abstractmethod
    def freeze(
        self, owner: Any, x: Tensor, tensors: Tensors, adjoint: bool, for_backward: bool
    ) -> FrozenMap:
        """Take leases for the present values. Without `for_backward`, one `compute` follows."""

    @abstractmethod
    def default_owner(self) -> nn.Module:
        """Holds the plans if there is no owner, or a graph's is gone or in another process."""

    def derivative(self, call: FrozenCall, x: Tensor, tangents: Tensors) -> Tensor:
        """(dA)·x in differentiable code. Each tangent has the dtype and device of its tensor."""
        raise NotImplementedError

    def gradients(self, call: FrozenCall, x: Tensor, y: Tensor, names: Sequence[str]) -> Tensors:
        """The gradients of Re⟨y, A x⟩ by these tensors. A subclass may know a shorter way."""

        def derivative(*tangents: Tensor) -> list[Tensor]:
            return [self.derivative(call, x, dict(zip(names, tangents, strict=True)))]

        # The derivative is linear in the tangents, so any point serves to transpose it.
        zeros = [torch.zeros_like(call.tensors[name]) for name in names]
        return dict(zip(names, pull_back(derivative, zeros, [y]), strict=True))

    def vmap_axis(self, tensors: Tensors) -> int:
        """Where `x` takes one more batch axis: after those that pair with a tensor's."""
        return 0


@functools.lru_cache(maxsize=512)
def _remembered(kind: Callable[..., LinearMap], fields: tuple[object, ...]) -> LinearMap:
    return kind(*fields)


def pull_back(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """The vector-Jacobian product of `function` at `inputs`, differentiable if gradients are on."""
    if _torch.are_transforms_active() or _torch.is_in_forward_mode():
        return list(torch.func.vjp(function, *inputs)[1](list(cotangents)))
    # Plain autograd is several times faster, and works beside hooks on saved tensors.
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that no gradient arrives by way of anything else that `function` reads.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        pairs = zip(function(*inputs), cotangents, strict=True)
        connected = [(output, cotangent) for output, cotangent in pairs if output.requires_grad]
    if not connected:
        return [torch.zeros_like(each) for each in inputs]
    outputs, cotangents = zip(*connected, strict=True)
    found = torch.autograd.grad(
        outputs, inputs, cotangents, create_graph=records, allow_unused=True
    )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def push_forward(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], tangents: Sequence[Tensor]
) -> list[Tensor]:
    """The Jacobian-vector product, as the transpose of `pull_back`: forward mode does not nest."""
    zeros = [torch.zeros_like(each) for each in function(*inputs)]
    return pull_back(lambda *cotangents: pull_back(function, inputs, cotangents), zeros, tangents)
