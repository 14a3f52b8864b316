"""`normal` in every form as sums over a dense matrix, differentiable in all its tensors."""

import math

import torch

from tests.nufft.reference import dense


def dense_normal(
    x, points, shape, weights=None, maps=None, basis=None, sign=-1, fft_order=False, norm=None
):
    points, ndim = torch.atleast_2d(points), len(shape)
    count, x = points.shape[-1], x.cpu().cdouble().flatten(-ndim)
    x = x.unsqueeze(-2) if basis is None else x
    factors = torch.ones(1, count) if basis is None else basis
    weights = torch.ones(count) if weights is None else weights
    maps = torch.ones(1, *shape) if maps is None else maps
    factors, weights, maps = (each.cpu().cdouble() for each in (factors, weights, maps))

    def paired(tensor, core):
        leading = tensor.shape[:-core]
        return tensor.reshape(*leading, *[1] * (x.ndim - 2 - len(leading)), *tensor.shape[-core:])

    sets = [dense(each, shape, sign, fft_order) for each in points.reshape(-1, ndim, count)]
    matrix = paired(torch.stack(sets).reshape(*points.shape[:-2], count, -1), 2)
    maps = maps.flatten(-ndim)
    samples = torch.einsum("...kn,...cn,...mn,km->...cm", x, maps, matrix, factors)
    samples = samples * paired(weights, 1).unsqueeze(-2)
    conjugates = factors.conj(), matrix.conj(), maps.conj()
    result = torch.einsum("...cm,km,...mn,...cn->...kn", samples, *conjugates).unflatten(-1, shape)
    return (result.squeeze(-ndim - 1) if basis is None else result) / (
        (norm and math.prod(shape)) or 1
    )
