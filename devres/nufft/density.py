"""Density compensation by the fixed-point iteration of Pipe and Menon: w ← w / (C w).

Here C has the entries |(A Aᴴ)_jl|² / ∏N. Then C w = 1 says that w minimises the Frobenius norm
of AᴴWA - I, so the weights need no further scaling. C is applied as a pair of transforms on
the doubled grid with a triangular taper between them.
"""

import math

import torch
from torch import Tensor

from devres.nufft import entry, host
from devres.nufft.settings import Settings, check_points

_ITERATIONS = 20


def density_weights(owner: entry.Owner, doubled: Settings, points: Tensor) -> Tensor:
    check_points(points, len(doubled.shape))
    dtype = torch.promote_types(points.dtype, torch.float32)
    if points.is_cpu and not torch.compiler.is_compiling():
        host.require_memory(6 * math.prod(doubled.shape) * dtype.itemsize, "Density compensation")
    taper = torch.ones((), dtype=dtype, device=points.device)
    for size in doubled.shape:
        lags = torch.arange(size, dtype=dtype, device=points.device) - size // 2
        taper = taper.unsqueeze(-1) * (1 - lags.abs() / max(1, size // 2))
    diagonal = max(1, math.prod(size // 2 for size in doubled.shape))

    weights = points.new_ones((*points.shape[:-2], points.shape[-1]), dtype=dtype)
    for _ in range(_ITERATIONS):
        spread = entry.transform(owner, False, doubled, 1, "weights", weights, points)
        density = entry.transform(owner, False, doubled, 2, "weights", spread * taper, points).real
        # Beside a dense cluster, the transforms' error could make an isolated point's density
        # negative. Its own contribution is a true lower bound; half of it is never reached else.
        weights = weights / torch.maximum(density, weights * (diagonal / 2))
    return weights
