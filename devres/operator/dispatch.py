"""Where calls arrive: from Python through `apply`, and from a running graph through the kernels."""

import ast
import functools

import torch
from torch import Tensor

from devres import _torch
from devres.operator import graphs, handles
from devres.operator.calls import Call, can_run, needs_derivative
from devres.operator.handles import PlanOwner
from devres.operator.linear_map import LinearMap, Tensors


def apply(
    linear_map: LinearMap, owner: PlanOwner | None, x: Tensor, tensors: Tensors, adjoint: bool
) -> Tensor:
    """A x or Aᴴ x, differentiable in `x` and `tensors`, under any transform or tracer.

    The caller has checked the shapes, and given `x` the dtype of the result.
    """
    if torch.compiler.is_dynamo_compiling():
        from devres.operator import compiled

        kind = type(linear_map)
        fields = [getattr(linear_map, field) for field in kind.__match_args__]
        handle = None if owner is None else getattr(owner, handles.HANDLE)
        names, values = tuple(tensors), tensors.values()
        return compiled.apply(kind.__name__, fields, handle, names, adjoint, x, *values)
    if _torch.are_ordinary(x, tensors.values()):
        holder = linear_map.default_owner() if owner is None else owner
        frozen = linear_map.freeze(holder, x, tensors, adjoint, False)
        if not linear_map.unfrozen:
            return frozen.compute(x, adjoint)
        unfrozen = {name: tensors[name] for name in linear_map.unfrozen if name in tensors}
        return frozen.compute(x, adjoint, **unfrozen)
    return Call(linear_map, owner, tuple(tensors)).apply(tuple(tensors.values()), x, adjoint)


def _find_call(handle: Tensor | None, description: str, shape: list[int]) -> Call:
    found = handles.find(handle)
    if description:
        linear_map, names = graphs.read(description, tuple(shape))
        return Call(linear_map, found, names)
    if not isinstance(found, Call):
        raise RuntimeError(
            "devres: this graph holds the backward pass of a call whose forward pass is gone. "
            "Trace the forward pass into the same graph."
        )
    return found


@_torch.never_compiled
def _apply(
    x: Tensor,
    tensors: list[Tensor],
    handle: Tensor | None,
    description: str,
    shape: list[int],
    result_shape: list[int],
    adjoint: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    call = _find_call(handle, description, shape)
    call.for_backward |= for_backward
    with _torch.outside_kernel():
        result = call.run(x, tensors, adjoint)
    return result, handles.token_for(call) if for_backward else handles.no_handle()


def _apply_with_autograd(
    x: Tensor,
    tensors: list[Tensor],
    handle: Tensor | None,
    description: str,
    shape: list[int],
    result_shape: list[int],
    adjoint: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    """A graph from torch.export or torch.jit.trace holds the bare operator, and may be trained."""
    if not any(map(needs_derivative, (x, *tensors))):
        with _torch.below_autograd():
            return torch.ops.devres.apply(
                x, tensors, handle, description, shape, result_shape, adjoint, for_backward
            )
    if can_run(x, tensors):
        call = _find_call(handle, description, shape)
    else:  # another tracer is at work, so the handle has no value and the shape may be symbolic
        linear_map, names = graphs.read.__wrapped__(description, tuple(shape))
        call = Call(linear_map, handle, names)
    return call.with_autograd(tensors, x, adjoint), handles.no_handle()


@_torch.never_compiled
def _derive(
    inputs: list[Tensor],
    like: list[Tensor],
    handle: Tensor | None,
    description: str,
    shape: list[int],
    steps: str,
) -> list[Tensor]:
    rule, *transforms = ast.literal_eval(steps)
    call = _find_call(handle, description, shape)
    function: graphs.Function = functools.partial(call.run_rule, *rule)
    for step in transforms:
        function = graphs.transformed(function, step)
    with _torch.outside_kernel():
        results = function(*(each.detach() for each in inputs))
        pairs = zip(like, results, strict=True)
        return [each.new_empty(each.shape).copy_(result) for each, result in pairs]


graphs.library.impl("apply", _apply, "CompositeExplicitAutograd")
graphs.library.impl("apply", _apply_with_autograd, "Autograd")
graphs.library.impl("derive", _derive, "CompositeExplicitAutograd")
