"""Whatever leads to the model leads, in a replica, to the replica."""

import collections
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import sys
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import devres
from tests.parallel.replica_support import Calls, Holder, Node, assert_matches_model_alone, batch

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    peers: object = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


class PrivateSlot:
    __slots__ = ("__value", "unset")

    def __init__(self, value):
        self.__value = value

    def run(self, x):
        return self.__value(x)


class SealedList(list):
    def __init__(self, first, second):
        super().__init__([first])
        self.second = second

    def refuse(self, *args):
        raise AssertionError("a subclass's own code ran")

    __setitem__ = __copy__ = __reduce_ex__ = __iter__ = append = extend = clear = refuse


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Delegate:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def apply(layer, x):
    return layer(x)


def closure(layer):
    return lambda x: layer(x)


def recursive_closure(layer):
    def run(x, depth=2):
        return run(x, depth - 1) if depth else layer(x)

    return run


def object_array(layer):
    array = np.empty((2, 2), object)
    array[0, 1], array[1, 0] = layer, [1, 2]
    return array.T


def itself(held):
    return held


def first(held):
    return next(iter(held))


ROUTES = {
    "directly": (itself, itself),
    "bound method": (lambda layer: layer.forward, itself),
    "__call__": (lambda layer: layer.__call__, itself),
    "partial argument": (lambda layer: functools.partial(apply, layer), itself),
    "partial keyword": (lambda layer: functools.partial(lambda x, f: f(x), f=layer), itself),
    "partial function": (functools.partial, itself),
    "closure": (closure, itself),
    "recursive closure": (recursive_closure, itself),
    "default": (lambda layer: lambda x, f=layer: f(x), itself),
    "keyword default": (lambda layer: lambda x, *, f=layer: f(x), itself),
    "decorated": (lambda layer: torch.enable_grad()(layer.forward), itself),
    "lru_cache": (lambda layer: functools.cache(lambda: layer), lambda held: held()),
    "built-in method": (lambda layer: {"a": layer}.get, lambda held: held("a")),
    "method wrapper": (lambda layer: (layer,).__getitem__, lambda held: held(0)),
    "list": (lambda layer: [layer], first),
    "tuple": (lambda layer: (layer,), first),
    "set": (lambda layer: {layer}, first),
    "frozenset": (lambda layer: frozenset([layer]), first),
    "deque": (lambda layer: collections.deque([layer], 3), first),
    "dict value": (lambda layer: {"a": layer}, lambda held: held["a"]),
    "dict key": (lambda layer: {layer: 1}, first),
    "OrderedDict": (lambda layer: collections.OrderedDict({layer: 1}), first),
    "Counter": (lambda layer: collections.Counter([layer]), first),
    "default_factory": (lambda layer: collections.defaultdict(lambda: layer), lambda d: d["new"]),
    "ChainMap": (lambda layer: collections.ChainMap({}, {layer: 1}), first),
    "UserList": (lambda layer: collections.UserList([layer]), first),
    "mapping proxy": (lambda layer: types.MappingProxyType({layer: 1}), first),
    "dict view": (lambda layer: {1: layer}.values(), first),
    "OrderedDict view": (lambda layer: collections.OrderedDict(a=layer).values(), first),
    "namedtuple": (lambda layer: Pair(0, layer), lambda held: held.second),
    "list subclass": (lambda layer: SealedList(layer, 0), lambda held: held[0]),
    "subclass attribute": (lambda layer: SealedList(0, layer), lambda held: held.second),
    "attribute dict": (lambda layer: AttributeDict(a=layer), lambda held: held.a),
    "namespace": (lambda layer: types.SimpleNamespace(a=layer), lambda held: held.a),
    "frozen dataclass": (Frozen, lambda held: held.value),
    "slotted dataclass": (Slotted, lambda held: held.value),
    "private slot": (PrivateSlot, lambda held: held.run),
    "__getattr__": (Delegate, lambda held: held.forward),
    "cell": (types.CellType, lambda held: held.cell_contents),
    "object array": (object_array, lambda held: held[1, 0]),
    "unregistered module": (lambda layer: nn.Sequential(layer, nn.Tanh()), itself),
    "weak reference": (weakref.ref, lambda held: held()),
    "weak proxy": (weakref.proxy, itself),
    "weak method": (lambda layer: weakref.WeakMethod(layer.forward), lambda held: held()),
    "WeakSet": (lambda layer: weakref.WeakSet([layer]), first),
    "weak keys": (lambda layer: weakref.WeakKeyDictionary({layer: 1}), first),
    "weak values": (lambda layer: weakref.WeakValueDictionary(a=layer), lambda held: held["a"]),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_to_a_layer_gives_the_models_own_numbers(route, devices):
    hold, fetch = ROUTES[route]
    model = Holder(lambda model: hold(model.layer), fetch).to(devices[0])
    held = model.held
    assert_matches_model_alone(model, batch(devices[0]))
    assert type(devres.replicate(model, devices)[1].held) is type(held)
    assert model.held is held


def test_parameters_buffers_siblings_and_parents(devices):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(devices[0])
    model[0].links = [model, model[1], model[1].weight, model[1].running_mean]
    for replica in devres.replicate(model, devices):
        expected = [replica, replica[1], replica[1].weight, replica[1].running_mean]
        assert list(map(id, replica[0].links)) == list(map(id, expected))


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_hooks_see_their_own_replica(kind, devices):
    model = Calls(lambda self, x: self.layer(x)).to(devices[0])
    seen = []
    register = getattr(model.layer, f"register_{kind}")
    register(lambda layer, *args: seen.append(layer is model.layer))
    assert_matches_model_alone(model, batch(devices[0]))
    assert seen == [True] * (1 + len(devices))


def test_only_the_way_to_a_reference_is_copied(devices):
    model = Holder(lambda model: {"node": Node(model.layer), "log": [], "other": Node(None)})
    model.settings, model.mask = {"sizes": [1, 2]}, torch.ones(3)
    model.held["node"].extras = (model.settings, model.mask, closure(model.settings))
    model.alias = model.held["node"]
    one, two = devres.replicate(model.to(devices[0]), devices[:2])
    assert one.alias is one.held["node"] is not two.alias
    assert one.alias.extras is model.alias.extras
    assert one.held["log"] is model.held["log"]
    assert one.held["other"] is model.held["other"]
    assert (one.settings, one.mask) == (model.settings, model.mask)
    assert model.alias.layer is model.layer


def test_a_closure_still_shares_its_other_variables(devices):
    calls = 0
    layer = nn.Linear(2, 2).to(devices[0])

    def count():
        nonlocal calls
        calls += 1
        return layer

    layer.count = count
    assert [each.count() is each for each in devres.replicate(layer, devices)] == [True] * len(
        devices
    )
    assert calls == len(devices)


def test_containers_keep_their_settings(devices):
    ordered = collections.OrderedDict(a=1, b=2)
    model = Holder(lambda m: (collections.deque([m], 2), ordered, AttributeDict(a=m)))
    ordered["c"] = model
    ordered.move_to_end("a")
    ring, ordered_copy, entries = devres.replicate(model.to(devices[0]), devices)[1].held
    assert ring.maxlen == 2
    assert list(ordered_copy) == ["b", "c", "a"]
    entries.b = 1
    assert entries["b"] == 1


def test_keys_that_hash_by_value_can_be_looked_up(devices):
    def hold(model):
        key = Frozen(frozenset([Frozen((model.layer, 1))]))
        return {key: "found", (model.layer,): "too"}, frozenset([key])

    replica = devres.replicate(Holder(hold).to(devices[0]), devices)[1]
    key = Frozen(frozenset([Frozen((replica.layer, 1))]))
    assert replica.held == ({key: "found", (replica.layer,): "too"}, frozenset([key]))


def test_keys_that_hash_by_value_may_form_a_cycle(devices):
    def hold(model):
        one, two = Frozen(model), Frozen(model.layer)
        object.__setattr__(one, "peers", frozenset([two]))
        object.__setattr__(two, "peers", {one})
        return one

    replica = devres.replicate(Holder(hold).to(devices[0]), devices)[1]
    assert Frozen(replica.layer) in replica.held.peers
    assert Frozen(replica) in first(replica.held.peers).peers


def test_a_copy_that_is_only_weakly_held_stays_alive(devices):
    model = Holder()
    trainer = Node(model.layer)
    model.trainer = weakref.ref(trainer)
    replica = devres.replicate(model.to(devices[0]), devices)[1]
    assert replica.trainer().layer is replica.layer


def test_an_optimizer_and_its_scheduler_can_be_attributes(devices):
    model = Holder().to(devices[0])
    model.optimizer = torch.optim.Adam(model.parameters())
    model.scheduler = torch.optim.lr_scheduler.StepLR(model.optimizer, 1)
    assert_matches_model_alone(model, batch(devices[0]))
    model.optimizer.step()
    assert_matches_model_alone(model, batch(devices[0]))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda inner: [inner], first),
        (lambda inner: (inner,), first),
        (Node, lambda node: node.layer),
        (lambda inner: lambda: inner, lambda function: function()),
    ],
)
def test_depth_is_not_limited_by_the_stack(wrap, unwrap, devices):
    depth = 3 * sys.getrecursionlimit()
    model = Holder(lambda m: functools.reduce(lambda held, _: wrap(held), range(depth), m.layer))
    replica = devres.replicate(model.to(devices[0]), devices[:2])[1]
    assert (
        functools.reduce(lambda held, _: unwrap(held), range(depth), replica.held) is replica.layer
    )


def test_the_model_as_a_global_of_a_script(devices):
    script = {"model": Holder().to(devices[0])}
    exec("model.forward = lambda x: [model.layer(x) for _ in range(1)][0]", script)
    assert_matches_model_alone(script["model"], batch(devices[0]))

    exec("def count(x):\n global calls\n calls = 1\n return model.layer(x)", script)
    script["model"].forward = script["count"]
    with pytest.raises(TypeError, match=r"'forward'.*assigns to a global.*'model'"):
        devres.replicate(script["model"], devices)


class Owner:
    def __init__(self, layer):
        self.layer = layer

    def __del__(self):
        pass


class Proxy:
    def __init__(self, target):
        self.target = target

    @property
    def __dict__(self):
        return vars(self.target)


@pytest.mark.parametrize(
    "make",
    [
        lambda layer: (each for each in [layer]),
        lambda layer: itertools.cycle([layer]),
        lambda layer: threading.Thread(target=layer.forward),
        lambda layer: layer.parameters(),
        Owner,
        Proxy,
    ],
)
def test_what_cannot_be_copied_is_refused_with_its_path(make, devices):
    model = nn.Sequential(Holder(lambda model: {"a": [0, Node(make(model.layer))]}))
    with pytest.raises(TypeError, match=r"0\.held\['a'\]\[1\]\.layer"):
        devres.replicate(model.to(devices[0]), devices)


def test_what_cannot_be_copied_is_shared_if_it_leads_elsewhere(devices):
    model = Holder().to(devices[0])
    try:
        model.layer.missing  # noqa: B018
    except AttributeError:
        traceback = sys.exc_info()[2]
    model.things = [threading.Lock(), itertools.count(), Owner(1), logging.getLogger(), traceback]
    assert devres.replicate(model, devices)[1].things is model.things


def test_a_trainer_is_shared(devices):
    class Trainer(type("Trainer", (), {"__module__": "lightning.pytorch.trainer.trainer"})):
        pass

    model = Holder(lambda model: Trainer()).to(devices[0])
    model.held.profiler = Owner(model)
    assert devres.replicate(model, devices)[1].held is model.held


class Colour(enum.Enum):
    RED = 1


LARGE = {
    "floats": lambda n: [float(i) for i in range(n)],
    "strings": lambda n: {str(i): str(-i) for i in range(n)},
    "rows": lambda n: [(i, [np.float32(i), {"a": None}]) for i in range(n)],
    "set": lambda n: set(range(n)),
    "deque": lambda n: collections.deque(range(n)),
    "enums": lambda n: [Colour.RED] * n,
    "one reference": lambda n: [*range(n), Holder],
}


@pytest.mark.parametrize("name", LARGE)
def test_plain_data_takes_no_python_step_per_item(name, devices):
    def lines_run(size):
        model = Holder().to(devices[0])
        model.table = LARGE[name](size)
        if name == "one reference":
            model.table.append(model.layer)
        devres.replicate(model, devices)
        lines = itertools.count()

        def trace(frame, event, argument):
            next(lines)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            devres.replicate(model, devices)
        finally:
            sys.settrace(previous)
        return next(lines)

    assert lines_run(20_000) < lines_run(100) + 1000


@pytest.mark.parametrize("filler", [[0.5] * 300, [0.5, "a"] * 150], ids=["one class", "two"])
@pytest.mark.parametrize("position", [0, 63, 64, 65, 300])
def test_one_reference_is_found_anywhere_in_a_long_table(filler, position, devices):
    model = Holder().to(devices[0])
    items = [*filler[:position], model.layer, *filler[position:]]
    model.items, model.rows = items, [[item] for item in items]
    model.by_name = {str(index): item for index, item in enumerate(items)}
    model.as_keys = {item if item is model.layer else index: 0 for index, item in enumerate(items)}
    replica = devres.replicate(model, devices)[1]
    assert replica.items[position] is replica.rows[position][0] is replica.layer
    assert replica.by_name[str(position)] is list(replica.as_keys)[position] is replica.layer


def test_rows_that_point_back_at_their_table_are_searched_in_linear_time(devices):
    def values_read(size):
        model = Holder().to(devices[0])
        model.table = [model.layer]
        model.table += [{"table": model.table} for _ in range(size)]
        counts, referents = [], gc.get_referents

        def counted(*objects):
            counts.append(len(found := referents(*objects)))
            return found

        with mock.patch.object(gc, "get_referents", counted):
            replica = devres.replicate(model, devices[:1])[0]
        assert replica.table[-1]["table"][0] is replica.layer
        return sum(counts)

    assert values_read(1000) < 20 * 1000


def test_plain_data_that_is_shared_or_circular_is_searched_in_bounded_time(devices):
    model = Holder().to(devices[0])
    model.layers = [0] * 40
    for _ in range(12):
        model.layers = [list(model.layers) for _ in range(40)]
    model.loop = []
    model.loop += [model.loop] * 1000
    replica = devres.replicate(model, devices)[1]
    assert replica.layers is model.layers
    assert replica.loop is model.loop
