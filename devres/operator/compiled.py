"""`apply` as torch.compile sees it.

Dynamo refuses an autograd function that has a forward-mode rule, and an operator alone would lose
its derivatives under torch.func. So Dynamo is told to leave this call whole, and the next stage
traces through it, rules and all, down to the operators. Telling it imports Dynamo, which takes
seconds, so this file is imported only from code that is being compiled.
"""

from typing import Any

import torch
from torch import Tensor

from devres.operator.calls import Call
from devres.operator.linear_map import LinearMap


@torch.compiler.allow_in_graph
def apply(
    kind: str,
    fields: list[Any],
    handle: Tensor | None,
    names: tuple[str, ...],
    adjoint: bool,
    x: Tensor,
    *tensors: Tensor,
) -> Tensor:
    shape, *settings = fields
    linear_map = LinearMap.by_name[kind](tuple(shape), *map(_literal, settings))
    return Call(linear_map, handle, names).apply(tensors, x, adjoint)


def _literal(value: object) -> object:
    """The graph is specialised on any setting that Dynamo has made symbolic."""
    if isinstance(value, tuple | list):
        return tuple(map(_literal, value))
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value
