"""Pool's streams. The stand-in reports every use of memory that is not ordered after the last."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import devres
from devres.parallel.pool_transfer import Courier, Parcel
from tests import cuda_double
from tests.parallel.pool_modules import PATIENCE, Calls, Planned, count_builds
from tests.parallel.ranks import Ranks
from tests.support import run_python

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.device_count() < 2, reason="needs two CUDA devices"
)
needs_stand_in = pytest.mark.skipif(not cuda_double.ACTIVE, reason="needs the stand-in's books")


def races():
    return cuda_double.take_violations() if cuda_double.ACTIVE else []


@pytest.mark.parametrize("source", ["cpu", "cuda:0"])
@pytest.mark.parametrize("output", ["cpu", "cuda:1"])
@pytest.mark.parametrize("workers", [["cuda:0", "cuda:1"], ["cuda:1", "cpu", "cuda:1"]])
def test_every_route_is_ordered_from_the_callers_streams_and_back(source, output, workers):
    module = Planned(torch.full((256,), 3.0, device="cuda:0"))
    buffer = torch.zeros(256, device=source)
    torch.cuda.synchronize(0)
    with (
        devres.Pool(module, workers, output_device=output) as pool,
        torch.cuda.Stream(0),
        torch.cuda.Stream(1),
    ):
        results = pool.map(buffer.fill_(index) for index in range(24))
        with torch.cuda.Stream(0), torch.cuda.Stream(1):  # Not those that were current at `map`.
            sums = [(result + 1).sum() for result in results]
            assert {total.device for total in sums} == {torch.device(output)}
            assert [total.item() for total in sums] == [256 * (3 * i + 1) for i in range(24)]
    assert races() == []


def test_copies_are_asynchronous_on_side_streams_and_ahead_of_the_work():
    log, to, window_is_full = [], torch.Tensor.to, threading.Event()

    def logged_to(tensor, *args, **kwargs):
        moved = to(tensor, *args, **kwargs)
        host = tensor if tensor.is_cpu else moved
        assert kwargs == {"non_blocking": True} and host.is_pinned()
        kind = "upload" if tensor.is_cpu else "download"
        log.append((kind, len(tensor), torch.cuda.current_stream(1)))
        return moved

    def work(x):
        assert window_is_full.wait(PATIENCE)
        log.append(("work", len(x), torch.cuda.current_stream(1)))
        return x * 2

    def batches():
        yield from (torch.ones(size) for size in (1, 2, 3))
        window_is_full.set()

    with (
        devres.Pool(Calls(work), [1]) as pool,
        torch.cuda.Stream(1) as callers,
        mock.patch.object(torch.Tensor, "to", logged_to),
    ):
        results = list(pool.map(batches()))
    assert [result.tolist() for result in results] == [[2.0] * size for size in (1, 2, 3)]
    assert not any(result.is_pinned() for result in results)
    steps = [(kind, size) for kind, size, _ in log]
    assert steps.index(("upload", 3)) < steps.index(("work", 2)) < steps.index(("download", 2))
    streams = {kind: stream for kind, _, stream in log}
    assert streams["work"] == callers
    assert len({stream for _, _, stream in log}) == len(set(streams.values())) == 3
    assert races() == []


def test_plans_are_shared_with_the_original_on_its_stream():
    module = Planned(torch.full((4,), 3.0, device="cuda:1"))
    module(torch.ones(4, device="cuda:1"))
    with devres.Pool(module, [1]) as pool:
        assert [y.sum().item() for y in pool.map(torch.ones(9, 4))] == [12] * 9
    assert count_builds(module.scale) == 1
    assert races() == []


def test_a_workspace_is_not_overwritten_while_it_is_downloaded():
    workspace = torch.zeros(256, device="cuda:0")
    with devres.Pool(Calls(workspace.copy_), [0]) as pool:
        results = list(pool.map(torch.full((256,), float(index)) for index in range(12)))
    assert [result.mean().item() for result in results] == list(range(12))
    assert races() == []


@needs_stand_in
def test_the_host_waits_for_events_and_never_for_a_whole_stream():
    def stream_waits():
        return sum(map(cuda_double.calls, ["cudaStreamSynchronize", "cudaDeviceSynchronize"]))

    with devres.Pool(nn.Tanh()) as pool:
        before = stream_waits()
        assert len(list(pool.map(torch.ones(20, 8)))) == 20
        assert stream_waits() == before


@needs_stand_in
@pytest.mark.parametrize(
    ("owner", "name"), [(None, None), (torch.Tensor, "record_stream"), (Parcel, "unpack")]
)
def test_an_upload_needs_both_its_wait_and_its_record_stream(owner, name):
    """On one thread, so that no wait for something else happens to put things in order."""
    careless = {"unpack": lambda self, _: self.rebuild(self.tensors)}.get(name, lambda *_: None)
    gpu, courier = torch.device("cuda:0"), Courier()
    parcel, total = Parcel.pack(torch.ones(256), pin=True), torch.zeros(256, device=gpu)
    torch.cuda.synchronize(gpu)
    torch.cuda.empty_cache()
    with mock.patch.object(owner, name, careless) if owner else contextlib.nullcontext():
        for _ in range(3):  # Each upload may get the memory of the one before.
            total += courier.send(parcel, gpu).unpack(gpu)
    assert total.mean().item() == 3
    assert bool(races()) == (owner is not None)


@needs_stand_in
def test_a_pool_leaves_other_gpus_untouched_and_exits_cleanly():
    result = run_python("""
        import itertools, torch, devres
        from tests import cuda_double

        pool = devres.Pool(torch.nn.Linear(4, 4), ["cuda:1"])
        assert len(list(pool.map(torch.ones(9, 4)))) == 9
        results = pool.map(itertools.repeat(torch.ones(4)))
        assert len(list(itertools.islice(results, 9))) == 9
        assert cuda_double.touched(1) and not cuda_double.touched(0)
    """)
    assert result.stderr == ""


ranks = Ranks(2)
end_ranks = ranks.fixture()


@ranks.test
def test_each_rank_takes_its_own_gpu_and_the_state_of_rank_0(rank):
    module = Planned(torch.full((256,), rank + 2.0))
    module.register_forward_hook(lambda _, inputs, output: (output, output.device.index))
    with devres.Pool(module, distributed=True, output_device=rank) as pool:
        results = list(pool.map(torch.full((256,), float(index)) for index in range(12)))
    expected = [(2 * index, index % 2) for index in range(12)] if rank == 0 else []
    assert [(output.mean().item(), gpu) for output, gpu in results] == expected
    assert not (cuda_double.ACTIVE and cuda_double.touched(1 - rank))
