"""Every private torch name that devres.nufft uses. Checked on torch 2.11, 2.13 and 2.16."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN_TYPES = (Tensor, nn.Parameter)
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_storage = torch._C._has_storage

is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)
are_transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_wrapped_by_transform: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
# The vmap behind `is_grads_batched=True` and `vectorize=True`, older than torch.vmap.
is_batched_by_old_vmap: Callable[[Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor


def is_intercepted() -> bool:
    """Whether a tracer, dispatch mode or torch.func transform needs to see each operation."""
    return bool(are_transforms_active() or _count_dispatch_modes() or is_jit_tracing())


def has_own_memory(tensor: Tensor) -> bool:
    """False for subclasses, the wrappers of either vmap, and autograd's symbolic zeros."""
    return type(tensor) in _PLAIN_TYPES and _has_storage(tensor) and not tensor._is_zerotensor()


def is_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


def forward_mode_enabled() -> AbstractContextManager[Any]:
    return forward_ad._set_fwd_grad_enabled(True)


def below_autograd() -> AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


def is_last_backward() -> bool:
    """Whether the running backward pass frees the graph."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_forward_mode() -> bool:
    """For eager code only: a compiled graph enters forward mode without telling Python."""
    return forward_ad._current_level >= 0


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which takes seconds to import."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def edit_count(tensor: Tensor) -> int | None:
    """None for an inference tensor, which keeps no count."""
    return None if tensor.is_inference() else tensor._version


Conversion = Callable[[Tensor], Tensor]


class AmendsConversions(nn.Module):
    """A module that has a say in what `.to()`, `.half()` and their like do to its tensors."""

    def _amend(self, convert: Conversion) -> Conversion:
        return convert

    def _before_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._before_loading(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Conversion, *args: Any, **kwargs: Any) -> Any:
        return super()._apply(self._amend(fn), *args, **kwargs)
