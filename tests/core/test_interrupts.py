"""Ctrl-C, delivered in turn at every point where Python could deliver it."""

import contextlib
import itertools
import sys
from pathlib import Path

import pytest
import torch

import devres
from tests.core.plans import Recorder, Updater, plan_of, stats_of
from tests.support import run_together

CORE = str(Path(devres.__file__).parent / "core")


def interrupt_at(point, action):
    """Python checks for signals when a function starts and after a C call. True if it struck."""
    countdown = itertools.count(point, -1)

    def profiler(frame, event, _):
        is_checked = event in ("call", "c_return") and frame.f_code.co_filename.startswith(CORE)
        if is_checked and next(countdown) == 0:
            raise KeyboardInterrupt

    sys.setprofile(profiler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            action()
    finally:
        sys.setprofile(None)
    return next(countdown) < 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("kind", "shareable"), [(Recorder, False), (Updater, True)])
def test_nothing_stays_leased_or_half_built(kind, shareable):
    def trial(point):
        resource = kind(torch.ones(1), shareable=shareable, max_plans=1)
        plan_of(resource, "cpu", 0)
        resource.source.add_(1)
        if not interrupt_at(point, lambda: [plan_of(resource, "cpu", size) for size in (0, 1)]):
            return None
        assert stats_of(resource).leased == 0
        for size in (0, 1):
            with resource.use("cpu", size) as plan:
                assert plan.source == 2 and plan.args == (size,) and not plan.destroyed
        resource.clear()
        assert stats_of(resource).plans == 0
        assert max(plan.destroyed for plan in resource.built) == 1
        return len(resource.alive)

    def all_trials(_):
        return list(
            itertools.takewhile(lambda lost: lost is not None, map(trial, itertools.count()))
        )

    # In a thread of its own, as an interrupt inside torch's context managers can leave them on.
    (lost,) = run_together(1, all_trials, timeout=250)
    assert len(lost) > 300
    # Only an interrupt on the way into destroy() or update() skips it: two points for each.
    assert sum(lost) <= 4


def test_ctrl_c_inside_a_build_or_a_with():
    class Interrupted(Recorder):
        def build(self, device, interrupt):
            if interrupt:
                raise KeyboardInterrupt
            return super().build(device)

    resource = Interrupted(shareable=True)
    for in_build in (True, True, False):
        with pytest.raises(KeyboardInterrupt), resource.use("cpu", in_build):
            raise KeyboardInterrupt
    assert (stats_of(resource).plans, stats_of(resource).leased) == (1, 0)


def test_ctrl_c_inside_a_destroy_still_destroys_the_others():
    class Interrupted(Recorder):
        def destroy(self, plan):
            super().destroy(plan)
            if plan.args == (1,):
                raise KeyboardInterrupt

    resource = Interrupted()
    for size in range(3):
        plan_of(resource, "cpu", size)
    with pytest.raises(KeyboardInterrupt):
        resource.clear()
    assert not resource.alive
