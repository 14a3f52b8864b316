"""torch's own kinds of module, and the tensors of a replica."""

import copy
import runpy
import threading
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.jit._script import script  # torch 2.16 no longer exports these two
from torch.jit._trace import trace
from torch.nn.utils import parametrizations, parametrize, prune

import devres
from devres.parallel.replicas import _torch
from tests.parallel.replica_support import (
    Calls,
    Graph,
    Holder,
    assert_matches_model_alone,
    batch,
    detached_replicas,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(jit|weight_norm).*deprecated")


class Recurrent(nn.Module):
    def __init__(self, cell=nn.LSTM):
        super().__init__()
        self.rnn = cell(3, 4, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0]


def cnn():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4).eval(), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2))


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


NETWORKS = {
    "cnn": (cnn, (3, 6, 6)),
    "lstm": (Recurrent, (5, 3)),
    "gru": (lambda: Recurrent(nn.GRU), (5, 3)),
    "transformer": (transformer, (5, 4)),
    "graph": (Graph, (3,)),
    "wide": (lambda: nn.Linear(100, 100), (100,)),
}


@pytest.mark.parametrize("rows", [8, 7, 5, 1])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_match_on_even_and_uneven_batches(name, rows, devices):
    make, shape = NETWORKS[name]
    torch.manual_seed(0)
    model = make().to(devices[0], torch.float64)
    assert_matches_model_alone(model, torch.randn(rows, *shape).to(devices[0], torch.float64))


def tied(model):
    model[2].weight = model[0].weight
    return model.append(model[0])


def on_first(change):
    def apply(model):
        change(model[0])
        return model

    return apply


def with_hook(model):
    model.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


VARIANTS = {
    "tied": tied,
    "weight_norm": on_first(parametrizations.weight_norm),
    "orthogonal": on_first(parametrizations.orthogonal),
    "hooked weight_norm": on_first(nn.utils.weight_norm),
    "pruned": on_first(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "frozen": on_first(lambda layer: layer.requires_grad_(False)),
    "scripted": script,
    "scripted child": lambda model: nn.Sequential(script(model), nn.Tanh()),
    "script method": lambda model: Holder(lambda m: script_method_of(m, model)),
    "traced": lambda model: trace(model, batch(model[0].weight.device)),
    "traced, then hooked": lambda model: with_hook(VARIANTS["traced"](model)),
    "fx": lambda model: with_hook(torch.fx.symbolic_trace(model)),
}


def script_method_of(holder, model):
    holder.layer = script(model)
    return holder.layer.forward


def small_network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).to(device, torch.float64)


@pytest.mark.parametrize("name", VARIANTS)
def test_special_modules_match(name, devices):
    assert_matches_model_alone(VARIANTS[name](small_network(devices[0])), batch(devices[0]))


def test_a_scripted_lstm_uses_its_replicas_weights(devices):
    model = script(Recurrent().to(devices[0], torch.float64))
    assert_matches_model_alone(model, batch(devices[0]).view(4, 2, 3))


def test_an_fx_graph_stays_with_its_module(devices):
    model = torch.fx.symbolic_trace(small_network(devices[0]))
    devres.replicate(model, devices)
    assert model.graph.owning_module is model


def test_cached_parametrizations_are_cached_per_replica(devices):
    def twice(self, x):
        with parametrize.cached():
            assert self.layer.weight is self.layer.weight
            return self.layer(self.layer(x))

    model = Calls(twice).to(devices[0])
    parametrizations.weight_norm(model.layer)
    x = batch(devices[0])
    assert_matches_model_alone(model, x)
    with parametrize.cached():
        torch.testing.assert_close(devres.DataParallel(model)(x), model(x))


@pytest.mark.parametrize("how", ["in place", "wrapped", "around the wrapper"])
def test_compiled_modules_match(how, devices):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(example_inputs[-1].device)
        return graph.forward

    torch.compiler.reset()
    model = Calls(lambda self, x: self.layer(x).sin()).to(devices[0])
    if how == "in place":
        model.compile(backend=backend)
    elif how == "wrapped":
        model = torch.compile(model, backend=backend)
    wrapper = devres.DataParallel(model)
    if how == "around the wrapper":
        wrapper = torch.compile(wrapper, backend=backend)
    for _ in range(2):
        assert_matches_model_alone(model, batch(devices[0]), wrapper)
    assert set(graphs) == (set() if how == "around the wrapper" else set(devices))


@pytest.mark.parametrize("compiled", ["module", "forward"])
def test_compiled_backward_functions_may_run_at_the_same_time(compiled, devices):
    all_in_backward = threading.Barrier(4)

    def waiting(graph, example_inputs):
        return make_boxed_func(lambda *args: (all_in_backward.wait(10), graph(*args))[1])

    torch.compiler.reset()
    model, x = Calls(lambda self, x: self.layer(x).sin()).to(devices[0]), batch(devices[0])
    expected = torch.autograd.grad(model(x).sum(), model.layer.weight)
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=waiting)
    if compiled == "module":
        model.compile(backend=backend)
    else:
        model.forward = torch.compile(model.forward, backend=backend)
    total = devres.DataParallel(model)(x).sum()
    torch.testing.assert_close(torch.autograd.grad(total, model.layer.weight), expected)


def test_a_lazy_module_is_refused_by_name(devices):
    model = nn.Sequential(nn.Tanh(), nn.LazyLinear(2, device=devices[0]))
    with pytest.raises(RuntimeError, match="uninitialized") as caught:
        devres.replicate(model, devices)
    assert "'1' (LazyLinear)" in caught.value.__notes__[0]


def test_a_modules_own_replication_is_respected(devices):
    class Scratch(Holder):
        def _replicate_for_data_parallel(self):
            replica = super()._replicate_for_data_parallel()
            replica.scratch = []
            replica.both = [replica, self.layer]
            return replica

    one, two = devres.replicate(Scratch(lambda m: [m.layer]).to(devices[0]), devices[:2])
    assert one.scratch is not two.scratch
    assert two.both == [two, two.layer]
    assert two.held == [two.layer]


def test_a_module_that_returns_itself_as_replica_is_refused(devices):
    class Selfish(nn.Linear):
        def _replicate_for_data_parallel(self):
            return self

    with pytest.raises(TypeError, match=r"'0' \(Selfish\).*returns the original"):
        devres.replicate(nn.Sequential(Selfish(2, 2)).to(devices[0]), devices)


def test_a_modules_slots_are_carried_over(devices):
    class Slots(nn.Linear):
        __slots__ = ("gain", "links")

    model = Slots(2, 2).to(devices[0])
    model.gain, model.links = 3, [model.weight]
    replica = devres.replicate(model, devices)[1]
    assert replica.gain == 3
    assert replica.links[0] is replica.weight


def test_replicas_list_their_parameters(devices):
    def penalised(self, x):
        return self.layer(x) + sum(p.square().sum() for p in self.parameters())

    assert_matches_model_alone(Calls(penalised).to(devices[0]), batch(devices[0]))


def test_forward_may_swap_or_remove_parameters(devices):
    def adapted(self, x):
        doubled = {name: 2 * value for name, value in self.layer.named_parameters()}
        y = self.layer(torch.func.functional_call(self.layer, doubled, (x,)))
        bias, self.layer.bias = self.layer.bias, None
        y = self.layer(y)
        self.layer._parameters["bias"] = bias
        return y

    assert_matches_model_alone(Calls(adapted).to(devices[0]), batch(devices[0]))


def test_forward_may_move_a_layer_to_where_it_already_is(devices):
    model = Calls(lambda self, x: self.layer.to(x.device)(x)).to(devices[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")
        assert_matches_model_alone(model, batch(devices[0]))


def test_an_unused_parameter_gets_no_gradient(devices):
    model = Holder()
    model.unused = nn.Parameter(torch.ones(2))
    assert_matches_model_alone(model.to(devices[0]), batch(devices[0]))
    assert model.unused.grad is None


def test_a_parameter_that_only_some_replicas_use(devices):
    def gated(self, x):
        return self.layer(x) * (x[:, :1] > 0) if (x[:, 0] > 0).any() else x * 0

    x = batch(devices[0]).abs()
    x[:4] *= -1
    assert_matches_model_alone(Calls(gated).to(devices[0]), x)


@pytest.mark.parametrize("size", [3, 9001])
def test_complex_parameters_beside_real_ones(size, devices):
    model = Calls(lambda self, x: x * self.gain[:3] * self.phase[:3].conj() + self.offset[:3])
    model.gain = nn.Parameter(torch.randn(size, dtype=torch.float64))
    model.phase = nn.Parameter(torch.randn(size, dtype=torch.complex128))
    model.register_buffer("offset", torch.randn(size, dtype=torch.complex128).conj())
    assert_matches_model_alone(model.to(devices[0]), batch(devices[0]))


def test_second_derivatives(devices):
    model, x = small_network(devices[0]), batch(devices[0])
    results = []
    for run in (model, devres.DataParallel(model)):
        first = torch.autograd.grad(run(x).square().sum(), model[0].weight, create_graph=True)
        results.append(torch.autograd.grad(first[0].square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results)


def assorted(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(100, 100, bias=False))
    model.register_buffer("empty", torch.ones(0, 3))
    model.register_buffer("flags", torch.tensor([True, False]))
    model.register_buffer("transposed", torch.randn(2, 3).T)
    model.register_buffer("none", None)
    return model.to(device)


@pytest.mark.parametrize("detach", [False, True])
def test_every_tensor_arrives(detach, devices):
    model = assorted(devices[0])
    for replica, device in zip(devres.replicate(model, devices, detach), devices, strict=True):
        torch.testing.assert_close(replica.state_dict(), model.state_dict(), check_device=False)
        assert {tensor.device for tensor in replica.state_dict().values()} == {device}
        assert replica[0].weight.requires_grad is not detach
        assert replica._is_replica


def test_the_first_replica_updates_running_statistics_as_in_torch(devices):
    ours = nn.BatchNorm1d(3).to(devices[0], torch.float64)
    theirs = copy.deepcopy(ours)
    devres.DataParallel(ours)(batch(devices[0])).sum().backward()
    nn.DataParallel(theirs)(batch(devices[0]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert ours.num_batches_tracked == 1


def test_detached_replicas_own_their_tensors_anywhere(devices):
    model = assorted("cpu")
    model[0].to(devices[1])
    model.links = [model[0]]
    before = copy.deepcopy(model.state_dict())
    targets = [torch.device("cpu"), torch.device("cpu"), devices[1]]
    for replica, device in zip(detached_replicas(model, targets), targets, strict=True):
        torch.testing.assert_close(replica.state_dict(), before, check_device=False)
        assert replica.links == [replica[0]]
        for tensor in (*replica.parameters(), *replica.buffers()):
            assert (tensor.device, tensor.requires_grad) == (device, False)
            tensor.zero_()
    torch.testing.assert_close(model.state_dict(), before)


def test_bad_arguments_are_named(devices):
    model = nn.Sequential(nn.Linear(2, 2).to(devices[0]), nn.Linear(2, 2))
    assert devres.replicate(model, []) == []
    with pytest.raises(RuntimeError, match=r"on device: cpu. That is '1.weight'"):
        devres.replicate(model, devices)
    with pytest.raises(ValueError, match=r"devres\.Pool"):
        devres.replicate(model, ["cpu"])
    with pytest.raises(TypeError, match="not list"):
        devres.replicate([model], devices)


@pytest.mark.parametrize(
    ("owner", "name"), [(torch._C, "ScriptMethod"), (nn.Module, "_replicate_for_data_parallel")]
)
def test_importing_needs_none_of_torchs_private_names(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    assert not runpy.run_path(_torch.__file__)["replicates_itself"](nn.Tanh())
