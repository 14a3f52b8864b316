"""`normal` on frames and subspaces, against a loop, torchkbnufft, torch.fft and `bart pics`.

    python benchmarks/nufft_dynamic.py [PARTS]      PARTS: letters of "fcrg"

Method. The time is that of one warm iteration of conjugate gradients: complex64, 128², 8 coils,
golden-angle spokes, in CPU time on one thread, with a `malloc` that keeps its memory. Contenders
take turns, and the fastest turn counts. Each one's error on white noise is measured against
transforms in double precision, and must be at most 1.5e-4. Block Toeplitz in `torch.fft` is tried
in four forms, and the fastest counts.

`bart pics` must be on the PATH, and runs with the same `malloc`. It logs each iteration, and its
CPU clock is read at each such line; the fastest counts. Its error cannot be set. The table has its
result's distance from as many iterations of devres, to show that it solves the same problem.
"""

import functools
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from subprocess import PIPE, STDOUT

import torch
from nufft_workloads import (
    ALLOWED_ERROR,
    KEEPING_MALLOC,
    in_turns,
    memory,
    radial,
    reset_peak_memory,
    solve,
    verdict,
)

from devres.nufft import Nufft, type1

sys.path.append(str(Path(__file__).parents[1] / "examples"))

SHAPE, COILS, READOUT = (128, 128), 8, 256
ITERATIONS, BART_ITERATIONS = 3, 8


@dataclass
class Scan:
    points: torch.Tensor
    maps: torch.Tensor
    image: torch.Tensor
    basis: torch.Tensor | None = None

    @property
    def factors(self):
        return {"maps": self.maps, "basis": self.basis}

    def exact(self):
        op = Nufft(self.points, SHAPE, eps=1e-7)
        return lambda x: op.normal(x.cdouble(), **self.factors, method="transforms")


def noise(*sizes):
    return torch.randn(*sizes, *SHAPE, dtype=torch.complex64)


def frames(count):
    points = radial(34 * count, READOUT).unflatten(1, (count, -1)).transpose(0, 1).contiguous()
    return Scan(points, noise(count, COILS) / COILS**0.5, noise(count))


def subspace(rank, dtype, spokes=1000):
    basis = torch.linalg.qr(torch.randn(spokes, rank, dtype=dtype)).Q.T
    basis = basis.repeat_interleave(READOUT, 1)
    return Scan(radial(spokes, READOUT), noise(COILS) / COILS**0.5, noise(rank), basis)


# Each contender takes a scan, and returns its normal operator.


def one_call(scan):
    return functools.partial(Nufft(scan.points, SHAPE).normal, **scan.factors)


def loop_by_hand(scan):
    each = [one_call(Scan(*frame, None)) for frame in zip(scan.points, scan.maps, strict=True)]
    return lambda x: torch.stack([normal(image) for normal, image in zip(each, x, strict=True)])


def batched_toeplitz(scan):
    import torchkbnufft

    options = {"norm": "ortho", "table_oversamp": 2**15}  # the default table is too coarse
    kernel = torchkbnufft.calc_toeplitz_kernel(scan.points, SHAPE, **options) * 4 * math.prod(SHAPE)
    convolve = torchkbnufft.ToepNufft()
    return lambda x: convolve(x[:, None], kernel, smaps=scan.maps, norm="ortho")[:, 0]


def block_toeplitz(scan):
    """In four forms: all coils at once or one at a time, with whole or pruned FFTs."""
    padded, (rows, columns) = tuple(2 * size for size in SHAPE), SHAPE
    pairs = (scan.basis.conj()[:, None] * scan.basis).cdouble()
    lags = type1(scan.points, pairs, padded, eps=1e-7, fft_order=True)
    kernel = torch.fft.fft2(lags).to(torch.complex64).contiguous()

    def convolve(coils, pruned):
        if pruned:
            spectra = torch.fft.fft(torch.fft.fft(coils, padded[0], -2), padded[1], -1)
        else:
            spectra = torch.fft.fft2(coils, padded)
        mixed = kernel[:, 0] * spectra[:, :1]
        for channel in range(1, len(kernel)):
            mixed.addcmul_(kernel[:, channel], spectra[:, channel, None])
        if pruned:
            return torch.fft.ifft(torch.fft.ifft(mixed)[..., :columns], dim=-2)[..., :rows, :]
        return torch.fft.ifft2(mixed)[..., :rows, :columns]

    def normal(step, pruned, x):
        groups = scan.maps[:, None].split(step)
        return sum((convolve(x * maps, pruned) * maps.conj()).sum(0) for maps in groups)

    forms = [functools.partial(normal, s, pruned) for s in (1, COILS) for pruned in (False, True)]
    times = in_turns([functools.partial(form, scan.image) for form in forms], seconds=2)
    return forms[times.index(min(times))]


def bart_pics(scan):
    """The time of an iteration, and how far the result is from that of devres."""
    from formats import write_bart

    samples = Nufft(scan.points, SHAPE)(scan.image, **scan.factors)
    points = scan.points * (SHAPE[0] / 2 / math.pi)
    points = torch.cat([points, torch.zeros_like(points[..., :1, :])], -2)
    # BART's axis 1 is the readout, 2 spokes, 3 coils, 5 echoes, 6 the basis, 10 frames.
    if scan.basis is None:
        between, options = (None,) * 6, ""
        files = {
            "traj": points.unflatten(-1, (-1, READOUT)).permute(1, 3, 2, 0)[
                :, :, :, None, *between
            ],
            "kspace": samples.unflatten(-1, (-1, READOUT)).permute(3, 2, 1, 0)[
                None, :, :, :, *between
            ],
            "maps": scan.maps.permute(2, 3, 1, 0)[:, :, None, :, *between],
        }
    else:
        options = "-B basis"
        files = {
            "traj": points.unflatten(-1, (-1, READOUT)).mT[:, :, None, None, None],
            "kspace": samples.unflatten(-1, (-1, READOUT)).permute(2, 0, 1)[None, :, None, :, None],
            "maps": scan.maps.permute(1, 2, 0)[:, :, None],
            "basis": scan.basis[:, ::READOUT].T[(None,) * 5],
        }

    with tempfile.TemporaryDirectory() as folder:
        for name, array in files.items():
            write_bart(Path(folder, f"{name}.cfl"), array.numpy())

        command = f"bart pics -d 5 -w 1 -i {BART_ITERATIONS} {options} -t traj kspace maps out"
        environment, clocks = os.environ | {"OMP_NUM_THREADS": "1"}, []
        with subprocess.Popen(
            command.split(), cwd=folder, env=environment, stdout=PIPE, stderr=STDOUT, text=True
        ) as bart:
            for line in bart.stdout:
                if re.search(r"#\d+: ", line):
                    clocks.append(int(Path(f"/proc/{bart.pid}/schedstat").read_text().split()[0]))
        assert bart.returncode == 0 and len(clocks) == BART_ITERATIONS, "bart pics failed"
        raw = bytearray(Path(folder, "out.cfl").read_bytes())
    # Over several iterations, since the kernel updates that clock only at its ticks.
    iteration = min(late - early for early, late in zip(clocks, clocks[4:], strict=False)) / 4e9
    theirs = torch.frombuffer(raw, dtype=torch.complex64).view(scan.image.shape).mT
    normal = one_call(scan)
    expected = solve(normal, normal(scan.image), BART_ITERATIONS)
    return iteration, distance(theirs / theirs.norm(), expected / expected.norm())


def distance(result, expected):
    return float((result - expected).norm() / expected.norm())


def compare(title, scan, rivals, over_bart=None):
    """`rivals` has, by name, each contender and how many times as fast devres should be."""
    print(f"\n{title}\n  {'':<36}ms an iteration     error", flush=True)
    names, expected = ["devres", *rivals], scan.exact()(scan.image)
    normals = [make(scan) for make in (one_call, *(make for make, _ in rivals.values()))]
    errors = [distance(normal(scan.image), expected) for normal in normals]
    runs = [functools.partial(solve, normal, scan.image, ITERATIONS) for normal in normals]
    times = [each / ITERATIONS for each in in_turns(runs, seconds=5)]
    rows = list(
        zip(names, times, errors, [None, *(least for _, least in rivals.values())], strict=True)
    )
    if over_bart and shutil.which("bart"):
        rows.append(("bart pics", *bart_pics(scan), over_bart))
    elif over_bart:
        print("  bart is not on the PATH")
    for name, seconds, error, _ in rows:
        print(f"  {name:<36}{1e3 * seconds:15.1f}{error:10.1e}")
    verdict(
        "largest error, BART aside, in units of 1e-4", 1e4 * max(errors), 1e4 * ALLOWED_ERROR, True
    )
    for name, seconds, _, least in rows[1:]:
        verdict(f"speed-up over {name}", seconds / times[0], least)


def share_of_fftw(scan):
    """The time of the convolution's FFTs alone, in cache, over that of an iteration."""
    import pyfftw

    block, side = 16, SHAPE[0]
    rows = pyfftw.zeros_aligned((2, block, 2 * side + 8), "complex64")[..., : 2 * side]
    plan = pyfftw.FFTW(*rows, flags=("FFTW_MEASURE",))
    rows.fill(0)
    # For each coil image, N rows and 2N columns, there and back.
    calls = ITERATIONS * len(scan.image) * COILS * 6 * side // block
    normal = one_call(scan)
    runs = (
        lambda: [plan.execute() for _ in range(calls)],
        lambda: solve(normal, scan.image, ITERATIONS),
    )
    bare, whole = in_turns(runs, seconds=4)
    return bare / whole


def set_up_and_memory(count):
    """For that many frames: the time of the first call, and the rise in peak memory."""
    start()
    one_call(frames(1))(noise(1))  # FFTW's trials are made once in a process
    scan = frames(count)
    before, started = reset_peak_memory(), time.process_time()
    one_call(scan)(scan.image)
    return time.process_time() - started, memory("VmHWM") - before


def growth():
    print("\ng. 400 frames against 40", flush=True)
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = pool.map(set_up_and_memory, (40, 400), chunksize=1)
    scans = frames(40), frames(400)
    warm = in_turns([functools.partial(one_call(scan), scan.image) for scan in scans], seconds=4)
    # The bound allows a third over the algorithm, as in benchmarks/nufft.py.
    verdict("time of a warm call", warm[1] / warm[0], 13, at_most=True)
    verdict("time of the first call", large[0] / small[0], 13, at_most=True)
    verdict(f"peak memory, {large[1]:.0f} MiB", large[1] / small[1], 13, at_most=True)


def start():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)


def main(parts="fcrg"):
    if not KEEPING_MALLOC.items() <= os.environ.items():  # it is read when a process starts
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEPING_MALLOC)
    start()
    if "f" in parts:
        rivals = {
            "the loop by hand": (loop_by_hand, 1),
            "torchkbnufft's batched Toeplitz": (batched_toeplitz, 2.5),
        }
        compare("f. 40 frames of 34 spokes, with maps each", frames(40), rivals, 6)
        print(f"  {'share of the time that FFTW alone takes':<52} {share_of_fftw(frames(40)):6.2f}")
    if "c" in parts:
        rivals = {"block Toeplitz in torch.fft": (block_toeplitz, 2.5)}
        compare("c. Complex subspace, K = 4", subspace(4, torch.complex64), rivals)
    if "r" in parts:
        compare("r. Real subspace, K = 5", subspace(5, torch.float32), {}, 3)
    if "g" in parts:
        growth()


if __name__ == "__main__":
    main(*sys.argv[1:])
