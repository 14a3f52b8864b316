"""A replica's tensors, and complex batches, behave as those of the model alone."""

import collections

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import devres
from tests.parallel.replica_support import (
    Calls,
    assert_matches_model_alone,
    batch,
    detached_replicas,
)

Pair = collections.namedtuple("Pair", "image mask")


def parameter(*shape, dtype=torch.float64):
    return nn.Parameter(torch.randn(shape, dtype=dtype))


def complex_batch(device, *shape):
    return torch.randn(shape or (7, 3), dtype=torch.complex128).to(device)


class Weights(nn.ParameterList):
    def product(self):
        return self[0] * self[1]


@pytest.mark.parametrize("container", [nn.ParameterList, Weights])
def test_a_slice_of_a_parameter_list_keeps_its_gradients(container, devices):
    model = Calls(lambda self, x: x * Weights.product(self.weights[:-1]) + self.weights[-1])
    model.weights = container([parameter(3) for _ in range(3)])
    assert_matches_model_alone(model.to(devices[0]), batch(devices[0]))
    assert isinstance(devres.replicate(model, devices)[1].weights, container)


def test_merged_parameter_dicts_keep_their_gradients(devices):
    model = Calls(lambda self, x: x * sum((self.first | self.second).values()))
    model.first = nn.ParameterDict({"a": parameter(3)})
    model.second = nn.ParameterDict({"b": parameter(3)})
    assert_matches_model_alone(model.to(devices[0]), batch(devices[0]))


def test_attributes_of_parameters_reach_the_replicas(devices):
    def scaled(self, x):
        weight = self.layer.weight
        return self.layer(x) * getattr(weight, "scale", 1.0) + weight.partner

    model = Calls(scaled).to(devices[0])
    model.layer.weight.scale, model.layer.weight.partner = 3.0, model.layer.bias
    x = batch(devices[0])
    assert_matches_model_alone(model, x)
    with devres.Pool(model, devices[1:], output_device=devices[0]) as pool:
        torch.testing.assert_close(list(pool.map([x])), [model(x)])


def test_forward_may_update_a_frozen_parameter(devices):
    def counting(self, x):
        self.calls += 1
        return x

    model = Calls(counting)
    model.calls = nn.Parameter(torch.zeros(()), requires_grad=False)
    devres.DataParallel(model.to(devices[0]))(batch(devices[0]))
    assert model.calls == 1
    (replica,) = detached_replicas(model, ["cpu"])
    replica(None)
    assert (replica.calls.item(), model.calls.item()) == (2, 1)


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: self.layer(x),
        lambda self, x: self.other(checkpoint(self.layer, x, use_reentrant=True)),
    ],
    ids=["unused", "checkpointed"],
)
def test_gradient_hooks_see_only_gradients(body, devices):
    model = Calls(body)
    model.other = nn.Linear(3, 3, dtype=torch.float64)
    for layer in model.to(devices[0]).children():
        layer.weight.register_hook(lambda gradient: gradient.tril())
    assert_matches_model_alone(model, batch(devices[0]))


@pytest.mark.parametrize("size", [3, 9001])
def test_pairs_of_reals_can_be_viewed_as_complex(size, devices):
    model = Calls(lambda self, x: x * torch.view_as_complex(self.pairs)[:3] + self.odd[:3])
    model.odd, model.pairs = parameter(size), parameter(size, 2)
    x = batch(devices[0])
    assert_matches_model_alone(model.to(devices[0]), x)
    torch.testing.assert_close(detached_replicas(model, devices[:1])[0](x), model(x))


def test_a_hook_may_file_its_results_by_module_call_after_call(devices):
    model, seen = nn.BatchNorm1d(3, dtype=torch.float64).to(devices[0]), {}
    model.register_forward_hook(lambda module, _, output: seen.update({module: output}))
    wrapper = devres.DataParallel(model)
    for calls in (1, 2, 3):
        wrapper(batch(devices[0]))
        assert len(seen) == 4 * calls


@pytest.mark.parametrize(
    "body",
    [lambda self, x: x.conj() * self.gain, lambda self, x: (x * self.gain).conj()],
    ids=["input", "output"],
)
def test_lazy_conjugates_are_split_and_joined(body, devices):
    model = Calls(body)
    model.gain = parameter(3, dtype=torch.complex128)
    model.to(devices[0])
    x, target = complex_batch(devices[0]).requires_grad_(), complex_batch(devices[0])
    results = []
    for run in (model, devres.DataParallel(model)):
        output = run(x.conj())
        loss = (output.conj() * target).real.sum()
        results.append((output, torch.autograd.grad(loss, [x, model.gain])))
    torch.testing.assert_close(*results)


def test_a_negative_dim_counts_the_axes_of_a_complex_tensor(devices):
    model = Calls(lambda self, x: x.cumsum(-1)).to(devices[0])
    wrapper = devres.DataParallel(model, dim=-2)
    assert_matches_model_alone(model, complex_batch(devices[0], 8, 4), wrapper)


def test_complex_tensors_inside_containers(devices):
    def body(self, x, extra):
        return {"pair": Pair(x.image.conj() * extra[1], x.mask), "rest": [extra[0], None]}

    model, z = Calls(body).to(devices[0]), complex_batch(devices[0], 3, 3)
    x, extra = Pair(z, z.real), [z.conj(), 2]
    result = devres.DataParallel(model)(x, extra=extra)
    torch.testing.assert_close(result, model(x, extra=extra))
    assert type(result["pair"]) is Pair


def test_complex_scalars_are_stacked(devices):
    model, z = Calls(lambda self, x: x.sum().conj()).to(devices[0]), complex_batch(devices[0], 4, 3)
    with pytest.warns(UserWarning, match="scalars"):
        torch.testing.assert_close(devres.DataParallel(model)(z), z.sum(1).conj())
