"""A `LinearOperator` under both DataParallels and under Pool."""

import pytest
import torch
from torch import nn

import devres
from tests.parallel.pool_modules import count_builds
from tests.parallel.replica_support import batch


class Matrix(devres.LinearOperator):
    def __init__(self, values):
        super().__init__((3,), (2,))
        self.values = nn.Parameter(values)

    def build(self, device):
        return self.values.numpy() if self.arrays == "numpy" else self.values

    def matvec(self, plan, x):
        return plan @ x

    def rmatvec(self, plan, y):
        return plan.T @ y

    def derivative(self, x, values):
        return x @ values.T


class HostMatrix(Matrix):
    arrays = "numpy"


class Normal(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def forward(self, x):
        return self.operator.adjoint(self.operator(x).sin())

    def expected(self, x):
        return (x @ self.operator.values.T).sin() @ self.operator.values


@pytest.fixture(params=[Matrix, HostMatrix])
def model(request, devices):
    return Normal(request.param(torch.randn(2, 3, dtype=torch.float64))).to(devices[0])


@pytest.mark.parametrize("wrap", [nn.DataParallel, devres.DataParallel])
def test_values_and_gradients_follow_training_steps(wrap, model, devices):
    wrapper, x, values = wrap(model), batch(devices[0]).requires_grad_(), model.operator.values
    for _ in range(3):
        outputs = wrapper(x), model.expected(x)
        gradients = [torch.autograd.grad(y.square().sum(), [x, values]) for y in outputs]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*gradients)
        values.data -= 0.01 * gradients[0][1]
    assert devres.check(model) == []


def test_a_pool_computes_with_the_plans_of_earlier_maps(model, devices):
    x = batch(devices[0])
    with devres.Pool(model, devices[1:2], output_device=devices[0]) as pool:
        for _ in range(3):
            torch.testing.assert_close(torch.stack(list(pool.map(x))), model.expected(x))
    assert count_builds(model.operator) == 1
