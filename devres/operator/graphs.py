"""A call, and any derivative of it, as a torch operator that a graph can record.

No tracer sees a map's own code. That code reads settings on which torch.compile puts no guards, so
a graph that had traced it would be wrong for the next module. Instead a graph records which
derivative is wanted, and runs it eagerly. `dispatch.py` gives the operators their kernels.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from devres import _torch
from devres.operator import handles
from devres.operator.linear_map import LinearMap, pull_back

# A replayed CUDA graph would skip the check that the plan is current.
_TAGS = (torch.Tag.cudagraph_unsafe,)

library = torch.library.Library("devres", "DEF")
# The second result is a token, which serves as the handle of later calls in the backward pass.
library.define(
    "apply(Tensor x, Tensor[] tensors, Tensor? handle, str description, SymInt[] shape, "
    "SymInt[] result_shape, bool adjoint, bool for_backward) -> (Tensor, Tensor)",
    tags=_TAGS,
)
library.define(
    "derive(Tensor[] inputs, Tensor[] like, Tensor? handle, str description, SymInt[] shape, "
    "str steps) -> Tensor[]",
    tags=_TAGS,
)


@torch.library.register_fake("devres::apply", lib=library)
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, result_shape, _, _ = arguments
    return x.new_empty(result_shape), handles.no_handle()


@torch.library.register_fake("devres::derive", lib=library)
def _(inputs: list[Tensor], like: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in like]


def describe(linear_map: LinearMap, names: Sequence[str]) -> str:
    """A map but for its shape, and the names of its tensors."""
    settings = [getattr(linear_map, field.name) for field in dataclasses.fields(linear_map)[1:]]
    return repr((type(linear_map).__name__, settings, tuple(names)))


@functools.lru_cache(maxsize=256)
def read(description: str, shape: tuple[int, ...]) -> tuple[LinearMap, tuple[str, ...]]:
    kind, settings, names = ast.literal_eval(description)
    if kind not in LinearMap.by_name:
        raise RuntimeError(
            f"This graph calls devres's {kind}, which is not loaded. Run `import devres.nufft` or "
            "`import devres.cuda` first, or upgrade devres to the version that saved the graph."
        )
    return LinearMap.by_name[kind](shape, *settings), names


# Which call is meant: the operators' arguments `handle`, `description` and `shape`.
Subject: TypeAlias = tuple[Tensor | None, str, tuple[int, ...]]

# A list of steps names a function from tensors to tensors. The first step is a rule of the map's,
# and each further one transforms the function so far.
Step: TypeAlias = tuple[Any, ...]
Function: TypeAlias = Callable[..., list[Tensor]]


def transformed(function: Function, step: Step) -> Function:
    if step[0] == "vmap":
        return torch.vmap(function, step[1])
    _, count, varied = step

    def vjp(*arguments: Tensor) -> list[Tensor]:
        inputs, cotangents = arguments[:count], arguments[count:]

        def of_varied(*values: Tensor) -> list[Tensor]:
            given = dict(zip(varied, values, strict=True))
            return function(*(given.get(index, each) for index, each in enumerate(inputs)))

        return pull_back(of_varied, [inputs[index] for index in varied], cotangents)

    return vjp


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


class Derivative:
    """A function, named by its steps, whose own derivatives are again such functions."""

    def __init__(self, subject: Subject, steps: list[Step], results: Sequence[TensorMeta]) -> None:
        self.subject, self.steps, self.results = subject, steps, results

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        with _torch.accumulators_held(inputs):
            return list(_Derive.apply(self, *inputs))

    def then(self, step: Step, results: Sequence[TensorMeta]) -> "Derivative":
        return Derivative(self.subject, [*self.steps, step], results)

    def vjp(self, inputs: Sequence[Tensor], varied: Sequence[int]) -> "Derivative":
        """From the inputs and a cotangent for each result, to the gradients of those varied."""
        results = [TensorMeta.of(inputs[index]) for index in varied]
        return self.then(("vjp", len(inputs), tuple(varied)), results)


class _Derive(torch.autograd.Function):
    @staticmethod
    def forward(function: Derivative, *inputs: Tensor) -> tuple[Tensor, ...]:
        like = [torch.empty(s, dtype=dtype, device=device) for s, dtype, device in function.results]
        with _torch.below_autograd():
            steps = repr(function.steps)
            return tuple(torch.ops.devres.derive(inputs, like, *function.subject, steps))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        varied = [index for index, wanted in enumerate(ctx.needs_input_grad[1:]) if wanted]
        found = ctx.function.vjp(inputs, varied)(*inputs, *cotangents)
        return None, *map(dict(zip(varied, found, strict=True)).get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        # A vjp is linear in its cotangents, and its own vjp by them is the jvp. This spares the
        # running graph a forward mode within a forward mode, which torch refuses.
        with _torch.forward_mode_enabled():
            inputs = [*map(primal, ctx.saved_tensors)]
            varied = [i for i, x in enumerate(inputs) if x.is_floating_point() or x.is_complex()]
            both = [*inputs, *(result.zeros() for result in ctx.function.results)]
            jvp = ctx.function.vjp(inputs, varied).vjp(both, range(len(inputs), len(both)))
            return tuple(jvp(*both, *(tangents[index] for index in varied)))

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], function: Derivative, *inputs: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        results = [each._replace(shape=(info.batch_size, *each.shape)) for each in function.results]
        return tuple(function.then(("vmap", tuple(in_dims[1:])), results)(*inputs)), 0


def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    # These cannot have a tangent, and torch raises if asked for it.
    if tensor.layout != torch.strided or tensor.is_inference():
        return tensor, None
    # torch has only this level. It must be named, as a compiled graph leaves the default unset.
    return torch.autograd.forward_ad.unpack_dual(tensor, level=0)


def primal(tensor: Tensor) -> Tensor:
    return unpack_dual(tensor)[0]
