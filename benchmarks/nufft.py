"""devres.nufft against pytorch-finufft, mri-nufft and torchkbnufft, on the CPU.

    python benchmarks/nufft.py [PARTS]      PARTS: letters of "abcde", and "s" for scaling

Method. All data is complex64, and `malloc` keeps its memory. Every measurement has a process of its
own, since FFTW's wisdom is process-wide. Each rival is tried at several settings, and its fastest
counts. Each setting, and devres, gets the loosest tolerance at which both A and AᴴWA of white noise
are within 1.5e-4 of double-precision results.

"Cold" is construction and the first run, imports apart; for a rival, at the setting that is
quickest from cold. "Warm" is the fastest of the later runs, and "set-up" is cold less warm. One
thread is timed in CPU time, two in wall time. "Peak" is the rise in peak resident memory (Linux),
at the setting that is fastest warm. For each warm speed-up, devres and that rival are timed again,
in turns. The chart goes to out/nufft.png.
"""

import importlib
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from nufft_rivals import CONTENDERS, Devres
from nufft_workloads import (
    ALLOWED_ERROR,
    KEEPING_MALLOC,
    WORKLOADS,
    Workload,
    in_turns,
    memory,
    one_normal,
    reset_peak_memory,
    timed,
    verdict,
)
from numpy.linalg import norm

LIBRARIES = ["torch", "finufft", "ducc0", "pyfftw", "pytorch_finufft", "mrinufft", "torchkbnufft"]
TARGETS = {"a": 4.5, "b": 2.5, "c": 1.6, "d": 3.0}
RUNGS = {}
PROCESSES = multiprocessing.get_context("forkserver")


def in_own_process(function, *args):
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(function, *args).result()


def start(threads):
    """Return the clock. Imports and torch's own first-use costs are kept out of the timings."""
    warnings.simplefilter("ignore")
    importlib.import_module("devres.nufft")
    torch.set_num_threads(threads)
    torch.fft.fft(torch.ones(4, requires_grad=True)).abs().sum().backward()
    return time.process_time if threads == 1 else time.perf_counter


def fastest(run, clock, seconds=0.5):
    times = []
    while sum(times) < seconds:
        times.append(timed(run, clock))
    return min(times)


def reference(key):
    import finufft

    start(1)
    workload = WORKLOADS[key]
    points, image, weights, maps = workload.inputs()
    maps = torch.ones(1, *workload.shape) if maps is None else maps
    plan = finufft.Plan(2, workload.shape, len(maps), eps=1e-7, upsampfac=1.25, nthreads=1)
    plan.setpts(*points.double().numpy())
    samples = plan.execute((maps * image.cdouble()).numpy())
    coils = plan.execute_adjoint(samples if weights is None else samples * weights.numpy())
    return samples[0], (coils * maps.conj().resolve_conj().numpy()).sum(0)


def error_of(contender, image, expected):
    with torch.no_grad():
        pairs = [(contender.normal(image), expected[1])]
        if hasattr(contender, "first_coil"):  # a Toeplitz operator has no A
            pairs.append((contender.first_coil(image), expected[0]))
    return max(norm(result.numpy() - exact) / norm(exact) for result, exact in pairs)


def first_accurate(key, name, ladder, expected):
    start(1)
    workload = WORKLOADS[key]
    points, image, weights, maps = workload.inputs()
    for rung, setting in enumerate(ladder[:-1]):
        quick = {**setting, "fftw": 64} if "fftw" in setting else setting
        contender = CONTENDERS[name][0](points, workload.shape, weights, maps, 1, **quick)
        if error_of(contender, image, expected) <= ALLOWED_ERROR:
            return rung
    return -1


def measure(key, name, setting, threads, expected):
    clock, workload = start(threads), WORKLOADS[key]
    points, image, weights, maps = workload.inputs()
    original = points.clone()
    points.requires_grad_(key == "c")
    workload.make_run(None, image, points)  # an optimiser's first construction imports much
    before, started = reset_peak_memory(), clock()
    contender = CONTENDERS[name][0](points, workload.shape, weights, maps, threads, **setting)
    run = workload.make_run(contender, image, points)
    run()
    cold = clock() - started
    warm, peak = fastest(run, clock), memory("VmHWM") - before
    points.data.copy_(original)
    error = error_of(contender, image, expected)
    return {"setting": setting, "cold": cold, "warm": warm, "peak": peak, "error": error}


def best_of(key, name, expected):
    results = []
    for ladder in CONTENDERS[name][2]:
        # FINUFFT's error depends neither on the package around it nor on FFTW's effort.
        family = (key, ladder[0].get("upsampfac", name))
        if family not in RUNGS:
            RUNGS[family] = in_own_process(first_accurate, key, name, ladder, expected)
        setting = ladder[RUNGS[family]]
        results.append(in_own_process(measure, key, name, setting, 1, expected))
    accurate = [result for result in results if result["error"] <= ALLOWED_ERROR] or results
    best = min(accurate, key=lambda result: result["warm"])
    two = in_own_process(measure, key, name, best["setting"], 2, expected)["warm"]
    coldest = min(accurate, key=lambda result: result["cold"])
    setup = max(0, best["cold"] - best["warm"])
    return {**best, "cold": coldest["cold"], "setup": setup, "two threads": two}


def prepare_run(key, name, setting):
    workload = WORKLOADS[key]
    points, image, weights, maps = workload.inputs()
    points.requires_grad_(key == "c")
    contender = CONTENDERS[name][0](points, workload.shape, weights, maps, 1, **setting)
    run = workload.make_run(contender, image, points)
    # A run of half a millisecond would be timed on the caches that the other one left.
    return (lambda: [run() for _ in range(20)]) if key == "e" else run


def speed_up(key, ours, theirs):
    """Each is the name of a contender and its setting."""
    clock = start(1)
    return time_ratio(prepare_run(key, *ours), prepare_run(key, *theirs), clock, seconds=3)


def lead_of_bare_ducc0(eps, rival):
    """For c: a plan and the seven transforms that the gradient needs, and nothing else."""
    import ducc0

    start(1)
    workload = WORKLOADS["c"]
    points, image, _, maps = workload.inputs()
    coils, options = (image * maps).numpy(), {"grid_shape": workload.shape, "nthreads": 1}

    def bare():
        plan = ducc0.nufft.plan(nu2u=False, coord=points.numpy().T, epsilon=eps, **options)
        for _ in range(6):
            samples = plan.u2nu(forward=True, grid=coils)
        plan.nu2u(forward=False, points=samples)

    return time_ratio(bare, prepare_run("c", *rival), time.process_time, seconds=3)


def compare(key):
    print(f"\n{key}. {WORKLOADS[key].title}")
    print(f"  {'':<24}  warm ms  2 threads   cold ms  set-up ms  peak MiB    error  setting")
    expected, results = in_own_process(reference, key), {}
    for name, (_, keys, _) in CONTENDERS.items():
        if key in keys:
            result = results[name] = best_of(key, name, expected)
            times = (1e3 * result[field] for field in ("warm", "two threads", "cold", "setup"))
            print(
                f"  {name:<24}{''.join(f'{value:10.2f}' for value in times)}"
                f"{result['peak']:10.0f}{result['error']:10.1e}  {result['setting'] or ''}",
                flush=True,
            )

    ours = results["devres"]
    rivals = {name: result for name, result in results.items() if not name.startswith("devres")}

    def lead(names, contender="devres"):
        rival = min(names, key=lambda name: rivals[name]["warm"])
        both = [(name, results[name]["setting"]) for name in (contender, rival)]
        return in_own_process(speed_up, key, *both)

    verdict("measured error, in units of 1e-4", 1e4 * ours["error"], 1.5, at_most=True)
    if key in TARGETS:
        verdict("speed-up over the fastest rival", lead(rivals), TARGETS[key])
    if key == "a":
        plain = [name for name in rivals if "Toeplitz" not in name]
        verdict("over the fastest without Toeplitz", lead(plain), 14)
        coldest = min(result["cold"] for result in rivals.values())
        verdict("from cold, over the fastest rival", coldest / ours["cold"], 1)
    if key == "c":
        written_out = lead(["pytorch-finufft"], "devres, adjoint(op(x))")
        verdict("as adjoint(op(x)), over pytorch-finufft", written_out, 1.6)
        eps = results["devres, adjoint(op(x))"]["setting"]["eps"]
        rival = "pytorch-finufft", results["pytorch-finufft"]["setting"]
        ceiling = in_own_process(lead_of_bare_ducc0, eps, rival)
        print(f"  {'the same, for its transforms alone in bare ducc0':<52} {ceiling:6.2f}")
    if key == "e":
        verdict("speed-up over pytorch-finufft", lead(["pytorch-finufft"]), 2.5)
    return results


def scaling_runs(side, coils, spokes):
    """Warm calls of `normal` and of A then Aᴴ, and the rise in peak memory for the first."""
    points, image, weights, maps = Workload("", (side, side), coils, (spokes, 512), None).inputs()
    before = reset_peak_memory()
    contender = Devres(points, (side, side), weights, maps, 1)
    normal = one_normal(contender, image, points)
    normal()
    return normal, lambda: contender.pair(image), memory("VmHWM") - before


def peak_of_normal(case):
    start(1)
    return scaling_runs(*case)[2]


def time_ratio(small, large, clock, seconds=1):
    quick, slow = in_turns([small, large], seconds, clock)
    return slow / quick


def growth_in_time(base, case):
    clock = start(1)
    pairs = zip(scaling_runs(*base)[:2], scaling_runs(*case)[:2], strict=True)
    return [time_ratio(small, large, clock) for small, large in pairs]


def growth_of_bare_ffts(*sides):
    """Of FFTW alone, in cache, on as many rows as grids of those sides have, at twice the side."""
    import pyfftw

    def prepare(side):
        rows = pyfftw.zeros_aligned((2, 2, 2 * side), "complex64")
        plan = pyfftw.FFTW(*rows, flags=("FFTW_MEASURE",))
        rows.fill(0)
        return lambda: [plan.execute() for _ in range(3 * side)]

    return time_ratio(*map(prepare, sides), start(1))


def scaling():
    print("\ns. Ten times the points, coils or pixels, against 8 coils and 402 spokes")
    ffts = in_own_process(growth_of_bare_ffts, 256, 810)
    print(f"  FFTW is slow at the length 1,620: from 256² to 810² it alone takes {ffts:.1f} times")
    # The bounds allow a third over the algorithm: N log N in the pixels, linear in the others.
    for label, side, case, bounds in [
        ("points", 256, (256, 8, 4020), (1.3, 13, 13)),
        ("coils", 256, (256, 80, 402), (13, 1.3, 1.3)),
        ("320² to 1024²", 320, (1024, 8, 402), (16, 13, 16)),
        ("256² to 810²", 256, (810, 8, 402), (16, 13, 16)),
    ]:
        base = side, 8, 402
        normal, pair = in_own_process(growth_in_time, base, case)
        peak = in_own_process(peak_of_normal, case) / in_own_process(peak_of_normal, base)
        names = "time of normal", "peak memory of normal", "time of A then Aᴴ on one image"
        for name, figure, bound in zip(names, (normal, peak, pair), bounds, strict=True):
            verdict(f"{label}: {name}", figure, bound, at_most=True)


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 2.1 * len(results) + 0.4), layout="constrained")
    rows = figure.subplots(len(results), 3, squeeze=False, sharey="row", width_ratios=(2, 1, 1))
    for (warm, cold, peak), (key, found) in zip(rows, results.items(), strict=True):
        places = torch.arange(len(found)).numpy()
        colours = ["#d1495b" if name.startswith("devres") else "#5c7a99" for name in found]
        for axes, field, factor, shift, height, alpha in [
            (warm, "warm", 1e3, -0.2, 0.4, 1),
            (warm, "two threads", 1e3, 0.2, 0.4, 0.45),
            (cold, "cold", 1e3, 0, 0.7, 1),
            (peak, "peak", 1, 0, 0.7, 1),
        ]:
            values = [factor * result[field] for result in found.values()]
            bars = axes.barh(places + shift, values, height, color=colours, alpha=alpha)
            axes.bar_label(
                bars, [f"{v:.0f}" if v >= 10 else f"{v:.2g}" for v in values], fontsize=7, padding=2
            )
            axes.margins(x=0.12)
            axes.locator_params(axis="x", nbins=5)
            axes.spines[["top", "right"]].set_visible(False)
        warm.set_yticks(places, list(found))
        warm.invert_yaxis()
        warm.set_title(
            f"{key}. {WORKLOADS[key].title}: warm ms (pale: two threads)", loc="left", fontsize=10
        )
        cold.set_title("from cold, ms", loc="left", fontsize=10)
        peak.set_title("peak memory, MiB", loc="left", fontsize=10)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"\nThe chart is in {path}")


def main(parts="abcdes"):
    os.environ.update(KEEPING_MALLOC)
    PROCESSES.set_forkserver_preload([*LIBRARIES, "torch._dynamo"])
    results = {key: compare(key) for key in WORKLOADS if key in parts}
    if "s" in parts:
        scaling()
    if results:
        draw(results, Path("out/nufft.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
