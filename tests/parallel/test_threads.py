"""A wrapper beside the user's threads, at a fork and at the end of the process."""

import signal

import pytest

from tests.support import run_python


@pytest.mark.parametrize("leaf", ["model.weight", "x"])
def test_a_thread_that_reads_a_learned_tensor_does_not_deadlock_the_wrapper(leaf):
    """In a process of its own, since a thread that hangs with the GIL stops every timer."""
    program = f"""
        import sys, threading, torch, devres, devres.testing
        from tests.support import run_together

        device = devres.testing.simulate(2)[0]
        model = torch.nn.Linear(3, 3).to(device)
        x = torch.randn(4, 3).to(device).requires_grad_()
        wrapper, done = devres.DataParallel(model), threading.Event()
        torch.testing.assert_close(wrapper(x), model(x))
        sys.setswitchinterval(1e-5)

        def work(thread):
            while thread and not done.is_set():
                {leaf}.sin()
            for _ in range(0 if thread else 100):
                wrapper(x)
            done.set()

        run_together(3, work)
    """
    run_python(program, timeout=60)


def test_forks_and_a_quiet_exit():
    result = run_python(
        """
        import atexit, os, signal, warnings, torch, devres, devres.testing

        warnings.filterwarnings("ignore", "This process", DeprecationWarning)  # about forking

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
    """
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
