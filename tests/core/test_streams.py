"""Streams, by the order of calls that simulated devices record. They run nothing asynchronously."""

import torch

from devres.testing.simulation.probes import stream_log
from tests.core.plans import Recorder, plan_of


def test_an_exclusive_plan_belongs_to_one_stream(devices):
    resource, side = Recorder(), torch.Stream(devices[1])
    lease = resource.use(devices[1])
    with lease as first:
        pass
    with side, lease as second:
        assert second is not first
    with side:
        assert plan_of(resource, devices[1]) is second
    assert plan_of(resource, devices[1]) is first


def test_a_shareable_plan_s_first_use_on_another_stream_waits_for_its_build(devices):
    resource, side = Recorder(shareable=True), torch.Stream(devices[1])
    with stream_log() as calls:
        plan = plan_of(resource, devices[1])
        with side:
            assert plan_of(resource, devices[1]) is plan_of(resource, devices[1]) is plan
    record, wait = calls
    assert (record.kind, record.stream) == ("record", 0)
    assert (wait.kind, wait.stream, wait.event) == ("wait", side.stream_id, record.event)


def test_a_plan_is_destroyed_only_after_the_work_of_every_stream_that_used_it(devices):
    class Marking(Recorder):
        def destroy(self, plan):
            torch.accelerator.synchronize(plan.device)

    resource, side = Marking(shareable=True), torch.Stream(devices[1])
    plan_of(resource, devices[1])
    with side:
        plan_of(resource, devices[1])
    with stream_log() as calls:
        resource.clear()
    *waits, marker = calls
    assert marker.kind == "synchronize_device"
    assert {(call.kind, call.stream) for call in waits} == {
        ("synchronize_stream", 0),
        ("synchronize_stream", side.stream_id),
    }


def test_a_hit_does_not_touch_the_stream(devices):
    resource = Recorder(torch.ones(2), source_check="version").to(devices[0])
    plan_of(resource, devices[0])
    with stream_log() as calls:
        plan_of(resource, devices[0])
    assert not calls
