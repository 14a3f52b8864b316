"""The wrapper: edits, attributes, threads, errors and copies."""

import contextvars
import copy
import io
import pickle
import signal
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import devres
from tests.parallel.replica_support import (
    Calls,
    Graph,
    Holder,
    assert_matches_model_alone,
    batch,
    with_replaced_forward,
    without_collector,
)
from tests.support import run_together

PATIENCE = 30


def observed(observe, device):
    """A wrapper, and the dict in which each replica notes `observe(x)` under its device."""
    notes = {}

    def body(self, x):
        notes[x.device] = observe(x)
        return self.layer(x)

    return devres.DataParallel(Calls(body).to(device)), notes


def test_a_replaced_forward_fails_on_torchs_wrapper_and_works_here(devices):
    model = with_replaced_forward(lambda self, x: self.layer(x).sin()).to(devices[0])
    with pytest.raises(RuntimeError, match="same device"):
        nn.DataParallel(model)(batch(devices[0]))
    assert_matches_model_alone(model, batch(devices[0]))


def test_each_replica_writes_its_own_traces(devices):
    model, barrier = Graph().to(devices[0]), threading.Barrier(4)
    expected = model(batch(devices[0]))
    trace = model.nodes["n0"].output_trace
    for layer in model.layers.values():
        layer.register_forward_hook(lambda _, __, output: (barrier.wait(PATIENCE), output)[1])
    torch.testing.assert_close(devres.DataParallel(model)(batch(devices[0])), expected)
    assert model.nodes["n0"].output_trace is trace


def test_edits_reach_the_next_call(devices):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3)).to(devices[0], torch.float64)
    wrapper, x = devres.DataParallel(model), batch(devices[0])
    edits = [
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[0].weight, "data", model[0].weight.data.flip(0)),
        lambda: model.__setitem__(1, nn.Linear(4, 2).to(devices[0], torch.float64)),
        lambda: model[0].weight.requires_grad_(False),
        lambda: model[0].weight.requires_grad_(True),
        lambda: model[1].register_forward_hook(lambda _, __, y: y * model[0].bias[0]),
        lambda: model.append(nn.Dropout()).eval(),
        lambda: setattr(model, "forward", model[0].forward),
        lambda: delattr(model, "forward"),
    ]
    assert_matches_model_alone(model, x, wrapper)
    for edit in edits:
        edit()
        assert_matches_model_alone(model, x, wrapper)


@pytest.mark.parametrize("size", [1, 100_000])
@pytest.mark.parametrize("edit", ["append", "assign", "assign within a row"])
def test_a_list_that_gains_its_first_reference(edit, size, devices):
    model = Calls(lambda self, x: self.layer(x) * self.table[-1][-1] * self.plain[-1])
    model.gain = nn.Parameter(torch.ones((), dtype=torch.float64))
    model.plain, model.table = [1.0] * size, [[1.0] for _ in range(size)]
    wrapper = devres.DataParallel(model.to(devices[0]))
    assert_matches_model_alone(model, batch(devices[0]), wrapper)
    # The parameter even equals the number that it replaces.
    if edit == "append":
        model.plain.append(model.gain)
    elif edit == "assign":
        model.plain[-1] = model.gain
    else:
        model.table[-1][-1] = model.gain
    assert_matches_model_alone(model, batch(devices[0]), wrapper)
    assert model.gain.grad is not None


def test_it_is_a_drop_in(devices):
    model = Holder(lambda m: None).to(devices[0])
    ours, theirs = devres.DataParallel(model), nn.DataParallel(model)
    assert isinstance(ours, nn.DataParallel)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("device_ids", [[2], [3, 1], [1, 1, 0]])
def test_devices_dim_and_nested_outputs(device_ids, devices):
    home = devices[device_ids[0]]
    model = Calls(lambda self, x, gain: {"y": (self.layer(x) * gain, None)}).to(home)
    wrapper = devres.DataParallel(model, device_ids, output_device=devices[0], dim=1)
    x = batch(home, rows=12).view(2, 6, 3)
    y, nothing = wrapper(x.cpu(), gain=2)["y"]
    torch.testing.assert_close(y, model(x, gain=2)["y"][0], check_device=False)
    assert nothing is None
    assert y.device == (devices[0] if len(device_ids) > 1 else home)


@pytest.mark.parametrize("rows", [1, 2, 5, 6])
def test_a_short_batch_with_other_arguments(rows, devices):
    model = Calls(lambda self, x, gain: self.layer(x) * gain).to(devices[0])
    assert_matches_model_alone(model, batch(devices[0], rows), gain=3)


def test_tensors_that_split_differently_are_refused(devices):
    wrapper = devres.DataParallel(Calls(lambda self, x, mask: x * mask).to(devices[0]))
    with pytest.raises(ValueError, match=r"sizes \[1, 8\]"):
        wrapper(batch(devices[0]), mask=batch(devices[0], rows=1))


def test_bad_construction_is_named(devices):
    with pytest.raises(TypeError, match="not function"):
        devres.DataParallel(batch)
    with pytest.raises(ValueError, match="device_ids is empty"):
        devres.DataParallel(Holder(), [])
    with pytest.raises(RuntimeError, match=r"device_ids\[0\].*'layer.weight'"):
        devres.DataParallel(Holder())(batch(devices[0]))


def test_attributes_are_forwarded(devices):
    model = Holder()
    model.gain, model.dim, model.device_ids = 1, "the model's", "the model's too"
    wrapper = devres.DataParallel(model)
    assert (wrapper.gain, wrapper.layer, wrapper.dim) == (1, model.layer, 0)
    assert "gain" in dir(wrapper)

    layer = nn.Linear(3, 3)
    wrapper.gain, wrapper.layer, wrapper.note, wrapper.dim = 2, layer, "new", 1
    assert (model.gain, model.layer, model.dim) == (2, layer, "the model's")
    assert model.device_ids == "the model's too"
    assert not hasattr(model, "note")
    assert list(wrapper.state_dict()) == ["module.layer.weight", "module.layer.bias"]

    model.note = "later"
    wrapper.note = "newer"
    assert (wrapper.note, model.note) == ("newer", "later")
    del wrapper.gain
    with pytest.raises(AttributeError, match="gain"):
        model.gain  # noqa: B018
    with pytest.raises(AttributeError, match="gain"):
        wrapper.gain  # noqa: B018


def test_each_device_keeps_one_thread_until_the_wrapper_goes(devices):
    wrapper, threads = observed(lambda x: threading.current_thread(), devices[0])
    wrapper(batch(devices[0]))
    first = dict(threads)
    assert len({*first.values(), threading.current_thread()}) == 5
    wrapper(batch(devices[0], rows=1))
    wrapper(batch(devices[0]))
    assert threads == first
    with without_collector():
        del wrapper
        for thread in first.values():
            thread.join(PATIENCE)
            assert not thread.is_alive()


def modes(x):
    autocast = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", x.device.type)
    ]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def test_modes_reach_the_workers_and_do_not_linger(devices):
    wrapper, seen = observed(modes, devices[0])
    x = batch(devices[0])
    for mode in (
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast(x.device.type, torch.bfloat16),
        torch.autocast(x.device.type, torch.float16),
        torch.autocast("cpu", torch.float16),
        torch.enable_grad(),
    ):
        with mode:
            wrapper(x)
            assert list(seen.values()) == [modes(x)] * 4


def test_context_variables_reach_the_workers(devices):
    setting = contextvars.ContextVar("setting")
    wrapper, seen = observed(lambda x: setting.get(), devices[0])
    for value in (1, 2):
        setting.set(value)
        wrapper(batch(devices[0]))
        assert list(seen.values()) == [value] * 4


def test_autocast_gives_the_models_own_numbers_after_an_update(devices):
    model = nn.Linear(3, 3).to(devices[0])
    wrapper, x = devres.DataParallel(model), batch(devices[0]).float()
    for _ in range(2):
        with torch.autocast(x.device.type, torch.bfloat16):
            torch.testing.assert_close(wrapper(x), model(x))
            assert wrapper(x).dtype == torch.bfloat16
        model.weight.data.add_(1)


def test_the_current_device_and_stream_reach_the_workers(devices):
    accelerator = torch.accelerator
    wrapper, seen = observed(lambda x: accelerator.current_stream(), devices[0])
    defaults = {device: accelerator.current_stream(device) for device in devices}
    side = torch.Stream(devices[2])
    with side:
        wrapper(batch(devices[0]))
    assert seen == defaults | {devices[2]: side}
    wrapper(batch(devices[0]))
    assert seen == defaults


@pytest.mark.parametrize("error", [ValueError, KeyError, torch.OutOfMemoryError])
def test_an_error_names_the_device_and_leaves_the_wrapper_usable(error, devices):
    def body(self, x, fail=False):
        if fail and x.device == devices[2]:
            raise error("the cause")
        return self.layer(x)

    wrapper = devres.DataParallel(Calls(body).to(devices[0]))
    with pytest.raises(error, match=rf"(?s)replica 2 on device 2 \({devices[2]}\).*the cause"):
        wrapper(batch(devices[0]), fail=True)
    assert_matches_model_alone(wrapper.module, batch(devices[0]), wrapper)


def test_an_exit_in_a_replica_reaches_the_caller(devices):
    def body(self, x, fail=False):
        if fail:
            raise SystemExit(3)
        return self.layer(x)

    wrapper = devres.DataParallel(Calls(body).to(devices[0]))
    with pytest.raises(SystemExit):
        wrapper(batch(devices[0]), fail=True)
    assert_matches_model_alone(wrapper.module, batch(devices[0]), wrapper)


@pytest.mark.parametrize("receiver", [threading.main_thread, threading.current_thread])
def test_ctrl_c_returns_at_once_and_the_next_call_gets_its_own_results(receiver, devices):
    all_running, go_on, released = threading.Barrier(4), threading.Event(), []

    def body(self, x, interrupt=False):
        if interrupt:
            if all_running.wait(PATIENCE) == 0:
                signal.pthread_kill(receiver().ident, signal.SIGINT)
            released.append(go_on.wait(PATIENCE))
        return self.layer(x)

    wrapper = devres.DataParallel(Calls(body).to(devices[0]))
    wrapper(batch(devices[0]))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            wrapper(torch.zeros_like(batch(devices[0])), interrupt=True)
    finally:
        signal.signal(signal.SIGINT, previous)
        go_on.set()
    assert_matches_model_alone(wrapper.module, batch(devices[0]), wrapper)
    assert released == [True] * 4  # by the caller, which therefore had not waited for them


def test_callers_in_several_threads_get_their_own_results(devices):
    replicas_meet = threading.Barrier(4)

    def body(self, x):
        replicas_meet.wait(PATIENCE)
        return self.layer(x)

    model = with_replaced_forward(body).to(devices[0])
    wrapper = devres.DataParallel(model)

    def call(index):
        x = batch(devices[0], rows=4 * (index + 1))
        with torch.set_grad_enabled(index % 2 == 0):
            for _ in range(10):
                torch.testing.assert_close(y := wrapper(x), model.layer(x))
                assert y.requires_grad == (index % 2 == 0)

    run_together(4, call)


def test_a_replica_may_call_its_own_wrapper(devices):
    class Again(nn.Linear):
        def forward(self, x, again=True):
            return Again.wrapper(x, again=False).to(x.device) if again else super().forward(x)

    model = Again(3, 3).to(devices[0], torch.float64)
    Again.wrapper = devres.DataParallel(model)
    x = batch(devices[0], rows=16)
    (y,) = run_together(1, lambda _: Again.wrapper(x))
    torch.testing.assert_close(y, model(x, again=False))


def saved_and_loaded(wrapper):
    torch.save(wrapper, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_independent(duplicate, devices):
    wrapper, x = devres.DataParallel(Graph().to(devices[0])), batch(devices[0])
    expected = wrapper(x)
    twin = duplicate(wrapper)
    wrapper.layers["n0"].weight.data.zero_()
    del wrapper
    assert type(twin) is devres.DataParallel
    torch.testing.assert_close(twin(x), expected)


def test_the_pickled_state_is_torchs(devices):
    model = nn.Tanh()
    ours = pickle.loads(pickle.dumps(devres.DataParallel(model)))
    assert ours.__getstate__().keys() == nn.DataParallel(model).__getstate__().keys()


def test_the_modules_deepcopy_does_not_stand_in_for_the_wrappers(devices):
    wrapper = devres.DataParallel(parametrizations.weight_norm(nn.Linear(2, 2)))
    assert type(copy.deepcopy(wrapper)) is devres.DataParallel
