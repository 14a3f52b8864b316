"""Accounts, limits, eviction and the out-of-memory retry."""

import logging
import weakref

import pytest
import torch

import devres
from devres import registry
from devres.testing import set_capacity
from tests.core.plans import Recorder, lending, plan_of, stats_of


def sizes(resource):
    return [plan.args[0] for plan in resource.alive]


def test_stats_count_per_resource_and_device(devices):
    resource = Recorder(nbytes=1536, max_plans=2)
    for size in (1, 1, 2, 3, 3):
        plan_of(resource, devices[0], size)
    with resource.use(devices[1]):
        first, second = stats_of(resource, devices[0]), stats_of(resource, devices[1])
    assert (first.plans, first.leased, first.nbytes) == (2, 0, 3072)
    assert (first.hits, first.builds, first.evictions) == (2, 3, 1) and first.build_seconds > 0
    assert (second.plans, second.leased, second.hits) == (1, 1, 0)
    rows = [line.split() for line in str(registry).splitlines()]
    assert rows[0][:5] == ["resource", "device", "plans", "leased", "nbytes"]
    assert ["Recorder", "sim:0", "2", "0", "3.0", "KiB", "2", "3", "0", "1"] in [
        r[:10] for r in rows
    ]


def test_the_registry_keeps_no_resource_alive(no_collector):
    resource = Recorder()
    plan_of(resource)
    reference, count = weakref.ref(resource), len(registry.stats())
    del resource
    assert reference() is None and len(registry.stats()) == count - 1


def test_clear_acts_on_one_device_or_all_and_waits_for_leases(devices):
    a, b = Recorder(), Recorder()
    for resource in (a, b):
        for device in devices[:3]:
            plan_of(resource, device)
    a.clear("sim:0")
    registry.clear(devices[1])
    assert a.plan_devices == {devices[2]} and b.plan_devices == {devices[0], devices[2]}
    with a.use(devices[2]) as held:
        registry.clear()
        assert a.alive == [held] and not b.alive
    assert held.destroyed == 1


def test_the_least_recently_used_plan_goes_first():
    resource = Recorder(max_plans=3)
    for size in (1, 2, 3, 1):
        plan_of(resource, "cpu", size)
    str(registry)
    plan_of(resource, "cpu", 4)
    assert sizes(resource) == [1, 3, 4]
    resource.max_plans = 1
    assert sizes(resource) == [4]


def test_max_plans_counts_idle_plans_only():
    resource = Recorder(max_plans=1)
    with resource.use("cpu", 1):
        with resource.use("cpu", 2), resource.use("cpu", 3):
            assert sizes(resource) == [1, 2, 3]
        assert sizes(resource) == [1, 2]
    assert sizes(resource) == [1]


def test_the_budget_acts_across_resources_on_one_device(devices):
    a, b, free = Recorder(nbytes=100), Recorder(nbytes=100), Recorder()
    assert registry.budget(devices[0]) is None
    registry.set_budget("sim:0", 2.5e2)
    assert registry.budget(devices[0]) == 250 and "budget on sim:0: 250 B" in str(registry)
    for resource, device, size in [
        (free, 0, 0),
        (a, 1, 0),
        (a, 0, 1),
        (b, 0, 2),
        (a, 0, 1),
        (b, 0, 3),
    ]:
        plan_of(resource, devices[device], size)
    assert (sizes(free), sizes(a), sizes(b)) == ([0], [0, 1], [3])
    registry.set_budget(devices[0], 100)
    assert (sizes(a), sizes(b)) == ([0], [3])
    registry.set_budget(devices[0], None)
    plan_of(a, devices[0], 1)
    assert (sizes(a), sizes(b)) == ([0, 1], [3])


def test_the_budget_is_soft_and_met_when_the_lease_ends():
    resource = Recorder(nbytes=100)
    with resource.use("cpu") as plan:
        registry.set_budget("cpu", 10)
        assert not plan.destroyed
    assert plan.destroyed == 1


def test_builds_and_evictions_reach_the_log_and_the_profiler(caplog):
    resource = Recorder(max_plans=1)
    with caplog.at_level(logging.DEBUG, "devres"), torch.autograd.profiler.profile() as profile:
        plan_of(resource, "cpu", 1)
        plan_of(resource, "cpu", torch.ones(2, 3))
    assert "built Recorder on cpu with arguments (torch.float32[2, 3])" in caplog.text
    assert "evicted Recorder on cpu with arguments (1)" in caplog.text
    names = [event.name for event in profile.function_events]
    assert (names.count("devres::build Recorder"), names.count("devres::evict Recorder")) == (2, 1)


def test_a_failed_build_caches_nothing_and_keeps_its_exception(devices, no_collector):
    failures = [KeyError("no such mode")]

    def build(self, device, *args):
        if failures:
            raise failures.pop()
        return []

    resource = lending(build)
    with pytest.raises(KeyError, match="no such mode") as raised:
        plan_of(resource, devices[1], 7, "fast")
    assert "Custom on sim:1 with arguments (7, 'fast')" in raised.value.__notes__[0]
    assert not resource.plan_devices and stats_of(resource, devices[1]).builds == 0
    assert plan_of(resource, devices[1], 7, "fast") == []


def test_a_plan_that_cannot_be_measured_is_destroyed():
    resource = Recorder(nbytes="large")
    with pytest.raises(TypeError, match=r"Recorder.plan_nbytes\(\) returned 'large'"):
        plan_of(resource)
    assert [plan.destroyed for plan in resource.built] == [1]


def allocate(device, nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


@pytest.fixture
def small_device(devices):
    set_capacity(devices[3], torch.accelerator.memory_allocated(devices[3]) + 1000)
    return devices[3]


def test_a_full_device_gives_up_other_resources_idle_plans(small_device, devices):
    hoarder, newcomer = devres.resource(allocate), devres.resource(allocate)
    for device in (small_device, devices[0]):
        plan_of(hoarder, device, 600)
    with hoarder.use(small_device, 100):
        assert len(plan_of(newcomer, small_device, 800)) == 800
    assert stats_of(hoarder, small_device).plans == stats_of(hoarder, devices[0]).plans == 1


def test_the_retry_has_the_memory_that_the_first_attempt_held(small_device):
    def two_halves(device):
        first = allocate(device, 450)
        return first, allocate(device, 450)

    hoarder = devres.resource(allocate)
    plan_of(hoarder, small_device, 500)
    assert len(plan_of(devres.resource(two_halves), small_device)) == 2


def test_a_snapshot_that_does_not_fit_is_retried_too(small_device):
    hoarder = devres.resource(allocate)
    plan_of(hoarder, small_device, 900)
    assert plan_of(Recorder(), small_device, torch.ones(50)).args[0].sum() == 50


def test_a_build_that_can_never_fit_raises_its_first_error():
    errors = []

    def build(self, device):
        errors.append(OSError(f"status 2, attempt {len(errors)}"))
        raise errors[-1]

    resource = lending(build, is_out_of_memory=lambda self, error: "status 2" in str(error))
    with pytest.raises(OSError) as raised:
        plan_of(resource)
    assert raised.value is errors[0] and len(errors) == 2 and len(errors[0].__notes__) == 1


def test_the_host_s_allocator_counts_as_out_of_memory():
    bystander = Recorder()
    plan_of(bystander)
    with pytest.raises(RuntimeError, match="allocate"):
        plan_of(devres.resource(allocate), "cpu", 2**60)
    assert not bystander.alive


@pytest.mark.parametrize(
    ("message", "counts"),
    [
        ("MPS backend out of memory (MPS allocated: 8.00 GiB)", True),
        ("Invalid buffer size: 40.00 GiB", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_a_lack_of_memory_is_known_by_its_wording_too(message, counts):
    assert devres.DeviceResource().is_out_of_memory(RuntimeError(message)) == counts


def test_a_failing_destroy_is_reported_and_the_others_still_go(caplog):
    class Fragile(Recorder):
        def destroy(self, plan):
            super().destroy(plan)
            if plan.args == (1,):
                raise OSError("bad handle")

    resource = Fragile()
    for size in range(3):
        plan_of(resource, "cpu", size)
    resource.clear()
    assert [plan.destroyed for plan in resource.built] == [1, 1, 1]
    assert "destroy() failed for Fragile on cpu with arguments (1)" in caplog.text
    assert "bad handle" in caplog.text


def test_the_retry_releases_the_plan_that_was_about_to_be_updated(small_device):
    resource = lending(
        lambda self, device, source: allocate(device, 700), update=lambda self, *args: True
    )
    source = torch.ones(30)
    plan_of(resource, small_device, source)
    assert len(plan_of(resource, small_device, source.add_(1))) == 700
