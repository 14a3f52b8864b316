"""Replicas that store results where the others can read them draw a warning."""

import collections
import dataclasses
import threading
import types
import warnings

import pytest
import torch
from torch import nn

import devres
from tests.parallel.pool_modules import PATIENCE


@dataclasses.dataclass(slots=True)
class Output:
    value: torch.Tensor


class Features(nn.Module):
    """A hook calls `store(self, output)`, and all replicas have done so before any goes on."""

    def __init__(self, store, fetch=lambda self, output: output):
        super().__init__()
        self.layer, self.fetch = nn.Identity(), fetch
        self.features, self.state, self.slots, self.log = {}, types.SimpleNamespace(), [0] * 3, []
        self.groups, self.recent = collections.defaultdict(list), collections.deque(maxlen=2)
        self.latest, self.workspace = collections.deque(maxlen=1), torch.zeros(1)
        self.both = threading.Barrier(2)
        self.layer.register_forward_hook(lambda _, __, output: (store(self, output), None)[1])

    def forward(self, x):
        output = self.layer(x)
        self.both.wait(PATIENCE)
        return self.fetch(self, output)


@pytest.fixture(params=["Pool", "DataParallel"])
def run(request, devices):
    """Yields the model's results for 0, 1, 2 and so on, computed two at a time."""

    def results(model, count):
        batches = torch.arange(float(count)).view(-1, 1)
        if request.param == "Pool":
            with devres.Pool(model, devices[:2]) as pool:
                yield from map(int, pool.map(batches))
        else:
            wrapper = devres.DataParallel(model, [0, 1])
            for pair in batches.view(-1, 2):
                yield from map(int, wrapper(pair))

    return results


@pytest.mark.parametrize(
    ("store", "place"),
    [
        (lambda self, y: self.features.update(a=y), r"features\['a'\]"),
        (lambda self, y: self.features.update(a=(y.cpu().numpy(), 1)), r"features\['a'\]"),
        (lambda self, y: self.features.update(a={"out": y}), r"features\['a'\]"),
        (lambda self, y: self.features.update(a=y.max(0)), r"features\['a'\]"),
        (lambda self, y: self.features.update(a=Output(y)), r"features\['a'\]"),
        (lambda self, y: self.features.setdefault("x", {}).update(a=y), r"features\['x'\]"),
        (lambda self, y: self.latest.append(y), r"latest\[-1\]"),
        (lambda self, y: self.workspace.copy_(y), "workspace, but all replicas share this Tensor"),
        (lambda self, y: setattr(self.state, "last", y), r"state\.last"),
        (lambda self, y: self.slots.__setitem__(2, y), r"slots\[2\]"),
        (lambda self, y: self.slots.__setitem__(2, y.item()), r"slots\[2\]"),
    ],
)
def test_the_warning_names_the_place_before_the_first_result(store, place, run):
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match=place):
        next(run(Features(store), 2))


def test_an_entry_under_a_number_is_named_once_when_it_is_overwritten(devices):
    wrapper = devres.DataParallel(Features(lambda self, y: self.features.update({7: y})), [0, 1])
    with pytest.warns(RuntimeWarning, match=r"features\[7\]") as seen:
        for _ in range(4):
            wrapper(torch.ones(2))
    assert len(seen) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("store", "count"),
    [
        (lambda self, y: self.log.append(y), lambda self: len(self.log)),
        (lambda self, y: self.groups["a"].append(y), lambda self: len(self.groups["a"])),
        (lambda self, y: self.features.update({int(y): y}), lambda self: len(self.features)),
        (
            lambda self, y: self.features.setdefault("x", {}).update({int(y): y}),
            lambda self: len(self.features["x"]),
        ),
        (lambda self, y: self.recent.append(y), lambda self: 3 * len(self.recent)),
    ],
)
def test_collecting_works_in_silence(store, count, run):
    model = Features(store)
    assert list(run(model, 6)) == list(range(6))
    assert count(model) == 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "key",
    [
        lambda y: y.device,
        lambda y: y.device.index,
        lambda y: f"a on {y.device}",
        lambda y: ("a", threading.get_ident()),
    ],
)
def test_an_entry_for_each_device_or_thread_is_right_and_silent(key, run):
    model = Features(
        lambda self, y: self.features.update({key(y): y}), lambda self, y: self.features[key(y)]
    )
    assert list(run(model, 6)) == list(range(6))


@pytest.mark.filterwarnings("error")
def test_the_advised_cure_gives_right_results(run):
    model = Features(lambda self, y: self.features.update(a=y), lambda self, _: self.features["a"])
    model.register_forward_pre_hook(lambda self, _: setattr(self, "features", {}))
    assert list(run(model, 6)) == list(range(6))


@pytest.mark.filterwarnings("error")
def test_one_worker_has_nobody_to_share_with():
    model = Features(lambda self, y: self.features.update(a=y), lambda self, _: self.features["a"])
    model.both = threading.Barrier(1)
    with devres.Pool(model, ["cpu"]) as pool:
        assert list(map(int, pool.map(torch.arange(6)))) == list(range(6))


@pytest.mark.filterwarnings("error")
def test_what_a_resource_memoises_is_meant_to_be_shared(run):
    class Memo(devres.DeviceResource):
        def __init__(self):
            super().__init__()
            self.memo = {}

        def build(self, device):
            return self.memo.setdefault("one", torch.ones(())).to(device)

    def scaled(self, y):
        with self.memo.use(y) as one:
            return y * one

    model = Features(lambda self, y: None, scaled)
    model.memo = Memo()
    assert list(run(model, 4)) == list(range(4))
