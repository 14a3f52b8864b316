"""Whole jobs on a simulated device with the limits of Apple's MPS. The points are in float64."""

import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import devres
from devres.core import devices as core_devices
from devres.nufft import Nufft, type1, type2
from tests.nufft.reference import direct_adjoint, direct_forward, direct_normal, error, random_data
from tests.support import ROOT, run_python

SHAPE = (9, 12)
POINTS = torch.from_numpy(np.random.default_rng(0).uniform(-np.pi, np.pi, (2, 200)))


def test_the_limits_are_found_by_asking_the_device(mps, devices):
    for ask in core_devices.has_float64, core_devices.has_streams:
        assert ask(devices[0]) and not ask(mps)


@pytest.mark.parametrize("shareable", [False, True])
def test_a_resource_follows_edits_and_is_destroyed(mps, shareable, caplog):
    destroyed = []
    doubled = devres.resource(lambda _, s: 2 * s, destroy=destroyed.append, shareable=shareable)
    source = torch.ones(4, device=mps)
    for value in 1, 1, 3:
        source.data.fill_(value)
        with doubled.use(mps, source) as plan:
            assert plan.device == mps and plan.tolist() == [2 * value] * 4
    doubled.clear()
    assert len(destroyed) == 2 and not caplog.records


def test_a_host_library_may_keep_double_precision(mps):
    class Weighted(devres.LinearOperator):
        arrays = "numpy"

        def __init__(self):
            super().__init__(4, 4)
            self.weights = np.arange(4.0)

        def build(self, device):
            return self.weights

        def matvec(self, plan, x):
            return plan * x

        rmatvec = matvec

    x = torch.ones(2, 4, device=mps, requires_grad=True)
    Weighted().to(mps)(x).square().sum().backward()
    assert x.grad.tolist() == [[0, 2, 8, 18]] * 2


@pytest.mark.parametrize("backend", ["auto", "finufft"])
@pytest.mark.parametrize("moved", [False, True])
def test_a_nufft_stays_right(mps, backend, moved):
    op = Nufft(POINTS.numpy(), SHAPE, backend=backend)
    op = op.to(mps) if moved else op
    x, y, maps = random_data(*SHAPE), random_data(200), random_data(3, *SHAPE)
    assert op(x.to(mps)).device == mps
    assert error(op(x.to(mps)), direct_forward(POINTS, x, SHAPE)) < 2e-4
    assert error(op.adjoint(y.to(mps)), direct_adjoint(POINTS, y, SHAPE)) < 2e-4
    weights = op.density_weights().float().to(mps)
    for method in "toeplitz", "transforms":
        result = op.normal(x.to(mps), weights=weights, maps=maps.to(mps), method=method)
        assert error(result, direct_normal(POINTS, x, SHAPE, weights, maps)) < 4e-4


def test_the_functions_take_points_from_the_host(mps):
    x, y = random_data(*SHAPE), random_data(200)
    assert error(type2(POINTS, x.to(mps)), direct_forward(POINTS, x, SHAPE)) < 2e-4
    assert error(type1(POINTS, y.to(mps), SHAPE), direct_adjoint(POINTS, y, SHAPE)) < 2e-4


@pytest.mark.parametrize("moved", [False, True])
def test_points_are_learned(mps, moved):
    x, points = random_data(*SHAPE), POINTS.clone().requires_grad_()
    op = Nufft(torch.nn.Parameter(POINTS.clone()), SHAPE)
    op = op.to(mps) if moved else op
    (op(x.to(mps)).abs().sum() + op.normal(x.to(mps)).abs().sum() / 100).backward()
    expected = direct_forward(points, x, SHAPE), direct_normal(points, x, SHAPE)
    (expected[0].abs().sum() + expected[1].abs().sum() / 100).backward()
    assert error(op.points.grad, points.grad) < 1e-3


@pytest.mark.parametrize("stays", [False, True])
def test_a_pool_runs_a_nufft(mps, stays):
    batches, output = random_data(6, 2, *SHAPE), mps if stays else torch.device("cpu")
    with devres.Pool(Nufft(POINTS, SHAPE), [mps, mps], output_device=output) as pool:
        results = torch.stack(list(pool.map(batches.to(output))))
    assert results.device == output
    assert error(results, direct_forward(POINTS, batches, SHAPE)) < 2e-4


def test_an_fft_equals_torchs(mps):
    x = random_data(2, *SHAPE)
    assert_close(devres.cuda.FFT(SHAPE)(x.to(mps)).cpu(), torch.fft.fft2(x))


def test_the_demo_and_check_resource_run_where_it_is_the_only_accelerator(tmp_path):
    result = run_python(
        f"""
        import sys, torch, devres
        from devres.testing.simulation.probes import like_mps

        sys.path.insert(0, {str(ROOT / "examples")!r})
        import demo

        with like_mps(*devres.testing.simulate(1)):
            window = devres.resource(lambda device, weights: 2 * weights)
            devres.testing.check_resource(window, lambda plan, _: plan + 1, torch.ones(4))
            demo.main(["--size", "48", "--frames", "2"])
            assert torch.accelerator.device_count() == 1
        """,
        cwd=tmp_path,
    )
    errors = re.search(r"truth: ([\d.]+)% \(adjoint alone.*?([\d.]+)%", result.stdout)
    assert "Devices: sim:0" in result.stdout and float(errors[1]) < float(errors[2]) / 2
