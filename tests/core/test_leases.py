"""A lease lends a plan that nobody else holds, and never changes meaning."""

import contextlib
import copy
import inspect
import sys

import numpy as np
import pytest
import torch
from torch import nn

import devres
from tests.core.plans import Recorder, Scale, lending, plan_of, stats_of
from tests.support import run_together


def test_a_plan_is_built_on_first_use_where_the_data_is(devices):
    resource = Recorder()
    lease = resource.use(devices[2])
    assert not resource.built
    with lease as plan:
        assert plan.device == devices[2]
    with torch.accelerator.device_index(2):
        for where in (torch.ones(1, device=devices[2]), "sim:2", "sim", torch.device("sim")) * 2:
            assert plan_of(resource, where) is plan
    assert plan_of(resource, "sim").device == devices[0]
    assert plan_of(resource, "cpu:0") is plan_of(resource, torch.ones(0))
    assert resource.plan_devices == {devices[0], devices[2], torch.device("cpu")}


@pytest.mark.parametrize("with_source", [False, True])
def test_a_hit_runs_no_python(with_source):
    resource, x, frames = Recorder(), torch.ones(3, 2).T, []
    args = (x, np.ones(2), (1, "a")) if with_source else ()
    plan_of(resource, x, *args)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    with resource.use(x, *args):
        sys.setprofile(None)
    assert not frames and inspect.isbuiltin(resource.use)


def test_a_busy_plan_is_not_lent_again():
    resource = Recorder()
    lease = resource.use("cpu")
    with lease as first, lease as second, resource.use("cpu") as third:
        assert len({first, second, third}) == 3 == stats_of(resource).leased
    with lease, lease, lease:
        assert len(resource.built) == 3


def test_a_shareable_plan_is_lent_to_all():
    resource = Recorder(shareable=True)
    with resource.use("cpu") as first, resource.use("cpu") as second:
        assert first is second


def test_an_error_in_the_block_returns_the_plan():
    resource = Recorder()
    with pytest.raises(KeyError), resource.use("cpu"):
        raise KeyError
    assert stats_of(resource).leased == 0


@pytest.mark.parametrize("upset", ["edit", "move", "clear", "delete"])
def test_a_kept_lease_means_the_values_it_was_made_with(upset, devices):
    resource, argument = Recorder(torch.ones(2)), torch.ones(1)
    built, lease = resource.built, resource.use("cpu", argument)
    with lease:
        pass
    resource.source.add_(1)
    argument.add_(1)
    if upset == "edit":
        plan_of(resource, "cpu", argument)
    elif upset == "move":
        resource.to(devices[0])
    elif upset == "clear":
        resource.clear()
    else:
        del resource
    assert built[0].destroyed == (upset != "edit")
    with lease as plan:
        assert plan.source.tolist() == [1, 1] and plan.args[0] == 1 and plan.device.type == "cpu"
    assert plan.destroyed == (upset == "delete")


def test_backward_uses_the_values_of_its_own_forward():
    resource, x = Recorder(torch.tensor([2.0])), torch.ones(1, requires_grad=True)
    first = Scale.apply(x, resource.use(x))
    resource.source.data.fill_(30)
    (first + Scale.apply(x, resource.use(x))).backward()
    assert x.grad == 32


@pytest.mark.parametrize("writer", ["build", "update", "destroy"])
def test_writing_into_a_snapshot_reaches_neither_source_nor_lease(writer):
    class Scribbler(devres.DeviceResource):
        def build(self, device, values):
            plan = {"seen": values.item(), "memory": values}
            if writer == "build":
                values.numpy()[:] = -1
            return plan

        def update(self, plan, device, values):
            plan["seen"] = values.item()
            plan["memory"].copy_(values)
            return writer == "update"

        def destroy(self, plan):
            plan["memory"].fill_(-1)

    resource, source = Scribbler(), torch.ones(1)
    lease = resource.use("cpu", source)
    with lease:
        assert source == 1
    assert plan_of(resource, "cpu", torch.tensor([-1.0]))["seen"] == -1
    source.add_(1)
    if writer == "destroy":
        resource.clear()
    assert plan_of(resource, "cpu", source)["seen"] == 2
    with lease as plan:
        assert plan["seen"] == 1


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_a_plan_that_overwrites_its_source_changes_no_lease_and_no_lookup(make):
    resource = lending(lambda self, device, values: values)
    lease = resource.use("cpu", make(1))
    with lease as plan:
        plan += 1
    assert plan_of(resource, "cpu", 2 * make(1)) is not plan
    resource.clear()
    with lease as rebuilt:
        assert rebuilt == 1


def test_methods_run_on_private_snapshots_with_every_mode_off(devices):
    device, stream, seen = devices[1], torch.Stream(devices[1]), []

    def observe(self, *tensors):
        for tensor in (self.weight, self.plain, *tensors):
            assert tensor.device == device and tensor.is_contiguous() and not tensor.is_conj()
            assert not tensor.requires_grad and not tensor.is_inference()
        assert torch.accelerator.current_device_index() == 1
        assert torch.accelerator.current_stream(device) == stream
        assert not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())
        assert not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("sim"))
        with pytest.raises(AttributeError, match=r"Custom.*frozen view"):
            self.cached = 1
        seen.append(inspect.stack(0)[1].function)
        return True

    def build(self, device, argument):
        return observe(self, argument)

    def update(self, plan, device, argument):
        return observe(self, argument)

    def destroy(self, plan):
        observe(self)

    resource = lending(build, update=update, destroy=destroy)
    resource.weight, resource.plain = nn.Parameter(torch.ones(2, 3).T), torch.ones(2) * 1j
    torch.accelerator.set_stream(stream)
    torch.accelerator.set_device_index(0)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.autocast("sim"):
            plan_of(resource, device, resource.plain.conj())
            resource.weight.add_(1)
            plan_of(resource, device, resource.plain.conj())
            resource.clear()
            assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
        assert torch.accelerator.current_device_index() == 0
    finally:
        torch.accelerator.set_stream(torch.Stream(0, 1, stream.device_type))
        torch.accelerator.set_device_index(0)
    assert seen == ["build", "update", "destroy"]


def test_a_snapshot_lives_as_long_as_its_plan(devices):
    before = torch.accelerator.memory_allocated(devices[0])
    resource = lending(lambda self, device, values: values.data_ptr())
    plan_of(resource, devices[0], torch.ones(100))
    assert torch.accelerator.memory_allocated(devices[0]) == before + 2 * 400
    resource.clear()
    assert torch.accelerator.memory_allocated(devices[0]) == before


def test_use_can_be_overridden_and_get_goes_through_it():
    class Rounded(devres.DeviceResource):
        shareable = True

        def use(self, where, size):
            return super().use(where, -(-size // 8) * 8)

        def build(self, device, size):
            return [size]

    resource = Rounded()
    assert resource.get("cpu", 3) is resource.get("cpu", size=5) is plan_of(resource, "cpu", 8)
    assert stats_of(resource).leased == 0


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({}, "is not shareable"),
        ({"shareable": True, "destroy": lambda self, plan: None}, "defines destroy"),
        ({"shareable": True, "update": lambda self, plan, device: True}, "defines update"),
    ],
)
def test_get_refuses_plans_that_could_change_under_the_caller(members, reason):
    with pytest.raises(TypeError, match=rf"Custom {reason}.*resource\.use"):
        lending(lambda self, device: [], **members).get("cpu")


def test_get_notices_that_a_resource_is_no_longer_shareable():
    resource = lending(lambda self, device: [], shareable=True)
    resource.get("cpu")
    resource.shareable = False
    with pytest.raises(TypeError, match="not shareable"):
        resource.get("cpu")


def test_a_lease_left_unentered_or_unexited_leaves_nothing_lent():
    resource = Recorder()
    resource.use("cpu")
    assert not resource.built
    lease = resource.use("cpu")
    lease.__enter__()
    assert stats_of(resource).leased == 1
    with pytest.warns(RuntimeWarning, match="Recorder was dropped while entered"):
        del lease
    assert stats_of(resource).leased == 0


def test_misuse_of_a_lease_is_named():
    lease = Recorder().use("cpu")
    with pytest.raises(RuntimeError, match="exited more often"):
        lease.__exit__(None, None, None)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(lease)
    with pytest.raises(TypeError, match="not the plan"):
        lease(torch.ones(1))


def test_a_with_may_end_on_another_thread():
    resource = Recorder()
    lease, stacks = resource.use("cpu"), [contextlib.ExitStack() for _ in range(2)]
    for stack in stacks:
        stack.enter_context(lease)
    run_together(1, lambda _: stacks[0].close())
    assert plan_of(resource) is not resource.built[1]
    stacks[1].close()
    assert stats_of(resource).leased == 0


def test_generators_may_end_their_blocks_in_any_order():
    def holder():
        with lease as plan:
            yield plan

    resource = Recorder()
    lease, first, second = resource.use("cpu"), holder(), holder()
    early, late = next(first), next(second)
    first.close()
    resource.clear()
    assert early.destroyed and not late.destroyed
    second.close()
    assert late.destroyed
