"""The cost of a warm `with resource.use(...)` on the CPU, and of keeping a resource.

Method: each statement and its rival are timed in turn, in 200 short rounds within one process, and
the fastest round of each counts. The rival is the least that a hand-written cache could do, a dict
under a lock; for the large source it is libc's memcmp on the same number of bytes. Memory is
counted by tracemalloc for resources, and by a simulated device's allocator for snapshots.
"""

import ctypes
import threading
import timeit
import tracemalloc

import torch

import devres

ROUNDS = 200


class Plan(devres.DeviceResource):
    def build(self, device: torch.device, *args: object) -> object:
        return args


def fastest(statements: list[str], names: dict[str, object], number: int) -> list[float]:
    """Nanoseconds per execution."""
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    rounds = [[timer.timeit(number) for timer in timers] for _ in range(ROUNDS)]
    return [min(times) / number * 1e9 for times in zip(*rounds, strict=True)]


def report(case: str, ours: float, rival: float, target: float) -> None:
    verdict = "met" if ours / rival <= target else "MISSED"
    print(f"{case:34}{ours:10,.0f}{rival:10,.0f}{ours / rival:8.2f}{target:8.1f}  {verdict}")


def time_lookups() -> None:
    x = torch.zeros(4)
    large = torch.rand(2**18)
    twin = large.clone()
    memcmp = ctypes.PyDLL(None).memcmp
    memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    names = {
        "x": x,
        "lock": threading.Lock(),
        "cache": {x.device: object()},
        "bare": Plan(),
        "with_small": Plan(),
        "small": torch.rand(128),
        "with_large": Plan(),
        "large": large,
        "memcmp": memcmp,
        "a": large.data_ptr(),
        "b": twin.data_ptr(),
    }
    locked, bare = "with lock: cache[x.device]", "with bare.use(x) as plan: pass"

    print(f"{'warm lease':34}{'ns':>10}{'rival ns':>10}{'ratio':>8}{'target':>8}")
    alone, rival = fastest([bare, locked], names, 2000)
    report("no source", alone, rival, 1.0)
    small = "with with_small.use(x, small) as plan: pass"
    report("one source of 512 bytes", *fastest([small, locked], names, 2000), 2.5)
    big = "with with_large.use(x, large) as plan: pass"
    report("one source of 1 MiB", *fastest([big, "memcmp(a, b, 2**20)"], names, 20), 1.3)

    others = [Plan() for _ in range(10_000)]
    for other in others:
        with other.use(x):
            pass
    # Scaled by the rival's time in each phase, in case the machine's speed has drifted.
    crowded, rival_now = fastest([bare, locked], names, 2000)
    report("10,000 other resources, with plans", crowded * rival / rival_now, alone, 1.1)


def measure_memory() -> None:
    tracemalloc.start()
    idle = [Plan() for _ in range(1000)]
    nbytes = tracemalloc.get_traced_memory()[0] / len(idle)
    tracemalloc.stop()
    print(f"an idle resource: {nbytes:,.0f} bytes (target: under 4,096)")

    (device,) = devres.testing.simulate(1)
    source = torch.rand(2**18)
    with idle[0].use(device, source):
        copies = torch.accelerator.memory_allocated(device) / source.nbytes
    print(f"snapshots kept for a plan that holds its source: {copies:.2f} (target: 1)")


if __name__ == "__main__":
    time_lookups()
    measure_memory()
