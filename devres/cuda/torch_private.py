"""Every private torch name that devres.cuda uses. Checked on torch 2.13 and 2.14."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def can_bypass_torch(x: Tensor) -> bool:
    """Whether `x` is just its memory, and nothing but reverse-mode autograd is watching.

    Tracers, dispatch modes, torch.func and forward mode would all miss a call made by pointer.
    """
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, nn.Parameter)
        and torch._C._has_storage(x)  # not so the gradients of `is_grads_batched`
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
    )
