"""Gives the simulated device its operators: the CPU's kernels, recurrent cells and autocast."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devres.testing.simulation import _torch, library

# Their generic kernels would hand a custom device to operators that the CPU does not have.
_ALSO_ON_HOST = ("aten::copy_", "aten::convolution", "aten::convolution_backward")

# The commonly met part of CUDA's autocast policy. Other operators keep their inputs' types.
_LOW_PRECISION = (
    "addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d "
    "conv_transpose2d.input conv_transpose3d.input convolution einsum linear matmul mm mv prelu "
    "scaled_dot_product_attention"
)
_FULL_PRECISION = (
    "binary_cross_entropy_with_logits cumsum exp group_norm huber_loss l1_loss layer_norm log "
    "log_softmax.int mse_loss nll_loss nll_loss2d pow.Tensor_Scalar pow.Tensor_Tensor reciprocal "
    "rsqrt smooth_l1_loss softmax.int softplus sum sum.dim_IntList"
)

# Registrations last only as long as their Library does.
_libraries: list[torch.library.Library] = []


def install() -> None:
    # A generic kernel wins over a backend's fallback, so each CPU kernel is claimed by name.
    for name in {*_torch.operators_with_cpu_kernels(), *_ALSO_ON_HOST}:
        library.load().sim_run_on_host(*name.encode().split(b"::"))

    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, everything))
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        aten.impl(_torch.FUSED_LSTM_CELL, _lstm_cell, key)
        aten.impl(_torch.FUSED_GRU_CELL, _gru_cell, key)

    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_LOW_PRECISION, None), (_FULL_PRECISION, torch.float32)):
        for name in names.split():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(name, functools.partial(_autocast, operator, dtype), "AutocastPrivateUse1")


def _autocast(
    operator: Callable[..., Any], target: torch.dtype | None, /, *args: Any, **kwargs: Any
) -> object:
    def cast(value: Any) -> object:
        if isinstance(value, list):
            return [cast(element) for element in value]
        eligible = (
            isinstance(value, Tensor)
            and value.device.type == "sim"
            and value.is_floating_point()
            and value.dtype != torch.float64
        )
        return value.to(target or torch.get_autocast_dtype("sim")) if eligible else value

    with _torch.below_autocast():
        return operator(*map(cast, args), **kwargs)


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_keep + hidden_keep).sigmoid() * (hidden - new), hidden.new_empty(0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
