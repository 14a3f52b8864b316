"""Random object graphs, checked by an independent walk and by their numbers."""

import collections
import dataclasses
import functools
import os
import types
import weakref

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import devres
import devres.testing
from tests.parallel.replica_support import assert_matches_model_alone, batch, without_collector

LAYERS = 3
SOAK = bool(os.environ.get("DEVRES_SOAK"))


class Box:
    def __init__(self, items):
        self.items = items

    def read(self):
        return self.items


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    items: tuple


class Row(tuple):
    pass


class Keys(dict):
    pass


def keyed(items):
    return Keys.fromkeys(Record((index, Box((item,)))) for index, item in enumerate(items))


# How to make each sort of vertex from its children, read them, and add one later if it is mutable.
SORTS = {
    "list": (list, list, list.append),
    "deque": (collections.deque, list, collections.deque.append),
    "dict": (
        lambda items: dict(enumerate(items)),
        lambda held: list(held.values()),
        lambda held, item: held.__setitem__(len(held), item),
    ),
    "object": (Box, Box.read, lambda box, item: setattr(box, "items", (*box.items, item))),
    "tuple": (lambda items: Row(items), list, None),
    "record": (Record, lambda record: record.items, None),
    "keys": (keyed, lambda held: [key.items[1].items[0] for key in held], None),
    "frozenset": (
        lambda items: frozenset(keyed(items)),
        lambda held: [box.items[0] for _, box in sorted(key.items for key in held)],
        None,
    ),
    "closure": (lambda items: lambda: items, lambda function: function(), None),
    "default": (lambda items: lambda items=items: items, lambda function: function(), None),
    "partial": (lambda items: functools.partial(lambda *a: a, *items), lambda call: call(), None),
    "method": (lambda items: Box(items).read, lambda method: method(), None),
}
READERS = {type(make(())): read for make, read, _ in SORTS.values()}

index = st.integers(0, 30)
vertices = st.lists(
    st.tuples(st.sampled_from(list(SORTS)), st.lists(index, max_size=3)), min_size=1, max_size=12
)
pairs = st.lists(st.tuples(index, index), max_size=6)


def children(vertex):
    return list(READERS[type(vertex)](vertex)) if type(vertex) in READERS else []


def reachable(starts):
    found, pending = {}, list(starts)
    while pending:
        vertex = pending.pop()
        if id(vertex) not in found:
            found[id(vertex)] = vertex
            pending += children(vertex)
    return list(found.values())


class Model(nn.Module):
    def __init__(self, vertices, back_edges, anchors):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(LAYERS))
        self.scale = nn.Parameter(torch.rand(3))
        self.register_buffer("shift", torch.rand(3))
        self.to(devres.testing.simulate(4)[0], torch.float64)
        pool, growable = [*self.own(), "text", types.SimpleNamespace(), None], []
        for sort, members in vertices:
            make, _, add = SORTS[sort]
            pool.append(make(tuple(pool[-1 - member % len(pool)] for member in members)))
            if add:
                growable.append(functools.partial(add, pool[-1]))
        for source, target in back_edges if growable else ():
            growable[source % len(growable)](pool[-1 - target % len(pool)])
        self.anchor = pool[-1]
        for layer, target in zip(self.layers, anchors, strict=True):
            vars(layer)["anchor"] = pool[-1 - target % len(pool)]

    def own(self):
        return [self, *self.layers, self.scale, self.shift]

    def anchors(self):
        return [self.anchor, *(layer.anchor for layer in self.layers)]

    def forward(self, x):
        for vertex in reachable(self.anchors()):
            if isinstance(vertex, nn.Linear):
                x = vertex(x).tanh()
            elif isinstance(vertex, torch.Tensor):
                x = x * vertex
            elif isinstance(vertex, Model):
                x = x + vertex.scale
        return x


@settings(max_examples=1000 if SOAK else 30, deadline=None, derandomize=not SOAK, database=None)
@given(vertices, pairs, st.lists(index, min_size=LAYERS, max_size=LAYERS))
def test_a_replicas_graph_mirrors_the_originals(vertices, back_edges, anchors):
    devices = devres.testing.simulate(4)
    model = Model(vertices, back_edges, anchors)
    originals = reachable(model.anchors())
    edges = [list(map(id, children(vertex))) for vertex in originals]
    own = set(map(id, model.own()))

    replica = devres.replicate(model, devices)[2]

    copies = reachable(replica.anchors())
    counterpart = dict(zip(map(id, originals), map(id, copies), strict=True))
    for original, copy in zip(model.own(), replica.own(), strict=True):
        assert counterpart.get(id(original), id(copy)) == id(copy)
    for original, copy, targets in zip(originals, copies, edges, strict=True):
        leads_to_model = not own.isdisjoint(map(id, reachable([original])))
        assert (copy is not original) == leads_to_model
        assert list(map(id, children(copy))) == [counterpart[target] for target in targets]
        assert list(map(id, children(original))) == targets
        if isinstance(copy, dict | frozenset):
            assert copy == type(copy)(list(copy.items() if isinstance(copy, dict) else copy))

    assert_matches_model_alone(model, batch(devices[0], rows=7))

    called = []
    model.register_forward_pre_hook(lambda each, _: called.extend(map(weakref.ref, each.modules())))
    wrapper = devres.DataParallel(model)
    with without_collector():
        wrapper(batch(devices[0]))
        assert [each() for each in called] == [None] * 4 * (2 + LAYERS)
