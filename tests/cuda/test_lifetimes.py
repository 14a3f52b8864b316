"""The core's promises about devices, streams and destruction, on CUDA."""

import sys

import pytest
import torch

import devres
from tests.cuda.helpers import Doubled, on_new_thread, side_stream, stall, total
from tests.support import run_python


class Plain(devres.DeviceResource):
    def build(self, device):
        return object()


def test_a_warm_lease_on_a_side_stream_runs_no_python(device):
    resource, x, frames = Doubled(), torch.ones(3, device=device), []
    plain = Plain()
    with torch.cuda.stream(side_stream(device)):
        resource(x, x)
        with plain.use(x):
            pass
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
        with plain.use(x), resource.use(x, x):
            pass
        sys.setprofile(None)
    assert frames == []


def test_without_nvidias_driver_a_side_stream_still_hits_and_captures():
    """As on ROCm. In a process of its own, since a device stays attached to the driver."""
    run_python("""
        import torch
        from devres.core import sources
        from tests.cuda.helpers import Doubled, side_stream, total, warm_and_capture

        device = torch.device("cuda", 0)
        x, resource, copies, copy_to = torch.ones(3, device=device), Doubled(), [], sources.copy_to
        torch.version.hip = "7.0"
        sources.copy_to = lambda *args: copies.append(args) or copy_to(*args)
        with torch.cuda.stream(side_stream(device)):
            resource(x, x)
            copies.clear()
            for _ in range(5):
                resource(x, x)
        assert not copies and total(resource, "hits") == 5

        graph, result = warm_and_capture(device, lambda: resource(x, x))
        graph.replay()
        assert result.tolist() == [2, 2, 2]
        resource.clear()
        assert len(resource.destroyed) == 2
    """)


def test_each_stream_gets_its_own_plan_and_keeps_it(device):
    resource, x = Doubled(), torch.ones(3, device=device)
    streams = [torch.cuda.current_stream(device), side_stream(device), side_stream(device)]
    for stream in streams * 2:
        with torch.cuda.stream(stream), resource.use(x, x) as plan:
            assert plan.stream == stream
    assert total(resource, "builds") == 3


def test_a_kept_lease_follows_the_stream_that_enters_it(device):
    resource, x = Doubled(), torch.ones(3, device=device)
    lease, stream = resource.use(x, x), side_stream(device)
    with lease as first:
        pass
    with torch.cuda.stream(stream), lease as second:
        assert second is not first and second.stream == stream
        assert second.apply(x).tolist() == [2, 2, 2]


def test_another_stream_waits_for_a_shareable_plans_build(device):
    resource, x = Doubled(shareable=True), torch.rand(1000, device=device)
    building, using = side_stream(device), side_stream(device)
    with torch.cuda.stream(building), resource.use(x, x):
        pass
    with torch.cuda.stream(using):
        assert torch.equal(resource(x, x), x * (2 * x))
    assert total(resource, "builds") == 1


RELEASES = {
    "clear": lambda resource: resource.clear(),
    "to": lambda resource: resource.to("cpu"),
    "max_plans": lambda resource: setattr(resource, "max_plans", 0),
    "another thread": lambda resource: on_new_thread(resource.clear),
}


@pytest.mark.parametrize("shareable", [False, True])
@pytest.mark.parametrize("release", [*RELEASES, "del"])
def test_a_plan_is_destroyed_on_its_device_after_its_streams_work(
    device, release, shareable, no_cycle_collector
):
    resource, x = Doubled(shareable=shareable), torch.ones(3, device=device)
    destroyed = resource.destroyed
    if shareable:
        resource(x, x)
    with torch.cuda.stream(side_stream(device)), resource.use(x, x) as plan:
        plan.apply(x)  # loading a kernel can make the host wait
        stall(device)
        plan.apply(x)
    assert not plan.is_idle()
    del plan
    if release == "del":
        del resource
    else:
        RELEASES[release](resource)
    assert destroyed == [{"device": device.index, "idle": True}]


def test_the_memory_of_a_shared_plan_without_destroy_is_not_reused_early(device):
    resource = devres.resource(
        lambda device: torch.full((999,), 2.0, device=device), shareable=True
    )
    x = torch.ones(999, device=device)
    resource.get(x)
    stream = side_stream(device)
    with torch.cuda.stream(stream):
        stall(device)
        result = x * resource.get(x)
    resource.clear()
    scribbles = [torch.zeros(999, device=device) for _ in range(20)]
    stream.synchronize()
    assert result.eq(2).all() and len(scribbles) == 20


def test_a_source_on_the_host_or_another_device_is_copied_and_followed(two_devices):
    x = torch.ones(3, device=two_devices[1])
    for home in "cpu", two_devices[0]:
        resource, source = Doubled(), torch.ones(3, device=home)
        for value in 1, 1, 4:
            source.data.fill_(value)
            assert resource(x, source).tolist() == [2 * value] * 3
        assert total(resource, "builds") == 2


def test_a_device_named_without_an_index_is_the_current_one(two_devices):
    resource = devres.resource(lambda device: (device, torch.cuda.current_device()))
    for device in two_devices * 2:
        with torch.cuda.device(device), resource.use("cuda") as plan:
            assert plan == (device, device.index)
