"""The private torch names that the core uses. Checked on torch 2.11, 2.13, 2.14 and 2.16."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])

# Names in a module's __dict__.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
IS_REPLICA, FORMER_PARAMETERS = "_is_replica", "_former_parameters"
COMPILED_CALL = "_compiled_call_impl"
MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))

TENSOR_VERSION = torch._C.TensorBase._version


class ObservedModule(nn.Module):
    """A module that hears of `.to()` and its kin, which call only `_apply` on a child."""

    def _before_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._before_conversion(fn)
        return super()._apply(fn, recurse)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def stream_getter(device: torch.device) -> Callable[[int], Any]:
    """A C function from a device index to the current stream, or to its CUDA handle."""
    if device.type == "cuda":
        return torch._C._cuda_getCurrentRawStream
    return torch._C._accelerator_getStream


def unwrap_gradient_tracking(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.vmap` or another transform of `torch.func` has wrapped it."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def redefines_operations(tensor: Tensor) -> bool:
    """True for DTensor, fake tensors and their like, whose memory is not their values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspend autocast, `torch.func` and dispatch modes, none of which a cached plan may see."""
    with ExitStack() as stack:
        if torch._C._are_functorch_transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C._DisableAutocast())
        yield


def never_compiled(function: Function) -> Function:
    """Keep torch.compile out of a function and all that it calls.

    `torch.compiler.disable` does the same, but takes a second to import.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def syncs_buffers(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """`broadcast_buffers` became `forward_sync_buffers` in torch 2.13."""
    attributes = vars(wrapper)
    return bool(attributes.get("forward_sync_buffers", attributes.get("broadcast_buffers", True)))


def named_range(name: str) -> AbstractContextManager[Any]:
    """As `record_function`, which drops the GIL, and so aborts at exit in a daemon thread."""
    return torch._C._profiler._RecordFunctionFast(name)
