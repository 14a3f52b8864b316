"""How an exported graph records a user's operator, so that another process can make it again.

The record is a literal and not a pickle, so that loading a graph runs no code from the file.
"""

import ast
import functools
import sys
from typing import TypeAlias

import torch
from torch import Tensor, nn

from devres import _torch

# The class's module and name, the names of the parameters and of the buffers, the dtype, and the
# other attributes, with None for a tensor.
Record: TypeAlias = tuple[str, str, tuple[str, ...], tuple[str, ...], str, str]


def save(op: nn.Module) -> Record | None:
    """None if the class cannot be found by name, or its state is more than tensors and literals."""
    kind = type(op)
    if _find_class(kind.__module__, kind.__qualname__) is not kind or list(op.children()):
        return None
    state = {
        n: value for n, value in op.__getstate__().items() if n not in _torch.MODULE_BOOKKEEPING
    }
    settings = {n: None if isinstance(v, Tensor) else v for n, v in state.items() if n != "dtype"}
    try:
        if ast.literal_eval(repr(settings)) != settings:
            return None
    except (ValueError, SyntaxError):
        return None
    parameters = tuple(_torch.parameter_names(op))
    buffers = tuple(_torch.registered_names(op)[len(parameters) :])
    return kind.__module__, kind.__qualname__, parameters, buffers, str(op.dtype), repr(settings)


@functools.lru_cache(maxsize=64)
def restore(record: Record) -> nn.Module:
    """An operator whose tensors are None. Each call of the graph brings its own."""
    module, name, parameters, buffers, dtype, settings = record
    kind = _find_class(module, name)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module) and hasattr(kind, "matvec")):
        raise RuntimeError(
            f"This graph calls the operator {module}.{name}, which this process lacks. "
            f"Import {module}, with that class in it, before you run the graph."
        )
    op = kind.__new__(kind)
    state = {**vars(nn.Module()), **ast.literal_eval(settings)}
    op.__setstate__(state | {"dtype": getattr(torch, dtype.removeprefix("torch."), None)})
    for each in parameters:
        op.register_parameter(each, None)
    for each in buffers:
        op.register_buffer(each, None)
    return op


def _find_class(module: str, name: str) -> object:
    return functools.reduce(
        lambda found, part: getattr(found, part, None), name.split("."), sys.modules.get(module)
    )
