"""What every backend must do. Each check takes a backend's name and a device that it serves.

@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(check):
    check("cufinufft", torch.device("cuda", 1))
"""

import contextlib
import itertools

import torch

from devres.nufft import Nufft, backends
from devres.nufft.backends import Spec
from tests.nufft.reference import (
    dense_type3,
    direct_adjoint,
    direct_forward,
    direct_normal,
    error,
    random_data,
    random_points,
)

SHAPES = [(1,), (2,), (17,), (64,), (9, 12), (1, 7), (16, 16), (5, 1, 6), (7, 8, 9)]
TOLERANCES = [
    (torch.complex64, 1e-2),
    (torch.complex64, 1e-4),
    (torch.complex128, 1e-6),
    (torch.complex128, 1e-9),
    (torch.complex128, 1e-12),
]
COUNT = 150


@contextlib.contextmanager
def library_plan(name, device, spec, points, targets=None):
    backend = backends.load(name)
    dtype = spec.dtype.to_real()
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        plan = backend(
            spec, points.to(device, dtype), None if targets is None else targets.to(device, dtype)
        )
        yield plan
        plan.close()


def run(execute, data, shape, device):
    out = torch.full(shape, torch.nan, dtype=data.dtype).to(device)
    on_device = data.to(device, copy=True)
    execute(on_device, out)
    assert torch.equal(on_device.cpu(), data), "the input was overwritten"
    return out


def plans_match_the_direct_sum(name, device):
    cases = itertools.product(SHAPES, TOLERANCES)
    conventions = itertools.cycle(itertools.product((-1, 1), (False, True)))
    for (shape, (dtype, eps)), (sign, fft_order) in zip(cases, conventions, strict=False):
        points = random_points(len(shape), COUNT, dtype=dtype.to_real())
        x, y = random_data(2, 3, *shape, dtype=dtype), random_data(2, 3, COUNT, dtype=dtype)
        forward = x, direct_forward(points, x, shape, sign, fft_order)
        adjoint = y, direct_adjoint(points, y, shape, sign, fft_order)
        for kind, own_sign, own, other in (2, sign, forward, adjoint), (1, -sign, adjoint, forward):
            spec = Spec(kind, shape, own_sign, eps, dtype, fft_order, batch=6, spare_nbytes=2**30)
            with library_plan(name, device, spec, points) as plan:
                assert plan.nbytes > 0
                result = run(plan.execute, own[0], own[1].shape, device)
                assert error(result, own[1]) < 2 * eps, spec
                if plan.two_way:
                    result = run(plan.execute_adjoint, other[0], other[1].shape, device)
                    assert error(result, other[1]) < 2 * eps, spec


def type3_plans_match_the_direct_sum(name, device):
    if not backends.load(name).has_type3:
        return
    for ndim, (dtype, eps), sign in itertools.product((1, 2, 3), TOLERANCES[1:4], (-1, 1)):
        points = random_points(ndim, COUNT, dtype=dtype.to_real()) + 1
        targets = random_points(ndim, 70, dtype=dtype.to_real(), reach=4, seed=5) - 2
        values = random_data(COUNT, dtype=dtype)
        expected = dense_type3(points, targets, sign) @ values.to(torch.complex128)
        spec = Spec(3, (8,) * ndim, sign, eps, dtype)
        with library_plan(name, device, spec, points, targets) as plan:
            assert error(run(plan.execute, values, (70,), device), expected) < 2 * eps, spec


def a_repointed_plan_follows_its_new_points(name, device):
    shape, x = (9, 12), random_data(9, 12)
    first, second = random_points(2, COUNT), random_points(2, COUNT, seed=7)
    spec = Spec(2, shape, -1, 1e-4, torch.complex64)
    with library_plan(name, device, spec, first) as plan:
        moved = plan.set_points(second.to(device))
        expected = direct_forward(second if moved else first, x, shape)
        assert error(run(plan.execute, x, (COUNT,), device), expected) < 2e-4


def the_module_matches_the_direct_sum_with_gradients(name, device):
    for shape, dtype, bound in (
        ((9, 12), torch.complex64, 2e-4),
        ((5, 4, 3), torch.complex128, 2e-9),
    ):
        op = Nufft(random_points(len(shape), COUNT, reach=9), shape, backend=name).to(device)
        x = random_data(2, *shape, dtype=dtype).to(device).requires_grad_()
        weights = random_points(COUNT).abs().to(device)
        maps = random_data(3, *shape, dtype=dtype).to(device)
        for inputs in (x,), (x, op.points):
            op.points.requires_grad_(len(inputs) == 2)
            ours = op.normal(x, weights=weights, maps=maps)
            theirs = direct_normal(op.points, x, shape, weights, maps)
            assert ours.device == device
            assert error(ours, theirs) < bound
            gradients = [
                torch.autograd.grad(y.abs().square().sum(), inputs) for y in (ours, theirs)
            ]
            assert max(map(error, *gradients)) < max(5 * bound, 1e-6)


CHECKS = [
    the_module_matches_the_direct_sum_with_gradients,
    plans_match_the_direct_sum,
    type3_plans_match_the_direct_sum,
    a_repointed_plan_follows_its_new_points,
]
