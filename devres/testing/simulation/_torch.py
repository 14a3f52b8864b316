"""Every private torch name that the simulator uses. Checked on torch 2.11, 2.13, 2.14, 2.16."""

import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

CXX_ABI_FLAG = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"

# The recurrent layers call these on every accelerator.
FUSED_LSTM_CELL = "_thnn_fused_lstm_cell"
FUSED_GRU_CELL = "_thnn_fused_gru_cell"


def custom_backend_name() -> str | None:
    """The name of the backend that holds torch's one slot for a custom device, if any does."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def register_device_module(name: str, module: types.ModuleType) -> None:
    # Without _lazy_init, torch 2.11 never counts the device as started, and skips synchronize().
    vars(module).update(_is_in_bad_fork=lambda: False, _lazy_init=lambda: None)
    torch._register_device_module(name, module)


def device_index(device: torch.device | str | int | None) -> int:
    """The index of a device, name or number; the current one where it has none."""
    return torch._utils._get_device_index(device, optional=True)


def operators_with_cpu_kernels() -> list[str]:
    """Qualified names of the operators to run on the host.

    They include every collective, which then reaches the process group's CPU backend, gloo.
    """
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return [
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith(("aten::", "c10d::"))
        and has_kernel(name, "CPU")
        and (name.startswith("c10d::") or not has_kernel(name, "PrivateUse1"))
        and not has_kernel(name, "CompositeImplicitAutograd")
    ]


def below_autocast() -> AbstractContextManager[object]:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
    return torch._C._ExcludeDispatchKeyGuard(keys)


def replace_cuda_transfers(
    broadcast: Callable[..., object], scatter: Callable[..., object], gather: Callable[..., object]
) -> None:
    vars(torch._C).update(_broadcast_coalesced=broadcast, _scatter=scatter, _gather=gather)


def copy_coalesced(
    tensors: Sequence[torch.Tensor], devices: Sequence[torch.device], buffer_size: int
) -> list[list[torch.Tensor]]:
    """Copies of the tensors for each device, made as views of a few flat buffers."""
    utils = torch._utils
    copies: list[list[torch.Tensor]] = [[] for _ in devices]
    for chunk in utils._take_tensors(tensors, buffer_size):
        flat = utils._flatten_dense_tensors(chunk).detach()
        for on_device, device in zip(copies, devices, strict=True):
            views = utils._unflatten_dense_tensors(flat.to(device, copy=True), chunk)
            on_device += [view.data for view in views]  # .data: a version counter each
    return [list(utils._reorder_tensors_as(on_device, tensors)) for on_device in copies]
