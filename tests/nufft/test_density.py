"""Density compensation."""

import math

import pytest
import torch

from devres.nufft import Nufft
from tests.nufft.reference import dense, error, random_points, total


def direct_weights(points, shape, iterations):
    matrix = dense(points, shape)
    coupling = (matrix @ matrix.mH).abs().square() / math.prod(shape)
    weights = torch.ones(points.shape[-1], dtype=torch.float64)
    for _ in range(iterations):
        weights = weights / (coupling @ weights)
    return weights


@pytest.mark.parametrize("shape", [(9,), (8,), (6, 7), (5, 4, 3), (1, 4, 1)], ids=str)
@pytest.mark.parametrize("iterations", [1, 5])
def test_the_weights_are_those_of_the_dense_iteration(shape, iterations):
    points = random_points(2, len(shape), 70)
    op = Nufft(points, shape, sign=1, fft_order=True)
    expected = torch.stack([direct_weights(each, shape, iterations) for each in points])
    assert error(op.density_weights(iterations), expected) < 2e-4
    assert error(op.double().density_weights(iterations=iterations), expected) < 1e-8
    assert total(op, "plans") == 0


def test_density_weights_of_a_full_grid_invert_it():
    shape = (6, 9)
    axes = [2 * math.pi * (torch.arange(size) - size // 2) / size for size in shape]
    points = torch.cartesian_prod(*axes).T
    torch.testing.assert_close(
        Nufft(points, shape).density_weights(), torch.full((54,), 1 / 54), rtol=1e-3, atol=0
    )
    doubled = Nufft(points.repeat(1, 2), shape, norm="ortho").density_weights()
    torch.testing.assert_close(doubled, torch.full((108,), 0.5), rtol=1e-3, atol=0)


def test_density_weights_reconstruct_a_radial_scan(devices, backend):
    angles, radii = torch.arange(64) * math.pi / 64, torch.linspace(-math.pi, math.pi, 65)[:-1]
    points = (torch.stack([angles.cos(), angles.sin()])[..., None] * radii).flatten(1)
    axis = torch.linspace(-1, 1, 32)
    image = torch.exp(-8 * ((axis[:, None] - 0.2) ** 2 + axis**2) ** 2)
    op = Nufft(points, (32, 32), backend=backend).to(devices[1])
    weights = op.density_weights()
    assert (weights.device, weights.dtype) == (devices[1], torch.float32)
    assert (weights > 0).all()
    assert total(op, "plans") == 0
    assert error(op.adjoint(weights * op(image.to(devices[1]))), image) < 0.03


def test_density_weights_stay_positive_beside_a_dense_cluster():
    points = torch.cat([torch.zeros(100_000), torch.tensor([2.0, -1.0])])
    weights = Nufft(points, 16).density_weights()
    assert weights[:-2].sum().item() == pytest.approx(1 / 16, rel=0.05)
    assert weights[-2:].tolist() == pytest.approx([1 / 16] * 2, rel=0.05)
