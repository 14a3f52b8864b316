"""backend="torch" against bare ducc0 and FINUFFT plans and torchkbnufft, on the CPU.

    python benchmarks/nufft_backends.py [CASES]      CASES: digits of "123"

Method. A then Aᴴ of 8 complex64 coil images on a radial scan, warm, in CPU time on one thread, with
a `malloc` that keeps its memory. Each contender gets the loosest tolerance at which both A and Aᴴ
of white noise are within 1.5e-4 of FINUFFT's results in double precision. Each has a process of its
own, since FFTW's wisdom is process-wide, and is timed in turns with the torch backend. FINUFFT is
tried at two oversampling factors, with measured FFT plans, and the faster counts.
"""

import math
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from devres.nufft import Nufft

ALLOWED_ERROR, COILS, MOST_PAIRS_TO_BUILD = 1.5e-4, 8, 8
LADDER = [{"eps": eps} for eps in (8e-4, 4e-4, 3e-4, 2e-4, 1e-4, 5e-5, 3e-5, 1e-5)]
# Shape, spokes, samples per spoke, and how many times as fast as each rival the backend should be.
CASES = {
    "1": ((256, 256), 402, 512, {"ducc0": 2.3, "torchkbnufft": 20}),
    "2": ((256, 256), 64, 512, {"FINUFFT": 1, "torchkbnufft": 10}),
    "3": ((64, 64, 64), 2000, 128, {"FINUFFT": 1, "torchkbnufft": 15}),
}


def radial(ndim, spokes, samples):
    turns = torch.arange(spokes, dtype=torch.float64)
    if ndim == 2:
        angles = turns * math.pi / spokes
        directions = torch.stack([angles.cos(), angles.sin()])
    else:
        height, angles = (turns + 0.5) / spokes, turns * math.pi * (3 - math.sqrt(5))
        across = (1 - height**2).sqrt()
        directions = torch.stack([across * angles.cos(), across * angles.sin(), height])
    radii = torch.linspace(-math.pi, math.pi, samples + 1)[:-1]
    return (directions[..., None] * radii).flatten(1).float()


# Each contender returns its A and its Aᴴ.


def torch_backend(points, shape, coils, eps):
    op = Nufft(points, shape, eps=eps, backend="torch")
    return op, op.adjoint


def bare_ducc0(points, shape, coils, eps):
    import ducc0

    plan = ducc0.nufft.plan(
        nu2u=False, coord=points.numpy().T, grid_shape=shape, epsilon=eps, nthreads=1
    )
    return (
        on_tensors(lambda x: plan.u2nu(forward=True, grid=x)),
        on_tensors(lambda y: plan.nu2u(forward=False, points=y)),
    )


def bare_finufft(points, shape, coils, **setting):
    import finufft

    dtype = "complex64" if points.dtype == torch.float32 else "complex128"
    lenient = {} if finufft.__version__.startswith("2.5") else {"allow_tol_too_small": 1}
    plan = finufft.Plan(2, shape, coils, isign=-1, dtype=dtype, nthreads=1, **lenient, **setting)
    plan.setpts(*points.numpy())
    return on_tensors(plan.execute), on_tensors(plan.execute_adjoint)


def torchkbnufft(points, shape, coils, **setting):
    from torchkbnufft import KbNufft, KbNufftAdjoint

    forward, adjoint = KbNufft(shape, **setting), KbNufftAdjoint(shape, **setting)
    return lambda x: forward(x[None], points)[0], lambda y: adjoint(y[None], points)[0]


def on_tensors(function):
    return lambda data: torch.from_numpy(function(data.numpy()))


FFTW_MEASURE = 0
RIVALS = [
    ("ducc0", bare_ducc0, LADDER),
    *[
        ("FINUFFT", bare_finufft, [{**s, "upsampfac": f, "fftw": FFTW_MEASURE} for s in LADDER])
        for f in (1.25, 2.0)
    ],
    # The default table is too coarse.
    ("torchkbnufft", torchkbnufft, [{"numpoints": n, "table_oversamp": 2**15} for n in (5, 6)]),
]


class Case:
    def __init__(self, key):
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.shape, spokes, samples, _ = CASES[key]
        self.points = radial(len(self.shape), spokes, samples)
        self.images = torch.randn(COILS, *self.shape, dtype=torch.complex64)
        self.samples = torch.randn(1, spokes * samples, dtype=torch.complex64)
        forward, adjoint = bare_finufft(self.points.double(), self.shape, 1, eps=1e-7)
        self.exact = forward(self.images[:1].cdouble()), adjoint(self.samples.cdouble())

    def first_accurate(self, contender, ladder):
        for setting in ladder:
            forward, adjoint = contender(self.points, self.shape, 1, **setting)
            results = zip(
                (forward(self.images[:1]), adjoint(self.samples)), self.exact, strict=True
            )
            error = max(float((ours - exact).norm() / exact.norm()) for ours, exact in results)
            if error <= ALLOWED_ERROR:
                return setting, error
        return None, error

    def pair(self, contender, setting):
        forward, adjoint = contender(self.points, self.shape, COILS, **setting)
        return lambda: adjoint(forward(self.images))


def timed(run):
    started = time.process_time()
    run()
    return time.process_time() - started


def measure_ours(key):
    case = Case(key)
    setting, error = case.first_accurate(torch_backend, LADDER)
    pair = case.pair(torch_backend, setting)
    cold, warm = timed(pair), min(timed(pair) for _ in range(5))
    return setting, error, warm, cold - warm


def measure_rival(key, index, our_setting):
    case, (_, contender, ladder) = Case(key), RIVALS[index]
    setting, error = case.first_accurate(contender, ladder)
    if setting is None:
        return None
    pairs = case.pair(torch_backend, our_setting), case.pair(contender, setting)
    pairs[0]()
    rounds, started = [], time.process_time()
    while not rounds or time.process_time() - started < 3:
        rounds.append((min(timed(pairs[0]) for _ in range(2)), timed(pairs[1])))
    ours, theirs = map(min, zip(*rounds, strict=True))
    return theirs / ours, theirs, error, setting


def in_own_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()


def verdict(is_met, bound):
    return f"({bound}: {'met' if is_met else 'MISSED'})"


def report(key):
    shape, spokes, samples, bounds = CASES[key]
    print(f"{'x'.join(map(str, shape))}, {spokes}x{samples} points, {COILS} coils")
    ours, error, warm, build = in_own_process(measure_ours, key)
    print(f"  {'torch':13}{1e3 * warm:8.1f} ms, error {error:.1e}, {ours}")
    limit = verdict(build / warm <= MOST_PAIRS_TO_BUILD, f"at most {MOST_PAIRS_TO_BUILD}")
    print(f"  {'its plan':13}{1e3 * build:8.1f} ms, {build / warm:.1f} pairs {limit}", flush=True)
    for name in dict.fromkeys(rival[0] for rival in RIVALS):
        indices = [index for index, rival in enumerate(RIVALS) if rival[0] == name]
        results = [in_own_process(measure_rival, key, index, ours) for index in indices]
        ratio, seconds, error, setting = min(filter(None, results))
        bound = verdict(ratio >= bounds[name], f"at least {bounds[name]}") if name in bounds else ""
        print(f"  {name:13}{1e3 * seconds:8.1f} ms, error {error:.1e}, {setting}")
        print(f"  {'':13}{ratio:8.2f} x {bound}", flush=True)


if __name__ == "__main__":
    # glibc reads these at start-up, so they hold in the processes that do the measuring.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2**33)
    multiprocessing.set_forkserver_preload(["torch", "devres.nufft"])
    for key in sys.argv[1] if len(sys.argv) > 1 else CASES:
        report(key)
