"""torch's private names, for all of devres but replicas and the simulator.

Checked on torch 2.11, 2.13, 2.14 and 2.16. A name that is read at import goes through `find`, with
a fallback that is slower or notices less, so that a new torch cannot break `import devres`. The
others are read where they are used, and can fail only the feature that needs them.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Function = TypeVar("Function", bound=Callable[..., Any])


def find(name: str, fallback: Any) -> Any:
    """What a dotted name means inside `torch`, or the fallback if this torch lacks it."""
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return fallback


# Modules

PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
FORWARD_PRE_HOOKS, FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
IS_REPLICA, FORMER_PARAMETERS = "_is_replica", "_former_parameters"
COMPILED_CALL = "_compiled_call_impl"
MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))


class ObservedModule(nn.Module):
    """A module that hears of `.to()` and its kin, which call only `_apply` on a child."""

    def _before_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._before_conversion(fn)
        return super()._apply(fn, recurse)


def is_replica(module: nn.Module) -> bool:
    return getattr(module, IS_REPLICA, False)


def derived_tensors(module: nn.Module) -> dict[str, Callable[[nn.Module], Tensor]]:
    """The attributes that `prune` and the older `weight_norm` and `spectral_norm` keep.

    A hook computes each from other tensors when the module is called, so it is outdated from an
    optimizer's step until the next call. The functions compute them anew.
    """
    found: dict[str, Callable[[nn.Module], Tensor]] = {}
    for hook in module._forward_pre_hooks.copy().values():
        if isinstance(hook, prune.BasePruningMethod):
            found[hook._tensor_name] = hook.apply_mask
        elif isinstance(hook, WeightNorm):
            found[hook.name] = hook.compute_weight
        elif isinstance(hook, SpectralNorm):
            found[hook.name] = lambda module, hook=hook: hook.compute_weight(module, False)  # type: ignore[misc]
    return found


def syncs_buffers(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """`broadcast_buffers` became `forward_sync_buffers` in torch 2.13."""
    attributes = vars(wrapper)
    return bool(attributes.get("forward_sync_buffers", attributes.get("broadcast_buffers", True)))


# Tensors

# The descriptor of a tensor's version. Without it, sources are always compared by content.
TENSOR_VERSION = find("Tensor._version", None)

# Whether `torch.vmap` or another transform of `torch.func` has wrapped a tensor.
is_transformed: Callable[[Tensor], bool] = find(
    "_C._functorch.is_functorch_wrapped_tensor",
    lambda tensor: torch.func.debug_unwrap(tensor, recurse=False) is not tensor,
)
_tracks_gradients = find("_C._functorch.is_gradtrackingtensor", lambda tensor: False)


def unwrap_gradient_tracking(tensor: Tensor) -> Tensor:
    while _tracks_gradients(tensor):
        tensor = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor


def redefines_operations(tensor: Tensor) -> bool:
    """True for DTensor, fake tensors and their like, whose memory is not their values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_placeholder(tensor: Tensor) -> bool:
    """Whether it stands for a real tensor while torch.export or torch.compile traces."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def stream_getter(device: torch.device) -> Callable[[int], Any]:
    """A C function from a device index to the current stream, or to its CUDA handle."""
    if device.type == "cuda":
        return find("_C._cuda_getCurrentRawStream", _current_cuda_handle)
    return find("_C._accelerator_getStream", torch.accelerator.current_stream)


def _current_cuda_handle(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# Modes, tracers and the profiler

is_jit_tracing: Callable[[], bool] = find("_C._is_tracing", lambda: False)
are_transforms_active: Callable[[], bool] = find(
    "_C._are_functorch_transforms_active", lambda: True
)
count_dispatch_modes: Callable[[], int] = find("_C._len_torch_dispatch_stack", lambda: 0)

_without_transforms = find(
    "_functorch.pyfunctorch.temporarily_clear_interpreter_stack", nullcontext
)
_without_dispatch_modes = find("utils._python_dispatch._disable_current_modes", nullcontext)


@contextmanager
def _autocast_off() -> Iterator[None]:
    accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
    with torch.autocast("cpu", enabled=False), torch.autocast(accelerator.type, enabled=False):
        yield


_without_autocast = find("_C._DisableAutocast", _autocast_off)


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspend autocast, `torch.func`, dispatch modes and the tracer, which no plan may see."""
    with ExitStack() as stack:
        if are_transforms_active():
            stack.enter_context(_without_transforms())
        if count_dispatch_modes():
            stack.enter_context(_without_dispatch_modes())
        if is_jit_tracing():
            stack.callback(torch._C._set_tracing_state, torch._C._get_tracing_state())
            torch._C._set_tracing_state(None)
        stack.enter_context(_without_autocast())
        yield


def never_compiled(function: Function) -> Function:
    """Keep torch.compile out of a function and all that it calls.

    `torch.compiler.disable` does the same, but takes a second to import.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    return function


# As `record_function`, which drops the GIL, and so aborts at exit in a daemon thread.
named_range: Callable[[str], AbstractContextManager[object]] = find(
    "_C._profiler._RecordFunctionFast", nullcontext
)


def version_of(tensor: Tensor) -> int:
    return tensor._version
