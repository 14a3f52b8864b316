"""The threads of a wrapper at a fork and at the end of the process."""

import signal

from tests.support import run_python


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
