"""How a pool fails, stops and ends."""

import gc
import itertools
import signal
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import devres
from devres.testing import set_capacity
from tests.parallel.pool_modules import PATIENCE, Calls, numbered
from tests.support import run_python, run_together


def pool_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("devres-pool")}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


class Gate:
    """Lets batch 0 through once all eight are queued, and holds the others until it is opened."""

    def __init__(self):
        self.queued, self.opened = threading.Event(), threading.Event()
        self.holding = threading.Semaphore(0)
        self.started, self.finished = [], []

    def batches(self):
        for index in itertools.count():
            if index == 7:
                self.queued.set()
            yield index

    def __call__(self, index):
        self.started.append(index)
        if index == 0:
            assert self.queued.wait(PATIENCE)
        else:
            self.holding.release()
            assert self.opened.wait(PATIENCE)
        self.finished.append(index)
        return index

    def wait_until_two_are_held(self):
        assert all(self.holding.acquire(timeout=PATIENCE) for _ in range(2))

    def open_soon(self):
        """Whoever does not wait for the held batches gets ahead of this."""
        threading.Timer(0.2, self.opened.set).start()


def test_a_failing_batch_raises_its_own_error_after_every_earlier_result(devices):
    failure, has_failed, failed_on = ZeroDivisionError("five"), threading.Event(), []

    def fail_first(x):
        if x == 5:
            failed_on.append(x.device)
            has_failed.set()
            raise failure
        if x == 0:
            assert has_failed.wait(PATIENCE)
        return x

    with devres.Pool(Calls(fail_first), devices) as pool:
        seen = []
        with pytest.raises(ZeroDivisionError) as caught:
            seen.extend(map(int, pool.map(numbered(100))))
        assert caught.value is failure
        assert failure.__notes__ == [f"Raised by batch 5 on {failed_on[0]}."]
        assert seen == [0, 1, 2, 3, 4]
        assert list(map(int, pool.map(numbered(5)))) == [0, 1, 2, 3, 4]


def test_of_two_failures_the_earlier_batch_is_raised():
    later_has_failed = threading.Event()

    def fail(index):
        if index == 0:
            assert later_has_failed.wait(PATIENCE)
        later_has_failed.set()
        raise KeyError(index)

    with devres.Pool(Calls(fail), ["cpu", "cpu"]) as pool, pytest.raises(KeyError) as caught:
        list(pool.map(range(2)))
    assert caught.value.args == (0,)


@pytest.mark.parametrize(
    ("kind", "raised"), [(StopIteration, RuntimeError), (SystemExit, SystemExit)]
)
def test_no_exception_passes_for_the_end_of_the_results(kind, raised):
    def fail(index):
        if index == 2:
            raise kind

    with devres.Pool(Calls(fail), ["cpu"]) as pool:
        with pytest.raises(raised):
            list(pool.map(range(5)))
        assert list(pool.map(range(2))) == [None, None]


def test_a_batch_too_large_for_its_device_fails_in_its_turn(devices):
    set_capacity(devices[0], torch.accelerator.memory_allocated(0) + 100_000)
    batches = [torch.ones(size) for size in (1, 2, 1_000_000, 4)]
    with devres.Pool(Calls(torch.sum), devices[:1]) as pool:
        seen = []
        with pytest.raises(torch.OutOfMemoryError, match="batch 2 on sim:0"):
            seen.extend(map(int, pool.map(batches)))
        assert seen == [1, 2]


def test_an_error_in_the_input_follows_the_batches_before_it():
    def broken():
        yield from numbered(3)
        raise OSError("bad file")

    with devres.Pool(nn.Identity()) as pool:
        seen = []
        with pytest.raises(OSError, match="bad file"):
            seen.extend(map(int, pool.map(broken())))
        assert seen == [0, 1, 2]
        assert len(list(pool.map(numbered(3)))) == 3


def test_an_abandoned_iterator_waits_for_running_batches_and_starts_no_more():
    gate = Gate()
    with devres.Pool(Calls(gate), ["cpu", "cpu"]) as pool:
        for _ in pool.map(gate.batches()):
            gate.wait_until_two_are_held()
            gate.open_soon()
            break
        assert sorted(gate.finished) == [0, 1, 2]
        assert list(pool.map([99])) == [99]
        assert sorted(gate.started) == [0, 1, 2, 99]


def test_ctrl_c_waits_for_running_batches_and_starts_no_more():
    gate = Gate()

    def interrupt():
        gate.wait_until_two_are_held()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        gate.open_soon()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with devres.Pool(Calls(gate), ["cpu", "cpu"]) as pool:
            results = pool.map(gate.batches())
            next(results)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, interrupt).start()
                next(results)
            assert sorted(gate.finished) == [0, 1, 2]
            assert list(pool.map([99])) == [99]
            assert sorted(gate.started) == [0, 1, 2, 99]
    finally:
        signal.signal(signal.SIGINT, previous)


def test_the_collector_does_not_wait_for_a_running_batch(no_collector):
    gate = Gate()
    with devres.Pool(Calls(gate), ["cpu", "cpu"]) as pool:
        cycle = [pool.map(gate.batches())]
        cycle.append(cycle)
        next(cycle[0])
        gate.wait_until_two_are_held()
        del cycle
        gc.collect()
        assert gate.finished == [0]
        gate.opened.set()
        assert list(pool.map([99])) == [99]
    assert sorted(gate.started) == [0, 1, 2, 99]


def test_stopping_early_leaves_the_callers_generator_open():
    source = (index for index in range(100))
    with devres.Pool(nn.Identity(), ["cpu"]) as pool:
        assert next(pool.map(source)) == 0
    assert 1 <= next(source) <= 4


@pytest.mark.parametrize("ending", ["exhausted", "abandoned", "unread", "failed"])
def test_device_memory_is_returned_without_the_collector(ending, devices, no_collector):
    def forward(self, x):
        if ending == "failed" and x[0] >= 9:
            if x[0] < 12:
                three_fail.wait(PATIENCE)
            raise KeyError
        return self.weight @ x

    module, three_fail = nn.Linear(64, 64), threading.Barrier(3)
    module.forward = types.MethodType(forward, module)  # Each replica is then a cycle.
    before = [torch.accelerator.memory_allocated(device) for device in devices]
    with devres.Pool(module, devices) as pool:
        results = pool.map(torch.full((64,), float(index)) for index in range(40))
        assert torch.accelerator.memory_allocated(0) > before[0]
        try:
            list(itertools.islice(results, {"abandoned": 5, "unread": 0}.get(ending)))
        except KeyError:
            assert ending == "failed"
        del results
    assert [torch.accelerator.memory_allocated(device) for device in devices] == before


def test_a_delivered_result_is_not_kept(no_collector):
    with devres.Pool(nn.Identity()) as pool:
        results = pool.map(numbered(50))
        delivered = [weakref.ref(next(results)) for _ in range(30)]
        assert not any(result() is not None for result in delivered[:-1])


def test_threads_end_when_the_pool_closes(devices):
    before = pool_threads()
    with devres.Pool(nn.Identity(), devices) as pool:
        assert len(pool_threads() - before) == 4
    assert pool_threads() <= before
    pool.close()


def test_threads_end_with_the_last_reference_to_the_pool(no_collector):
    before = pool_threads()
    results = devres.Pool(nn.Identity(), ["cpu", "cpu"]).map(range(20))
    threads = pool_threads() - before
    assert list(results) == list(range(20))
    for thread in threads:
        thread.join(PATIENCE)
    assert len(threads) == 2
    assert pool_threads() <= before


def test_a_pool_can_be_collected_by_a_thread_that_is_just_starting(no_collector, monkeypatch):
    garbage = [devres.Pool(nn.Identity(), ["cpu"])]
    garbage.append(garbage)
    del garbage
    start, outcomes = threading.Thread.start, []

    def collect_elsewhere_then_start(thread):
        collector = threading.Thread(target=gc.collect, daemon=True)
        start(collector)
        collector.join(5)
        outcomes.append(collector.is_alive())
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", collect_elsewhere_then_start)
    devres.Pool(nn.Identity(), ["cpu"]).close()
    assert outcomes == [False]


def test_use_after_closing_is_named():
    with devres.Pool(nn.Identity()) as pool:
        unread, begun = pool.map(range(9)), pool.map(range(9))
        next(begun)
    for use in (lambda: pool.map([1]), pool.__enter__, unread.__next__, begun.__next__):
        with pytest.raises(RuntimeError, match="Pool is closed"):
            use()


def test_closing_from_another_thread_wakes_the_reader():
    gate = Gate()
    pool = devres.Pool(Calls(gate), ["cpu", "cpu"])

    def read_or_close(role):
        if role == 0:
            with pytest.raises(RuntimeError, match="Pool is closed"):
                list(pool.map(gate.batches()))
        else:
            gate.wait_until_two_are_held()
            gate.open_soon()
            pool.close()

    run_together(2, read_or_close)
    assert sorted(gate.started) == sorted(gate.finished) == [0, 1, 2]


def test_several_threads_can_share_a_pool():
    with devres.Pool(Calls(lambda x: x * 2)) as pool:
        results = run_together(6, lambda i: [int(y) for y in pool.map(torch.arange(50) + i)])
    assert results == [list(range(2 * i, 2 * i + 100, 2)) for i in range(6)]


def test_a_module_that_uses_its_own_pool_is_refused():
    pool = devres.Pool(Calls(lambda x: list(pool.map([x]))), ["cpu"])
    with pool, pytest.raises(RuntimeError, match="wait for itself"):
        list(pool.map([1]))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"devices": []}, ValueError, "list of devices is empty"),
        ({"devices": 2}, TypeError, "an index or a count"),
        ({"devices": ["sim:99"]}, ValueError, "sim:99 does not exist.* cpu, sim:0"),
        ({"devices": [-1]}, ValueError, "-1 does not exist"),
        ({"devices": ["gpu"]}, ValueError, "'gpu' is not a device"),
        ({"devices": ["meta"]}, ValueError, "meta device"),
        ({"devices": [None]}, TypeError, "not None"),
        ({"output_device": "cuda:0"}, ValueError, "output_device: the device cuda:0"),
        ({"module": torch.sin}, TypeError, "Wrap a function"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        devres.Pool(**{"module": nn.Identity(), **arguments})


@pytest.mark.parametrize(
    ("module", "batches", "error", "words"),
    [
        (nn.Identity(), 3, TypeError, "iterable of batches"),
        (nn.Linear(1, 1, device="meta"), [], ValueError, "'weight' is on the meta device"),
        (nn.LazyLinear(1), [], ValueError, "'weight' is not initialised"),
    ],
)
def test_what_cannot_be_mapped_is_named_at_the_call(module, batches, error, words):
    with devres.Pool(module) as pool, pytest.raises(error, match=words):
        pool.map(batches)


PLAIN_PROCESS = """
    import atexit, copy, itertools, os, warnings, torch, devres
    from torch.utils.data import DataLoader

    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads

    @atexit.register
    def too_late():
        try:
            devres.Pool(torch.nn.Identity())
        except RuntimeError as error:
            print("interpreter exits" in str(error))

    class Work(torch.nn.Module):
        def forward(self, x):
            for _ in range(200):
                y = torch.ones(100, 100) @ torch.ones(100, 100)
            return x

    model, x = torch.nn.Linear(3, 3), torch.randn(8, 3)
    wrapper = copy.deepcopy(devres.DataParallel(model))  # It has no device, so calls the module.
    assert torch.equal(wrapper(x), model(x)) and wrapper.in_features == 3

    pool = devres.Pool(Work())
    assert pool.devices == [torch.device("cpu")]
    loader = DataLoader(range(6), batch_size=2, num_workers=1, multiprocessing_context="fork")
    assert torch.cat(list(pool.map(loader))).tolist() == list(range(6))

    busy = devres.Pool(Work(), ["cpu", "cpu"])
    unfinished = busy.map(itertools.count())
    next(unfinished)
    unread = pool.map(range(3))

    if (child := os.fork()) == 0:
        for use in (lambda: pool.map([1]), unfinished.__next__):
            try:
                use()
            except RuntimeError as error:
                print("before a fork" in str(error))
        busy.close()
        print(list(devres.Pool(torch.nn.Identity()).map([1, 2])), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert [next(unfinished) for _ in range(9)] == list(range(1, 10))
"""


def test_a_plain_process_forks_and_exits_cleanly_with_live_pools():
    result = run_python(PLAIN_PROCESS, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout.splitlines() == ["True", "True", "[1, 2]", "True"]
    assert result.stderr == ""
