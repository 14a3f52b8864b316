"""Long-lived threads: order, cancelling, forks and the end of the process."""

import signal
import threading
import weakref
from concurrent.futures import CancelledError

import pytest

from devres.parallel.workers import Worker
from tests.parallel.replica_support import Node, without_collector
from tests.support import run_python

PATIENCE = 30


def test_jobs_run_in_order_on_one_thread():
    worker, ran = Worker("test"), []
    jobs = [worker.submit(lambda i: ran.append(i) or threading.get_ident(), i) for i in range(50)]
    assert len({job.result() for job in jobs} - {threading.get_ident()}) == 1
    assert ran == list(range(50))
    assert worker.submit(worker.is_current).result()
    assert not worker.is_current()


def test_a_job_lets_go_of_its_arguments_and_its_error():
    worker, argument = Worker("test"), Node(None)
    reference = weakref.ref(argument)
    with without_collector():
        job = worker.submit(lambda node: node.missing, argument)
        del argument
        try:
            job.result()
        except AttributeError:
            del job
        worker.submit(int).result()
        assert reference() is None


def test_closing_cancels_what_has_not_started():
    worker, started, go_on = Worker("test"), threading.Event(), threading.Event()
    running = worker.submit(lambda: started.set() or go_on.wait(PATIENCE))
    cancelled, queued = worker.submit(int), worker.submit(int)
    assert started.wait(PATIENCE)
    assert (running.cancel(), cancelled.cancel(), running.wait(0)) == (False, True, False)
    worker.close(wait=False)
    go_on.set()
    assert running.result() is True
    for job in (cancelled, queued):
        with pytest.raises(CancelledError):
            job.result()
    with pytest.raises(RuntimeError, match="closed"):
        worker.submit(int)


def test_forks_and_a_quiet_exit():
    result = run_python(
        """
        import atexit, os, signal, torch, devres, devres.testing

        def run():
            with torch.no_grad():
                torch.testing.assert_close(wrapper(x), model(x))
            return True

        atexit.register(lambda: print("late", run()))
        device = devres.testing.simulate(4)[0]
        model, x = torch.nn.Linear(3, 3).to(device), torch.randn(8, 3).to(device)
        wrapper = devres.DataParallel(model)
        run()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(0 if run() else 1)
        print("child", os.waitpid(child, 0)[1])
        wrapper(x).sum().backward()
    """,
        env={"PYTHONWARNINGS": "ignore:This process:DeprecationWarning"},
    )
    assert (result.stdout, result.stderr) == ("child 0\nlate True\n", "")


def test_ctrl_c_ends_a_process_whose_replicas_would_run_for_ever():
    result = run_python(
        """
        import signal, threading, torch, devres, devres.testing

        signal.signal(signal.SIGINT, signal.default_int_handler)
        all_running = threading.Barrier(4)

        class Endless(torch.nn.Module):
            def forward(self, x):
                if all_running.wait() == 0:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                while True:
                    x = x.sin()

        device = devres.testing.simulate(4)[0]
        devres.DataParallel(Endless())(torch.ones(8, 100, device=device))
    """,
        check=False,
    )
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith("KeyboardInterrupt\n")


def test_without_an_accelerator_the_wrapper_calls_the_module():
    run_python(
        """
        import copy, torch, devres

        model, x = torch.nn.Linear(3, 3), torch.randn(8, 3)
        model.mask = torch.ones(3)
        wrapper = copy.deepcopy(devres.DataParallel(model))
        assert torch.equal(wrapper(x), model(x)) and wrapper.in_features == 3
        assert [finding.path for finding in devres.check(wrapper)] == ["module.mask"]
    """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
