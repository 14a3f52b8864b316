"""Models and comparisons shared by the tests of replication."""

import gc
import types
from contextlib import contextmanager

import torch
from torch import nn

import devres
from devres.parallel.replicas.replication import Replication


def assert_matches_model_alone(model, x, wrapper=None, **kwargs):
    """Outputs and gradients on all devices equal those of the model run by itself."""
    wrapper = devres.DataParallel(model) if wrapper is None else wrapper
    results = []
    for run in (model, wrapper):
        model.zero_grad()
        given = x.detach().clone().requires_grad_(x.is_floating_point() or x.is_complex())
        output = run(given, **kwargs)
        weights = torch.linspace(1, 2, output.numel()).view(output.shape).to(output.device)
        (output.abs().square() * weights).sum().backward()
        results.append((output, given.grad, [p.grad for p in model.parameters()]))
    torch.testing.assert_close(results[1], results[0])


def detached_replicas(model, devices, cycles=None):
    """The replicas that a Pool makes."""
    return Replication(model, list(map(torch.device, devices)), cycles).private_copies()


@contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Holder(nn.Module):
    """Reaches its layer through `self.held`, by way of `fetch`."""

    def __init__(self, hold=lambda model: model.layer, fetch=lambda held: held):
        super().__init__()
        self.layer = nn.Linear(3, 3, dtype=torch.float64)
        self.fetch = fetch
        vars(self)["held"] = hold(self)

    def forward(self, x):
        return self.fetch(self.held)(x)


class Calls(nn.Module):
    """Runs `body(self, x)`."""

    def __init__(self, body):
        super().__init__()
        self.layer = nn.Linear(3, 3, dtype=torch.float64)
        self.body = body

    def forward(self, x, **kwargs):
        return self.body(self, x, **kwargs)


def with_replaced_forward(body):
    model = Calls(None)
    model.forward = types.MethodType(body, model)
    return model


class Node:
    def __init__(self, layer):
        self.layer, self.previous, self.next, self.output_trace = layer, [], [], None


class Graph(nn.Module):
    """A ladder: each node adds up the outputs of the two before it."""

    def __init__(self, size=4):
        super().__init__()
        self.layers = nn.ModuleDict(
            {f"n{i}": nn.Linear(3, 3, dtype=torch.float64) for i in range(size)}
        )
        nodes = [Node(layer) for layer in self.layers.values()]
        for index, node in enumerate(nodes):
            node.previous = nodes[max(0, index - 2) : index]
            node.next = nodes[index + 1 : index + 3]
        self.nodes = dict(zip(self.layers, nodes, strict=True))

    def forward(self, x):
        for node in self.nodes.values():
            inputs = [each.output_trace for each in node.previous] or [x]
            node.output_trace = node.layer(sum(inputs)).tanh()
        return node.output_trace


def batch(device, rows=8):
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, 3, dtype=torch.float64, generator=generator).to(device)
