"""A warm lease on a CUDA device: without sources, and with 1.6 MB of points in both checking modes.

Each figure is the least of interleaved rounds, less the cost of calling an empty function. The
yardstick is `torch.cuda.current_stream()`, which a cache written in Python must call to be right
about streams. Everything is timed on the default stream and on a side stream, where a hit also
asks the driver about graph capture. A lease by content, which runs the compare kernel, is set
against `torch.equal`, also on a source of 96 MB.

The host's share can be measured without a GPU, where the source is kept small:

    tests/cuda_double/run benchmarks/cuda_lookup.py
"""

import argparse

import torch
from cuda_timing import best_seconds, figure, require_gpu

import devres
from devres.core import cuda_compare


class Plain(devres.DeviceResource):
    def build(self, device, *args):
        return object()


def comparisons(source):
    by_content, snapshot = Plain(), source.clone()

    def lease_by_content():
        with by_content.use(source, source):
            pass

    return {
        'lease, source_check="content"': lease_by_content,
        "torch.equal on that source": lambda: torch.equal(source, snapshot),
    }


def measure(x, points, calls, rounds):
    plain, by_version = Plain(), Plain()
    by_version.source_check = "version"

    def lease():
        with plain.use(x):
            pass

    def lease_by_version():
        with by_version.use(x, points):
            pass

    quick = {
        "nothing": lambda: None,
        "torch.cuda.current_stream()": lambda: torch.cuda.current_stream(),
        "lease, no sources": lease,
        'lease, source_check="version"': lease_by_version,
    }
    waiting = comparisons(points)
    seconds = best_seconds(quick, calls, rounds) | best_seconds(waiting, calls // 20, rounds)
    empty = seconds.pop("nothing")
    return {name: value - empty for name, value in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    calls, rounds = (100, 2) if parser.parse_args().quick else (500, 200)
    on_stand_in = require_gpu()
    for label, stream in ("default", torch.cuda.default_stream()), ("side", torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            points = torch.rand(2, 64 if on_stand_in else 402 * 512, device="cuda")
            seconds = measure(torch.empty(1, device="cuda"), points, calls, rounds)
        print(f"\nOn the {label} stream")
        for name, value in seconds.items():
            print(f"  {name:<32}{value * 1e9:>12,.0f} ns")
        ratio = seconds["lease, no sources"] / seconds["torch.cuda.current_stream()"]
        figure(f"lease / current_stream(), {label} stream", ratio, 0.25)

    if problem := cuda_compare.kernel_problem(torch.device("cuda", 0)):
        raise SystemExit(f"The compare kernel is not in use: {problem}")
    print()
    for count in (64,) if on_stand_in else (2 * 402 * 512, 3 * 8_000_000):
        source = torch.rand(count, device="cuda")
        seconds = best_seconds(comparisons(source), 20, 2 if on_stand_in else 20)
        kernel, rival = seconds.values()
        figure(f"compare kernel, {source.nbytes / 1e6:.2g} MB, µs", kernel * 1e6)
        figure(f"compare kernel / torch.equal, {source.nbytes / 1e6:.2g} MB", kernel / rival)


if __name__ == "__main__":
    main()
