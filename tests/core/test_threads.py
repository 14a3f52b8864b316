"""Races, provoked with barriers."""

import contextlib
import threading

import pytest
import torch

import devres
from devres.core import miss, sources
from tests.core.plans import Recorder, plan_of, stats_of
from tests.support import run_together


@pytest.fixture
def seven_waiting(monkeypatch):
    """A barrier that a build passes once seven other threads are waiting for it."""
    barrier, wait, arrived = threading.Barrier(8), miss._wait_for_build, set()

    def announce_and_wait(entry):
        if threading.get_ident() not in arrived and len(arrived) < 7:
            arrived.add(threading.get_ident())
            barrier.wait(30)
        return wait(entry)

    monkeypatch.setattr(miss, "_wait_for_build", announce_and_wait)
    return barrier


@pytest.mark.parametrize("first_fails", [False, True])
def test_eight_threads_get_one_cold_shareable_plan(first_fails, seven_waiting):
    attempts = []

    class Slow(Recorder):
        def build(self, device):
            attempts.append(device)
            if len(attempts) == 1:
                seven_waiting.wait(30)
                if first_fails:
                    raise OSError("first build")
            return super().build(device)

    def ask(_):
        try:
            return plan_of(resource)
        except OSError:
            return None

    resource = Slow(torch.ones(3), shareable=True)
    results = run_together(8, ask)
    assert len(attempts) == 1 + first_fails
    assert results.count(resource.built[0]) == 8 - first_fails


@pytest.mark.parametrize("one_lease", [False, True])
def test_threads_inside_at_once_hold_different_plans_and_then_reuse_them(one_lease):
    resource, inside = Recorder(torch.ones(3)), threading.Barrier(4)
    shared = resource.use("cpu")

    def hold(_):
        with shared if one_lease else resource.use("cpu") as plan:
            inside.wait(30)
            return plan

    first = set(run_together(4, hold))
    assert len(first) == 4 and set(run_together(4, hold)) == first


def test_a_thread_that_leaves_a_shared_lease_returns_its_own_plan():
    resource, step = Recorder(), threading.Barrier(2)
    lease = resource.use("cpu")

    def early():
        with lease as own:
            step.wait(30)
            step.wait(30)  # the other thread has entered
        assert plan_of(resource) is own
        step.wait(30)

    def late():
        step.wait(30)
        with lease:
            step.wait(30)
            step.wait(30)

    run_together(2, lambda index: (early, late)[index]())


def test_exclusive_builds_do_not_wait_for_each_other():
    building = threading.Barrier(3)

    class Meeting(Recorder):
        def build(self, device):
            building.wait(30)
            return super().build(device)

    resource = Meeting()
    assert len(set(run_together(3, lambda _: plan_of(resource)))) == 3


def test_a_hundred_short_lived_threads_share_one_plan():
    resource = Recorder()
    for _ in range(100):
        run_together(1, lambda _: plan_of(resource))
    (plan,) = resource.built
    resource.clear()
    assert plan.destroyed == 1


@pytest.mark.parametrize("upset", ["clear", "edit"])
def test_a_plan_outdated_during_its_build_serves_its_lease_and_goes(upset):
    step = threading.Barrier(2)

    class Slow(Recorder):
        def build(self, device):
            if self.source == 1:
                step.wait(30)
                step.wait(30)
            return super().build(device)

    def builder():
        with resource.use("cpu") as plan:
            assert plan.source == 1 and not plan.destroyed
        assert plan.destroyed == 1

    def meddler():
        step.wait(30)
        if upset == "clear":
            resource.clear()
        else:
            resource.source.add_(1)
            assert plan_of(resource).source == 2
        step.wait(30)

    resource = Slow(torch.ones(1), shareable=True)
    run_together(2, lambda index: (builder, meddler)[index]())
    assert stats_of(resource).plans == (upset == "edit")


class InPlace(devres.DeviceResource):
    """Its update overwrites the first snapshot, unseen by torch."""

    def build(self, device, values):
        return {"memory": values.numpy(), "seen": values.item()}

    def update(self, plan, device, values):
        plan["seen"] = plan["memory"][0] = values.item()
        return True


def overtake(monkeypatch, reader, other_thread):
    """Run `other_thread` once a snapshot has been fetched, just before it is read."""
    read = getattr(sources, reader)

    def late(*args):
        monkeypatch.undo()
        run_together(1, lambda _: other_thread())
        return read(*args)

    monkeypatch.setattr(sources, reader, late)


def test_an_update_does_not_reach_a_comparison_with_the_old_snapshot(monkeypatch):
    resource, source = InPlace(), torch.ones(1)
    plan_of(resource, "cpu", source)
    overtake(monkeypatch, "why_unusable", lambda: plan_of(resource, "cpu", source.fill_(2)))
    lazily_negated = torch.tensor([-2j]).conj().imag  # so that Python compares
    assert plan_of(resource, "cpu", lazily_negated)["seen"] == 2
    assert stats_of(resource).updates == 1


def test_an_update_does_not_reach_a_build_from_the_old_snapshot(monkeypatch):
    resource, source = InPlace(), torch.ones(1)
    lease = resource.use("cpu", source)
    first = contextlib.ExitStack()
    first.enter_context(resource.use("cpu", source))

    def return_and_update():
        first.close()
        plan_of(resource, "cpu", source.fill_(2))

    overtake(monkeypatch, "copy_to", return_and_update)
    with lease as plan:
        assert plan["seen"] == 1 and stats_of(resource).updates == 1
