"""Host time and device memory of devres.DataParallel, against torch's.

Everything runs on four simulated devices, so the times are host overhead and say nothing about
the speed of a GPU. The garbage collector is on, and rivals take turns in short batches. Against
stock, a figure is the median ratio of neighbouring batches, which a machine's changes of speed
disturb least. It is given for the time that a call takes, and for the CPU time of all threads. The
other figures are the least CPU time of several batches.
Before a model is timed, its outputs are compared with those of the model alone.
"""

import copy
import gc
import time
import types

import numpy as np
import torch
from torch import nn

import devres
import devres.testing

MILLION = 1_000_000


def seconds_per_call(calls, rounds, batch):
    best = dict.fromkeys(calls, float("inf"))
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.process_time()
            for _ in range(batch):
                call()
            best[name] = min(best[name], (time.process_time() - start) / batch)
    return best


def clocked(step, wrapper, batch=3):
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(batch):
        step(wrapper)
    return (time.perf_counter() - wall) / batch, (time.process_time() - cpu) / batch


def report(what, detail, figure, limit=None):
    target = (
        "" if limit is None else f"target <= {limit:<4}  {'ok' if figure <= limit else 'MISSED'}"
    )
    print(f"{what:<42}{detail:<30}{figure:6.2f}   {target}")


def small_layers(device):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(100))).to(device)


def checked(wrapper, x):
    torch.testing.assert_close(wrapper(x), wrapper.module(x))
    return wrapper


def in_order(self, x):
    for layer in self.order:
        x = layer(x)
    return x


def time_against_stock(device):
    x = torch.randn(16, 8, device=device)
    model = small_layers(device)
    with_references = copy.deepcopy(model)
    with_references.order = list(with_references)
    with_references.forward = types.MethodType(in_order, with_references)
    stock = checked(nn.DataParallel(model), x)
    plain, rebound = (checked(devres.DataParallel(each), x) for each in (model, with_references))

    def compare(what, wrapper, step, limit):
        rounds = [[clocked(step, each) for each in (wrapper, stock)] for _ in range(30)]
        (ours, _), (theirs, _) = np.median(rounds, axis=0)
        elapsed, cpu = np.median([np.divide(*pair) for pair in rounds], axis=0)
        report(what, f"{ours * 1e3:.1f} ms, stock {theirs * 1e3:.1f} ms", elapsed, limit)
        report("    in CPU time", "", cpu)

    print("100 small layers: time of a call / stock's")
    compare("  forward", plain, lambda wrapper: wrapper(x), 0.7)
    compare("  forward, 101 references to rebind", rebound, lambda wrapper: wrapper(x), 0.7)
    with torch.no_grad():
        compare("  forward without gradients", plain, lambda wrapper: wrapper(x), 0.7)
    compare("  forward and backward", plain, lambda wrapper: wrapper(x).sum().backward(), None)


class Node:
    def __init__(self, layer):
        self.layer, self.previous, self.next, self.output_trace = layer, [], [], None


class Graph(nn.Module):
    """Forward uses one node, so that the time is all rebinding."""

    def __init__(self, size):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.nodes = {index: Node(self.layer) for index in range(size)}
        for index in range(1, size):
            self.nodes[index].previous.append(self.nodes[index - 1])
            self.nodes[index - 1].next.append(self.nodes[index])

    def forward(self, x):
        return self.nodes[0].next[0].layer(x)


def time_against_graph_size(device):
    x = torch.randn(16, 8, device=device)
    small, large = (checked(devres.DataParallel(Graph(n).to(device)), x) for n in (1000, 10_000))
    calls = {1000: lambda: [small(x) for _ in range(10)], 10_000: lambda: large(x)}
    few, many = (each / 10_000 for each in seconds_per_call(calls, rounds=4, batch=2).values())
    print("A graph of plain objects: 1 is linear")
    detail = f"{many * 1e6:.0f} us and {few * 1e6:.0f} us a node"
    report("  time a node, 10,000 / 1,000 nodes", detail, many / few, 1.3)


def python_walk(root):
    """The least that a search written in Python could do."""
    atoms, pending = {int, float, str}, [root]
    for container in pending:
        for part in (container, container.values()) if type(container) is dict else (container,):
            for item in part:
                if type(item) not in atoms:
                    pending.append(item)


def time_with_plain_data(device):
    x = torch.randn(16, 8, device=device)
    tables = {
        "list of floats": lambda: [float(i) for i in range(MILLION)],
        "list of strings": lambda: [str(i) for i in range(MILLION)],
        "dict of strings to ints": lambda: {str(i): i for i in range(MILLION // 2)},
        "list of pairs": lambda: [[i, -i] for i in range(MILLION // 2)],
    }
    print("A million plain values: time added to a call / a bare Python walk over them")
    for name, make in tables.items():
        bare, loaded = (devres.DataParallel(nn.Linear(8, 8).to(device)) for _ in range(2))
        table = loaded.module.table = make()
        calls = {
            "bare": lambda bare=bare: bare(x),
            "loaded": lambda loaded=loaded: loaded(x),
            "walk": lambda table=table: python_walk(table),
        }
        without, with_table, walk = seconds_per_call(calls, rounds=5, batch=2).values()
        added = with_table - without
        report(f"  {name}", f"{added * 1e3:.1f} ms, walk {walk * 1e3:.1f} ms", added / walk)


def peak_bytes(wrapper, x, devices):
    wrapper.zero_grad()
    gc.collect()
    before = [torch.accelerator.memory_allocated(device) for device in devices]
    for device in devices:
        torch.accelerator.reset_peak_memory_stats(device)
    gc.disable()  # memory must come back without it
    for _ in range(5):
        wrapper(x).sum().backward()
    gc.enable()
    peaks = map(torch.accelerator.max_memory_allocated, devices)
    return [peak - base for peak, base in zip(peaks, before, strict=True)]


def memory_against_stock(devices):
    x = torch.randn(64, 256, device=devices[0])
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(20))).to(devices[0])
    stock = peak_bytes(nn.DataParallel(model), x, devices)

    def compare(what):
        ours = peak_bytes(devres.DataParallel(model), x, devices)
        detail = f"{sum(ours) / 2**20:.1f} MiB, stock {sum(stock) / 2**20:.1f} MiB"
        report(what, detail, max(a / b for a, b in zip(ours, stock, strict=True)), 1.0)

    print("Five training steps: peak memory / stock's, on the worst device")
    compare("  plain model")
    model.order = list(model)
    model.forward = types.MethodType(in_order, model)
    compare("  replicas that refer to themselves")


def main():
    devices = devres.testing.simulate(4)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    time_against_stock(devices[0])
    time_against_graph_size(devices[0])
    time_with_plain_data(devices[0])
    memory_against_stock(devices)


if __name__ == "__main__":
    main()
