"""A forked child starts cold, and leaves its parent's plans alone."""

from tests.support import run_python

PROGRAM = """
import faulthandler, os, sys, threading, warnings
import torch, devres

warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
parent = os.getpid()
building, finish = threading.Event(), threading.Event()

def report(event, plan):
    here = "parent" if os.getpid() == parent else "child"
    os.write(1, f"{here} {event} {plan.name} of {plan.maker}\\n".encode())

class Plan:
    def __init__(self, name):
        self.name, self.maker = name, "parent" if os.getpid() == parent else "child"

    def __del__(self):
        report("finalises", self)

class Resource(devres.DeviceResource):
    shareable = True

    def build(self, device, name):
        if name == "slow" and os.getpid() == parent:
            building.set()
            finish.wait()
        return Plan(name)

    def destroy(self, plan):
        report("destroys", plan)

def use(name):
    with resource.use("cpu", name) as plan:
        return plan.maker

resource = Resource()
use("idle")
builder = threading.Thread(target=use, args=("slow",))
builder.start()
building.wait()
with resource.use("cpu", "leased"):
    child = os.fork()

if child == 0:
    faulthandler.dump_traceback_later(60, exit=True)
    assert not resource.plan_devices
    assert {use(name) for name in ("idle", "slow", "leased")} == {"child"}
    del resource
    sys.exit()  # through the interpreter's whole shutdown

assert os.waitpid(child, 0)[1] == 0
finish.set()
builder.join()
assert {use(name) for name in ("idle", "slow", "leased")} == {"parent"}
assert devres.registry.stats()[0].builds == 3
"""


def test_a_fork_during_a_lease_and_another_thread_s_build():
    result = run_python(PROGRAM)
    assert sorted(result.stdout.splitlines()) == [
        f"{process} {event} {name} of {process}"
        for process in ("child", "parent")
        for event in ("destroys", "finalises")
        for name in ("idle", "leased", "slow")
    ]
    assert not result.stderr
