"""`devres.resource`."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import devres
from tests.core.plans import plan_of, stats_of


def keep(device, values=None, *rest):
    return [values]


def keep_first(values, device):
    return [values]


def by_keyword_default(values):
    def factory(device, *, bound=values):
        return [bound]

    return factory


BINDINGS = {
    "closure": lambda values: lambda device: [values],
    "tuple in a closure": lambda values: (lambda pair: lambda device: [pair[1]])((0, values)),
    "default": lambda values: lambda device, bound=values: [bound],
    "keyword default": by_keyword_default,
    "partial": lambda values: functools.partial(keep_first, values),
    "partial keyword": lambda values: functools.partial(keep, values=values),
    "decorated": lambda values: torch.no_grad()(lambda device: [values]),
    "partial of a closure": lambda values: functools.partial(lambda n, device: [values], 1),
}


@pytest.mark.parametrize("how", BINDINGS)
@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_bound_sources_are_snapshotted_and_followed(how, make, devices):
    values = make(2)
    resource = devres.resource(BINDINGS[how](values))
    first = plan_of(resource, devices[1])
    assert plan_of(resource, devices[1]) is first
    values += 1
    (seen,) = plan_of(resource, devices[1])
    assert first[0].tolist() == [1, 1] and seen.tolist() == [2, 2]
    assert isinstance(seen, np.ndarray) or seen.device == devices[1]
    assert stats_of(resource, devices[1]).plans == 1 and not resource.state_dict()


@pytest.mark.parametrize("how", BINDINGS)
def test_a_bound_module_is_refused(how):
    with pytest.raises(TypeError, match=r"module.*Pass the tensor to use"):
        devres.resource(BINDINGS[how](nn.Linear(1, 1)))


def test_a_module_or_its_method_is_no_factory():
    layer = nn.Linear(1, 1)
    for factory in (layer, layer.forward, functools.partial(layer.forward)):
        with pytest.raises(TypeError, match="Pass the tensor to use"):
            devres.resource(factory)


def test_a_tensor_s_own_method_is_followed(devices):
    values = torch.ones(1)
    resource = devres.resource(values.to, shareable=True)
    assert resource.get(devices[0]).item() == 1
    values += 1
    assert resource.get(devices[0]).item() == 2


def test_a_variable_that_is_assigned_later_is_followed():
    resource = devres.resource(lambda device: [values], shareable=True)
    values = None
    assert resource.get("cpu") == [None]
    for number in (1, 2):
        values = torch.tensor(number)
        assert resource.get("cpu") == [number]


@pytest.mark.parametrize("sizes", [(4, 8), ((4, 4), (8, 8))])
def test_a_lease_keeps_the_plain_values_of_a_closure(sizes):
    size = sizes[0]
    resource = devres.resource(lambda device: [size])
    lease = resource.use("cpu")
    size = sizes[1]
    with lease as plan:
        assert plan == [sizes[0]]
    assert plan_of(resource) == [sizes[1]]


def test_a_factory_may_be_recursive_and_close_over_anything():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    settings = Settings(depth=2)

    def factory(device, level=0):
        return [level] if level == settings.depth else factory(device, level + 1)

    resource = devres.resource(factory)
    assert plan_of(resource) is plan_of(resource) == [2]


@pytest.mark.parametrize("how", BINDINGS)
def test_a_deep_copy_follows_the_copied_model(how):
    model = nn.Linear(1, 1)
    model.plan = devres.resource(BINDINGS[how](model.weight))
    twin = copy.deepcopy(model)
    twin.weight.data.fill_(5)
    assert plan_of(twin.plan) == [5] and plan_of(model.plan) == [model.weight]


def test_other_variables_stay_shared_with_the_factory():
    calls, values = 0, torch.ones(1)

    def factory(device):
        nonlocal calls
        calls += 1
        return [values]

    resource = devres.resource(factory)
    assert plan_of(resource) is plan_of(resource) and calls == 1


def test_destroy_and_plan_nbytes_are_called():
    destroyed = []
    resource = devres.resource(keep, destroy=destroyed.append, plan_nbytes=lambda plan: plan[0])
    plan_of(resource, "cpu", 64)
    assert stats_of(resource).nbytes == 64
    del resource
    assert destroyed == [[64]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_a_copy_has_its_own_sources(duplicate):
    values = torch.ones(1)
    resource = devres.resource(functools.partial(keep_first, values))
    plan_of(resource)
    twin = duplicate(resource)
    values += 1
    assert not twin.plan_devices and plan_of(twin) == [1] and plan_of(resource) == [2]


def test_replicas_share_the_plans_of_a_factory_that_binds_a_parameter(devices):
    model = nn.Linear(1, 1).to(devices[0])
    weight = model.weight
    model.plan = devres.resource(lambda device: [weight])
    for replicate in (devres.replicate, nn.parallel.replicate) * 2:
        for replica, device in zip(replicate(model, devices), devices, strict=True):
            assert plan_of(replica.plan, device)[0].item() == weight.item()
    assert [stats_of(model.plan, device).builds for device in devices] == [1] * 4


def test_a_factory_must_be_callable():
    with pytest.raises(TypeError, match="factory must be a function, not list"):
        devres.resource([])
