"""The interpreter ends quietly with plans, leases and workers still alive."""

import os

from tests.support import run_python

# Importing everything for each run would be slow, so each is forked after that. It still goes
# through the whole shutdown. `make soak` starts a hundred from nothing instead.
PROGRAM = """
import faulthandler, gc, itertools, os, sys, threading
import finufft, numpy, pyfftw, torch
import devres, devres.nufft
from devres import DataParallel, Pool
from devres.nufft.convolution.workspace import BufferLayout, Workspace

torch.set_num_threads(1)
devices = devres.testing.simulate(2)
gc.freeze()
for run in range(1, int(sys.argv[1])):
    if (child := os.fork()) == 0:
        break
    assert os.waitpid(child, 0)[1] == 0, f"run {run} failed"
faulthandler.enable()

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(8))
        self.op = devres.nufft.Nufft(torch.rand(1, 5), (8,), backend="finufft")

    def forward(self, x):
        return self.op(self.gain * x).abs()

def keep_convolving():  # on arrays, since torch itself aborts if it is running in a daemon thread
    plan = Workspace(BufferLayout((8, 8), torch.complex64, "pyfftw", lanes=2, whole_images=True))
    kernel, (images, out) = numpy.ones((1, 1, 16, 16), "f"), numpy.ones((2, 500, 1, 8, 8), "F")
    while True:
        plan.apply(kernel, numpy.zeros((1, 1, 3), "i"), images, None, out, False, False)
        convolving.set()

def keep_looking_up():
    for size in itertools.count():
        with scratch.use("cpu", size % 2):
            busy.set()

model, x, busy = Model().to(devices[0]), torch.ones(2, 8), threading.Event()
scratch = devres.resource(lambda device, size: [size], destroy=list.clear)
lease = scratch.use("cpu", 9)
lease.__enter__()
results = Pool(model, devices).map(itertools.repeat(x))
next(results)
threading.Thread(target=keep_looking_up, daemon=True).start()
busy.wait()
convolving = threading.Event()
threading.Thread(target=keep_convolving, daemon=True).start()
convolving.wait()
parallel = DataParallel(model)
parallel(x).sum().backward()
print("done")
"""


def test_exit_is_clean_many_times_in_a_row():
    processes, forks = (100, 1) if os.environ.get("DEVRES_SOAK") else (1, 5)
    for _ in range(processes):
        result = run_python(PROGRAM, forks, timeout=280)
        assert result.stderr == ""
        assert result.stdout == "done\n" * forks


def test_a_daemon_thread_may_be_building_when_the_interpreter_ends():
    """As it will be if it uses a resource at all, since exit releases the plans."""
    program = """
        import itertools, os, threading, devres

        for run in range(20 if os.environ.get("DEVRES_SOAK") else 3):
            if (child := os.fork()) == 0:
                break
            assert os.waitpid(child, 0)[1] == 0, f"run {run} failed"

        def keep_building():
            for size in itertools.count():
                with scratch.use("cpu", size):
                    if size > 2 * scratch.max_plans:
                        evicting.set()

        scratch, evicting = devres.resource(lambda device, size: [size]), threading.Event()
        threading.Thread(target=keep_building, daemon=True).start()
        evicting.wait()
    """
    assert run_python(program).stderr == ""
