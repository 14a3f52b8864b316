"""One network in two forms: with plans, and as plain tensor code to check it against."""

import numpy as np
import torch
from torch import nn

import devres
from devres.nufft import Nufft
from tests.parallel.pool_modules import Scale, ScalePlan

WIDTH = 6
STEPS = 3
TOLERANCE = {"rtol": 1e-6, "atol": 1e-7}


class Multiply(torch.autograd.Function):
    """x * factors, through a plan that is leased again in backward."""

    @staticmethod
    def forward(ctx, x, factors, lease):
        ctx.save_for_backward(x)
        ctx.lease = lease
        with lease as plan:
            return plan(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        with ctx.lease as plan:
            return plan(gradient), (gradient * x).sum(0), None


class OwnScale(devres.DeviceResource):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(random_factors())
        self.register_buffer("offset", random_factors())

    def build(self, device):
        return ScalePlan(self.gain + self.offset, device)


class Mix(devres.LinearOperator):
    """x + weights * (x shifted by one) in a host library, with learned weights."""

    arrays = "numpy"

    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.weights = nn.Parameter(random_factors() / 4)

    def build(self, device):
        return np.eye(WIDTH) + np.roll(np.diag(self.weights.numpy()), -1, axis=1)

    def matvec(self, plan, x):
        return plan @ x

    def rmatvec(self, plan, y):
        return plan.T @ y

    def derivative(self, x, weights):
        return weights * x.roll(1, -1)


class Planned(nn.Module):
    """Its plans come from parameters and buffers that are passed or owned, and from operators."""

    def __init__(self, source_check):
        super().__init__()
        self.gain = nn.Parameter(random_factors())
        self.register_buffer("mask", random_factors())
        self.passed, self.own, self.mix = Scale(), OwnScale(), Mix()
        self.passed.source_check = self.own.source_check = self.mix.source_check = source_check
        self.nufft = Nufft(random_factors()[None] * 3, WIDTH, source_check=source_check)

    def forward(self, x):
        x = Multiply.apply(x, self.gain, self.passed.use(x, self.gain))
        x = Multiply.apply(x, self.mask, self.passed.use(x, self.mask))
        x = Multiply.apply(x, self.own.gain, self.own.use(x))
        return self.nufft(self.mix(x)).real


class Plain(Planned):
    def forward(self, x):
        x = x * self.gain * self.mask * (self.own.gain + self.own.offset)
        x = x + self.mix.weights * x.roll(1, -1)
        modes = torch.arange(WIDTH, device=x.device) - WIDTH // 2
        return x @ torch.cos(modes[:, None] * self.nufft.points)


def random_factors():
    return torch.rand(WIDTH, dtype=torch.float64) / 2 + 0.5


def network(seed, form=Planned, source_check="content"):
    torch.manual_seed(seed)
    first, last = (nn.Linear(WIDTH, WIDTH, dtype=torch.float64) for _ in range(2))
    return nn.Sequential(first, form(source_check), nn.Tanh(), last)


def data():
    """A batch of eight for each step. Of two ranks, each takes every other row."""
    generator = torch.Generator().manual_seed(7)
    return torch.randn(STEPS, 8, WIDTH, dtype=torch.float64, generator=generator)


def loss_of(output):
    return output.square().mean()


def optimizer_for(model, fused=True):
    """Fused, because that changes parameters without changing their versions."""
    return torch.optim.SGD(model.parameters(), lr=0.3, fused=fused)


def train(model, batches, optimizer=None, backward=torch.Tensor.backward):
    optimizer = optimizer or optimizer_for(model)
    for batch in batches:
        optimizer.zero_grad()
        backward(loss_of(model(batch)))
        optimizer.step()
    return model


def assert_computes_like(model, reference, device="cpu"):
    x = data()[0]
    with torch.no_grad():
        torch.testing.assert_close(model(x.to(device)).cpu(), reference(x), **TOLERANCE)


def assert_trained_like_one_plain_process(model, device="cpu"):
    assert_computes_like(model, train(network(0, Plain), data()), device)


def resources_of(model):
    return [module for module in model.modules() if isinstance(module, devres.DeviceResource)]
