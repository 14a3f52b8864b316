"""The peak memory of `density_weights` in three dimensions, against torchkbnufft's. Linux only.

    python benchmarks/nufft_density.py

Method. Two iterations on a radial scan in single precision, on one thread; more iterations take no
more memory. Each contender has a process of its own. Its figure is the growth of the peak resident
set during the call, after a call on a small scan has loaded its libraries.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from nufft_workloads import radial

ITERATIONS = 2
CASES = [((128, 128, 128), 400, 128), ((96, 96, 96), 1000, 192)]  # shape, spokes, their samples


def ours(points, shape):
    from devres.nufft import Nufft

    return Nufft(points, shape).density_weights(ITERATIONS)


def torchkbnufft(points, shape):
    from torchkbnufft import calc_density_compensation_function

    return calc_density_compensation_function(points, shape, num_iterations=ITERATIONS)


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(contender, shape, spokes, samples):
    torch.set_num_threads(1)
    contender(radial(8, 8, 3), (8, 8, 8))
    points = radial(spokes, samples, 3)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = mebibytes("VmRSS"), time.process_time()
    contender(points, shape)
    return mebibytes("VmHWM") - before, time.process_time() - start


def main():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for shape, spokes, samples in CASES:
            (memory, seconds), (their_memory, their_seconds) = (
                pool.submit(measure, contender, shape, spokes, samples).result()
                for contender in (ours, torchkbnufft)
            )
            print(
                f"{shape[0]}³, {spokes * samples:,} points: {memory:.0f} MiB in {seconds:.1f} s, "
                f"against {their_memory:.0f} MiB in {their_seconds:.1f} s. "
                f"Memory ratio {memory / their_memory:.2f}, to be at most 1."
            )


if __name__ == "__main__":
    main()
