"""The direct Fourier sums, in double precision, and inputs to try them on."""

import math

import torch

import devres


def dense(points, shape, sign=-1, fft_order=False):
    """The (M, prod(shape)) matrix of a type 2 transform, differentiable in the points."""
    axes = [torch.arange(n, dtype=torch.float64) - n // 2 for n in shape]
    if fft_order:
        axes = [torch.fft.ifftshift(axis) for axis in axes]
    modes = torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)
    return dense_type3(modes, points, sign)


def dense_type3(points, targets, sign=1):
    return torch.exp(sign * 1j * (targets.cpu().double().T @ points.cpu().double()))


def direct_forward(points, x, shape, sign=-1, fft_order=False):
    flat = x.cpu().to(torch.complex128).flatten(-len(shape))
    return flat @ dense(points, shape, sign, fft_order).T


def direct_adjoint(points, y, shape, sign=-1, fft_order=False):
    matrix = dense(points, shape, sign, fft_order)
    return (y.cpu().to(torch.complex128) @ matrix.conj()).unflatten(-1, shape)


def direct_normal(points, x, shape, weights=None, maps=None, sign=-1, fft_order=False):
    coil_axis = -len(shape) - 1
    coils = x.cpu().to(torch.complex128).unsqueeze(coil_axis)
    maps = torch.ones(1, *shape) if maps is None else maps.cpu()
    samples = direct_forward(points, coils * maps, shape, sign, fft_order)
    if weights is not None:
        samples = samples * weights.cpu()
    return (direct_adjoint(points, samples, shape, sign, fft_order) * maps.conj()).sum(coil_axis)


def error(result, expected):
    assert result.shape == expected.shape
    result, expected = result.detach().cpu(), expected.detach().cpu()
    return float(torch.linalg.vector_norm(result - expected) / torch.linalg.vector_norm(expected))


def random_points(*shape, dtype=torch.float32, reach=math.pi, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return ((2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1) * reach).to(dtype)


def radial(spokes, samples):
    angles = torch.arange(spokes) * math.pi / spokes
    radii = torch.linspace(-math.pi, math.pi, samples + 1)[:-1]
    return (torch.stack([angles.cos(), angles.sin()])[..., None] * radii).flatten(1)


def random_data(*shape, dtype=torch.complex64, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def total(module, field, kind=None):
    """The sum of one registry column over the resources within `module`, or those of one class."""
    own = set(module.modules())
    return sum(
        getattr(record, field)
        for record in devres.registry.stats()
        if record.resource in own and kind in (None, type(record.resource).__name__)
    )
