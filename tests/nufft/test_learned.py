"""Gradients of `normal` for points and weights, by correlation."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from devres.nufft import Nufft, learned
from devres.nufft.costs import Costs
from tests.nufft.reference import direct_normal, error, random_data, random_points


@pytest.fixture
def always_correlate(monkeypatch):
    monkeypatch.setattr(learned, "estimate", lambda *_: Costs(1, 0, 1, 0))


def is_correlated(result):
    return "Correlated" in result.grad_fn.name()


def inputs_for(shape, count):
    points = random_points(len(shape), count, dtype=torch.float64, reach=8)
    x, maps = (random_data(n, *shape, dtype=torch.complex128, seed=n) for n in (2, 3))
    return x, points, random_points(count, dtype=torch.float64, seed=4), maps


@pytest.mark.parametrize("shape", [(2,), (13,), (7, 10), (6, 1), (1, 7), (4, 5, 3)])
@pytest.mark.parametrize(("sign", "fft_order", "norm"), [(-1, False, None), (1, True, "ortho")])
@pytest.mark.parametrize("wanted", [(1,), (2,), (0, 1, 2, 3)])
def test_gradients_match_the_dense_matrix_and_keep_their_own_points(
    backend, always_correlate, shape, sign, fft_order, norm, wanted
):
    x, points, weights, maps = inputs = inputs_for(shape, 40)
    leaves = [inputs[index].requires_grad_() for index in wanted]
    op = Nufft(points, shape, sign=sign, fft_order=fft_order, norm=norm, backend=backend)
    ours = op.normal(x, weights=weights, maps=maps)
    assert maps.requires_grad or is_correlated(ours)
    theirs = direct_normal(points, x, shape, weights, maps, sign, fft_order)
    seed = random_data(*x.shape, dtype=x.dtype, seed=7).conj()
    expected = torch.autograd.grad(theirs / (x[0].numel() if norm else 1), leaves, seed)
    points.data.mul_(0.5)
    assert max(map(error, torch.autograd.grad(ours, leaves, seed), expected)) < 1e-8


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_gradcheck_and_gradgradcheck(always_correlate, shape):
    *inputs, maps = inputs_for(shape, 6)

    def function(x, points, weights):
        return Nufft(points.squeeze(0), shape, eps=1e-10).normal(x, weights=weights, maps=maps)

    inputs = [each.requires_grad_() for each in inputs]
    assert is_correlated(function(*inputs))
    torch.manual_seed(0)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(function, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


def test_many_coils_are_correlated_and_faint_outer_points_keep_their_accuracy(backend):
    shape, points = (64, 64), random_points(2, 6000)
    radius = torch.hypot(*torch.meshgrid(*[torch.fft.fftfreq(64)] * 2, indexing="ij"))
    window = torch.hann_window(64)[:, None] * torch.hann_window(64)
    x, seed = torch.fft.ifft2(random_data(2, *shape) / (1 + (radius / 0.01) ** 2)) * window
    maps = random_data(16, 1, 1).expand(16, *shape)

    def gradient(dtype, eps):
        op = Nufft(points.clone().requires_grad_(), shape, eps=eps, backend=backend)
        result = op.normal(x.to(dtype), maps=maps)
        assert is_correlated(result) == (eps is None)
        assert not is_correlated(op.normal(x.to(dtype)))
        return torch.autograd.grad(result, op.points, seed.to(dtype))[0]

    ours, exact = gradient(torch.complex64, None), gradient(torch.complex128, 1e-12)
    outer = points.norm(dim=0) > 2.5
    assert exact[:, outer].abs().max() < 1e-4 * exact.abs().max()
    assert error(ours, exact) < 2e-4
    assert error(ours[:, outer], exact[:, outer]) < 1e-3


@pytest.mark.parametrize("wanted", [0, 1])
def test_points_that_miss_the_image_s_peak_keep_their_gradients(always_correlate, wanted):
    points, axis = random_points(2, 3000), torch.linspace(-1, 1, 64)
    points = points[:, points.norm(dim=0) > 0.5]
    image = torch.exp(-8 * (axis[:, None] ** 2 + axis**2))

    def gradient(dtype, eps):
        inputs = points.clone(), torch.ones(points.shape[1])
        leaf = inputs[wanted].requires_grad_()
        result = Nufft(inputs[0], (64, 64), eps=eps).normal(image.to(dtype), weights=inputs[1])
        assert is_correlated(result) == (eps is None)
        return torch.autograd.grad(result, leaf, image.to(dtype))[0]

    assert error(gradient(torch.complex64, None), gradient(torch.complex128, 1e-12)) < 2e-4
