"""Random histories against a simple model. `make soak` runs them long, and with fresh seeds."""

import collections
import contextlib
import copy
import os
import random
import sys
import threading

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import devres
from tests.core.plans import Recorder
from tests.support import run_together

SOAK = bool(os.environ.get("DEVRES_SOAK"))
DEVICES = [torch.device("cpu"), *devres.testing.simulate(2)]
PLAN_NBYTES = 100

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps rebuilding")


class Subject(Recorder):
    def __init__(self, shareable, updates, source_check="content"):
        super().__init__(torch.zeros(2), PLAN_NBYTES, shareable=shareable, max_plans=3)
        self.updates, self.source_check, self.failures = updates, source_check, []

    def build(self, device, *args):
        with contextlib.suppress(IndexError):
            raise self.failures.pop()
        plan = super().build(device, *args)
        plan.holders = []
        return plan

    def update(self, plan, device, *args):
        plan.source, plan.args = self.source.cpu().clone(), (args[0].cpu().clone(), *args[1:])
        assert not plan.holders and not plan.destroyed
        return self.updates

    def destroy(self, plan):
        plan.destroyed += 1 + len(plan.holders)  # so that destroying a leased plan shows too


Meaning = collections.namedtuple("Meaning", "device source argument size shareable")


@contextlib.contextmanager
def checked(lease, meaning):
    with lease as plan:
        plan.holders.append(lease)
        try:
            for _ in range(2):  # on the way in, and on the way out
                assert meaning.shareable or len(plan.holders) == 1, "lent twice"
                assert not plan.destroyed
                seen = plan.device, plan.source[1].item(), plan.args[0].item(), plan.args[1]
                assert seen == meaning[:4], "stale"
                if _ == 0:
                    yield
        finally:
            plan.holders.remove(lease)


index, device, value = st.integers(0, 99), st.sampled_from(DEVICES), st.integers(0, 2)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        devres.registry.clear()
        self.resources, self.records, self.leases, self.blocks = [], [], [], []
        self.arguments = [torch.zeros(1), torch.ones(1)]
        self.add(Subject(shareable=False, updates=True))

    def add(self, resource):
        self.resources.append(resource)
        self.records.append(resource.built)

    def pick(self, which):
        return self.resources[which % len(self.resources)]

    def enter(self, lease, meaning, stay):
        with contextlib.suppress(OSError, MemoryError), contextlib.ExitStack() as block:
            block.enter_context(checked(lease, meaning))
            if stay:
                self.blocks.append(block.pop_all())

    @precondition(lambda self: len(self.resources) < 3)
    @rule(
        shareable=st.booleans(),
        updates=st.booleans(),
        check=st.sampled_from(["content", "version"]),
    )
    def create(self, shareable, updates, check):
        self.add(Subject(shareable, updates, check))

    @rule(which=index, where=device, argument=index, size=value, stay=st.booleans())
    def use(self, which, where, argument, size, stay):
        resource, tensor = self.pick(which), self.arguments[argument % 2]
        meaning = Meaning(where, resource.source[1].item(), tensor.item(), size, resource.shareable)
        self.leases.append((resource.use(where, tensor, size), meaning))
        self.enter(*self.leases[-1], stay)

    @precondition(lambda self: self.leases)
    @rule(which=index)
    def enter_again(self, which):
        self.enter(*self.leases[which % len(self.leases)], stay=False)

    @precondition(lambda self: self.blocks)
    @rule(which=index)
    def leave(self, which):
        self.blocks.pop(which % len(self.blocks)).close()

    @rule(which=index, new=value, how=st.sampled_from(["in place", "unseen", "assign"]))
    def edit_state(self, which, new, how):
        resource = self.pick(which)
        if how == "assign":
            resource.source = torch.full_like(resource.source, new)
        elif how == "unseen" and resource.source_check == "content":
            resource.source.data[1] = new
        else:
            resource.source[1] = new

    @rule(which=index, new=value)
    def edit_argument(self, which, new):
        self.arguments[which % 2].fill_(new)

    @rule(which=index, where=device)
    def move(self, which, where):
        torch.nn.Sequential(self.pick(which)).to(where)

    @precondition(lambda self: len(self.resources) < 3)
    @rule(which=index)
    def duplicate(self, which):
        original = self.pick(which)
        twin = copy.deepcopy(original, {id(original.built): [], id(original.failures): []})
        assert not twin.plan_devices
        self.add(twin)

    @rule(which=index, where=st.none() | device, everything=st.booleans())
    def clear(self, which, where, everything):
        resource = self.pick(which)
        (devres.registry if everything else resource).clear(where)
        assert all(plan.holders or where not in (None, plan.device) for plan in resource.alive)

    @rule(where=device, plans=st.none() | st.integers(0, 4))
    def set_budget(self, where, plans):
        devres.registry.set_budget(where, None if plans is None else plans * PLAN_NBYTES)

    @rule(which=index, limit=st.integers(0, 3))
    def set_max_plans(self, which, limit):
        self.pick(which).max_plans = limit

    @rule(which=index, error=st.sampled_from([OSError, MemoryError]))
    def fail_the_next_build(self, which, error):
        self.pick(which).failures.append(error)

    @precondition(lambda self: len(self.resources) > 1)
    @rule(which=index)
    def delete(self, which):
        built = self.resources.pop(which % len(self.resources)).built
        assert all(plan.destroyed or plan.holders for plan in built)

    @invariant()
    def accounts_are_exact_and_limits_hold(self):
        plans = [plan for built in self.records for plan in built]
        assert all(plan.destroyed <= 1 for plan in plans)
        stats = devres.registry.stats()
        for where in DEVICES:
            alive = [plan for plan in plans if plan.device == where and not plan.destroyed]
            here = [record for record in stats if record.device == where]
            assert sum(record.nbytes for record in here) == PLAN_NBYTES * len(alive)
            assert sum(record.leased for record in here) == sum(bool(p.holders) for p in alive)
            budget = devres.registry.budget(where)
            if budget is not None and PLAN_NBYTES * len(alive) > budget:
                assert all(plan.holders for plan in alive)
        for record in stats:
            if record.resource in self.resources:
                own = [plan for plan in record.resource.built if plan.device == record.device]
                assert record.builds == len(own)
                assert record.plans == sum(not plan.destroyed for plan in own)
                assert record.plans - record.leased <= record.resource.max_plans

    def teardown(self):
        for block in self.blocks:
            block.close()
        self.resources.clear()
        for where in DEVICES:
            devres.registry.set_budget(where, None)
        assert all(plan.destroyed == 1 for built in self.records for plan in built)


TestHistories = Machine.TestCase
TestHistories.settings = settings(
    max_examples=2000 if SOAK else 60,
    stateful_step_count=100 if SOAK else 50,
    derandomize=not SOAK,
    deadline=None,
    database=None,
)


@pytest.mark.parametrize("shareable", [False, True])
def test_threads_that_use_edit_evict_and_clear_at_once(shareable, caplog):
    resource = Subject(shareable, updates=True)
    seed = random.randrange(2**32) if SOAK else 0
    editing = threading.Lock()  # an edit during `use` itself would leave its meaning undefined

    def work(thread):
        chance, argument, kept = random.Random(seed + thread), torch.zeros(1), []
        for _ in range(10_000 if SOAK else 200):
            where, size, roll = chance.choice(DEVICES), chance.randrange(2), chance.random()
            if roll < 0.05:
                resource.clear(where)
            elif roll < 0.10:
                devres.registry.set_budget(where, chance.choice([None, 2 * PLAN_NBYTES]))
            elif roll < 0.15:
                resource.failures.append(chance.choice([OSError, MemoryError]))
            elif roll < 0.25:
                argument.fill_(chance.randrange(2))
            with editing:
                if roll > 0.95:
                    resource.source.data[1] = chance.randrange(2)
                meaning = Meaning(
                    where, resource.source[1].item(), argument.item(), size, shareable
                )
                kept = [*kept[-3:], (resource.use(where, argument, size), meaning)]
            for lease, meaning in (kept[-1], kept[0]):
                with contextlib.suppress(OSError, MemoryError), checked(lease, meaning):
                    pass

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        run_together(6, work, timeout=3600 if SOAK else 120)
    finally:
        sys.setswitchinterval(interval)
    resource.clear()
    assert {plan.destroyed for plan in resource.built} == {1}, f"seed {seed}"
    assert not caplog.records
