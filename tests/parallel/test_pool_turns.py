"""When a pool's threads take turns, on a made-up clock, and that turns never hold a batch back."""

import itertools
import threading
import types

import pytest

import devres
from devres.parallel import pool_turns
from devres.parallel.pool_crew import _Lane
from devres.parallel.pool_turns import Reading, Turns
from tests.parallel.pool_modules import PATIENCE, Calls, numbered


class Machine:
    """Runs batches that take `free` seconds each without turns, and `in_turns` with them."""

    def __init__(self, monkeypatch, threads=4):
        self.wall = self.waits = 0
        monkeypatch.setattr(pool_turns, "read_clocks", lambda: Reading(self.wall, 0, self.waits))
        clock = types.SimpleNamespace(perf_counter=lambda: self.wall)
        monkeypatch.setattr(pool_turns, "time", clock)
        self.turns = Turns(threads)

    def run(self, batches, free, in_turns, waits=100):
        """The time taken, over the best possible."""
        start = self.wall
        for _ in range(batches):
            self.wall += in_turns if self.turns.are_taken else free
            self.waits += 0 if self.turns.are_taken else waits
            self.turns.count()
        return (self.wall - start) / batches / min(free, in_turns)


def test_the_faster_way_prevails_as_the_batches_change(monkeypatch):
    machine = Machine(monkeypatch)
    for _ in range(3):
        assert machine.run(5000, free=1e-3, in_turns=0.5e-3) < 1.5
        assert machine.run(5000, free=1e-3, in_turns=0.5e-3) < 1.04
        assert machine.run(5000, free=1e-3, in_turns=4e-3) < 1.03


@pytest.mark.parametrize("before", [40, 63, 100, 127, 130, 1000])
def test_turns_end_when_batches_get_lighter_and_would_gain_from_threads(before, monkeypatch):
    machine = Machine(monkeypatch)
    machine.run(before, free=30e-3, in_turns=10e-3, waits=1000)
    assert machine.run(400, free=1e-3, in_turns=4e-3, waits=0) < 1.3


def test_heavier_batches_get_a_trial_without_the_pause_that_lighter_ones_earned(monkeypatch):
    machine = Machine(monkeypatch)
    machine.run(2000, free=1e-3, in_turns=4e-3)
    assert machine.run(400, free=4e-3, in_turns=2e-3) < 1.15


def test_turns_do_not_outlast_a_change_that_their_own_pace_hides(monkeypatch):
    machine = Machine(monkeypatch)
    machine.run(40, free=30e-3, in_turns=10e-3, waits=1000)
    assert machine.turns.are_taken
    machine.run(100, free=2.5e-3, in_turns=10e-3, waits=0)
    assert not machine.turns.are_taken


@pytest.mark.parametrize(("threads", "waits"), [(4, 5), (1, 100)])
def test_threads_that_seldom_wait_are_never_put_to_the_trial(threads, waits, monkeypatch):
    assert Machine(monkeypatch, threads).run(1000, 1e-3, 1.0, waits) == pytest.approx(1)


def test_a_trial_survives_the_wait_for_the_batches_under_way(monkeypatch):
    machine = Machine(monkeypatch, threads=16)
    machine.run(32, free=1e-3, in_turns=0.5e-3)
    machine.wall += 15e-3
    assert machine.run(100, free=1e-3, in_turns=0.5e-3) == pytest.approx(1)


def test_steady_work_is_measured_less_and_less_often(monkeypatch):
    assert Machine(monkeypatch, threads=16).run(30_000, free=5e-3, in_turns=1e-3, waits=500) < 1.03


def test_time_between_maps_is_not_held_against_turns(monkeypatch):
    machine = Machine(monkeypatch)
    machine.run(20, free=1e-3, in_turns=0.5e-3)
    machine.wall += 60
    machine.turns.restart_clocks()
    assert machine.run(100, free=1e-3, in_turns=0.5e-3) == pytest.approx(1)


def test_the_real_clocks_count_waits():
    before = pool_turns.read_clocks()
    for _ in range(5):
        threading.Event().wait(1e-3)
    after = pool_turns.read_clocks()
    assert after.waits >= before.waits + 5 and after.wall > before.wall


@pytest.fixture
def pool_in_turns(monkeypatch):
    monkeypatch.setattr(Turns, "_review_turns", lambda self: None)

    def make(function, devices):
        pool = devres.Pool(Calls(function), devices)
        pool._crew.turns.are_taken = True
        return pool

    return make


def test_batches_in_turns_never_overlap(devices, pool_in_turns, monkeypatch):
    monkeypatch.setattr(pool_turns, "_PATIENCE_SECONDS", PATIENCE)
    alone = threading.Lock()

    def add_one(x):
        assert alone.acquire(blocking=False)
        for _ in range(20):
            x = x * 1
        alone.release()
        return x + 1

    with pool_in_turns(add_one, devices) as pool:
        assert list(map(int, pool.map(numbered(200)))) == list(range(1, 201))


def test_batches_that_wait_for_each_other_get_past_the_turn(devices, pool_in_turns):
    together = threading.Barrier(len(devices))
    with pool_in_turns(lambda x: (together.wait(PATIENCE), x)[1], devices) as pool:
        assert list(map(int, pool.map(numbered(12)))) == list(range(12))


def test_errors_and_closing_leave_no_thread_waiting_for_the_turn(pool_in_turns, monkeypatch):
    monkeypatch.setattr(pool_turns, "_PATIENCE_SECONDS", 10**6)
    before = set(threading.enumerate())
    with pool_in_turns(lambda x: 1 // (50 - x), ["cpu"] * 4) as pool:
        with pytest.raises(ZeroDivisionError):
            list(pool.map(range(100)))
        endless = pool.map(itertools.repeat(49))
        assert list(itertools.islice(endless, 100)) == [1] * 100
    assert set(threading.enumerate()) <= before


def test_a_thread_gives_up_the_turn_only_if_its_device_is_busy():
    steps = []

    def event(is_done):
        return types.SimpleNamespace(
            query=lambda: is_done, synchronize=lambda: steps.append("wait")
        )

    lane = _Lane(0, None, None)
    for is_done, expected in (True, []), (False, ["give up", "wait"]):
        lane._launched.clear()
        lane._launched.extend([[event(is_done)], [event(False)]])
        lane.rest(before_waiting=lambda: steps.append("give up"))
        assert steps == expected
