"""The extension neither leaks nor loses references."""

import contextlib
import gc
import sys

import numpy as np
import pytest
import torch

import devres
from tests.core.plans import lending, plan_of


class Unequal:
    def __hash__(self):
        return 0

    def __eq__(self, other):
        raise ValueError


@pytest.mark.filterwarnings("ignore:.*keeps rebuilding")
@pytest.mark.filterwarnings("ignore:.*dropped while entered")
@pytest.mark.parametrize("source_check", ["content", "version"])
def test_every_path_leaves_reference_counts_as_they_were(source_check, devices):
    plan, text, x, array = object(), "a" * 50, torch.ones(3, 2).T, np.ones(3)
    far, pair = x.to(devices[1]), (x, 2.5)

    def build(self, device, *args):
        if "fail" in filter(lambda value: isinstance(value, str), args):
            raise KeyError
        return plan

    resource = lending(build, shareable=True, source_check=source_check, max_plans=3)
    resource.child, resource.text = torch.nn.Linear(1, 1), text
    closure = devres.resource(lambda device: (plan, x))
    many = tuple(torch.ones(1) for _ in range(6))  # beyond the extension's inline lists

    def exercise():
        for where in (x, far, "cpu", devices[2]):
            for _ in range(2):
                lease = resource.use(where, x, array, text, pair, many)
                with lease, lease, lease:
                    resource.get(where, x, array, text, pair, many)
        plan_of(closure)
        resource.use(x, text).__enter__()
        plan_of(resource, x, Unequal())
        for args in (("fail",), ([],), (Unequal(),)):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                plan_of(resource, x, *args)
        with contextlib.suppress(ValueError):
            resource.use("meta")
        resource.clear()
        closure.clear()

    watched = [plan, text, x, vars(x), array, far, pair, many[5], resource, resource.child.weight]
    watched += [vars(resource), vars(resource)["_devres_cache"], type(resource.use(x)), devices[2]]

    def measure(rounds):
        for _ in range(rounds):
            exercise()
        gc.collect()
        return [sys.getrefcount(item) for item in watched], len(gc.get_objects())

    (counts, objects), (later_counts, later_objects) = measure(3), measure(20)
    assert later_counts == counts
    assert later_objects - objects < 20  # one leaked object a round would reach it
