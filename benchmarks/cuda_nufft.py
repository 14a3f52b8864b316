"""`Nufft` on a GPU against a bare cufinufft plan, pytorch-finufft and torchkbnufft.

The work is A then its adjoint on 256 x 256 with 8 coils and 402 radial spokes of 512 samples, in
complex64. Each library gets the loosest setting at which its measured error, against the direct
sum at 200 of the points, is within 1e-4. Times are wall time with the queued work included, the
least of interleaved rounds. A library that is not installed is skipped by name.
"""

import argparse
import math

import torch
from cuda_timing import allocations_per_call, best_seconds, optional, require_gpu, verdict

from devres.nufft import Nufft, backends

ERROR = 1e-4
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6)


def radial_points(spokes, samples):
    angles = torch.arange(spokes) * math.pi / spokes
    radii = (torch.arange(samples) / samples - 0.5) * 2 * math.pi
    rows = [torch.outer(angles.cos(), radii), torch.outer(angles.sin(), radii)]
    return torch.stack(rows).flatten(1).cuda()


def forward_error(forward, points, x):
    chosen = torch.randperm(points.shape[1], generator=torch.Generator().manual_seed(0))[:200]
    modes = torch.arange(x.shape[-1], dtype=torch.float64) - x.shape[-1] // 2
    rows, columns = torch.exp(-1j * points.cpu().double()[:, chosen, None] * modes)
    expected = torch.einsum("ja,cab,jb->cj", rows, x.cpu().cdouble(), columns)
    return float((forward(x).cpu()[:, chosen] - expected).norm() / expected.norm())


def ours(source_check):
    def make(points, shape, coils, eps):
        op = Nufft(points, shape, eps=eps, backend="cufinufft", source_check=source_check)
        return op, op.adjoint

    return make


def bare_plan(points, shape, coils, eps):
    import cufinufft

    plans = [cufinufft.Plan(kind, shape, coils, eps, sign) for kind, sign in ((2, -1), (1, 1))]
    for plan in plans:
        plan.setpts(*points)
    return plans[0].execute, plans[1].execute


def pytorch_finufft(points, shape, coils, eps):
    from pytorch_finufft.functional import finufft_type1, finufft_type2

    return (
        lambda x: finufft_type2(points, x, eps=eps, modeord=0, isign=-1),
        lambda y: finufft_type1(points, y, shape, eps=eps, modeord=0, isign=1),
    )


def torchkbnufft(points, shape, coils, neighbours):
    import torchkbnufft as kb

    settings = {"im_size": shape, "numpoints": neighbours, "table_oversamp": 2**15}
    forward, adjoint = kb.KbNufft(**settings).cuda(), kb.KbNufftAdjoint(**settings).cuda()
    return lambda x: forward(x[None], points)[0], lambda y: adjoint(y[None], points)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    quick = parser.parse_args().quick
    quick = require_gpu() or quick
    try:
        backends.load("cufinufft")  # which also makes it importable for the rivals
    except ImportError as error:
        print(f"skipped: {error}")
        return

    size, spokes, coils = (16, 12, 2) if quick else (256, 402, 8)
    points = radial_points(spokes, 2 * size)
    x = torch.randn(coils, size, size, dtype=torch.complex64, device="cuda")
    entrants = {
        "bare cufinufft plan": (bare_plan, TOLERANCES),
        'Nufft, source_check="version"': (ours("version"), TOLERANCES[:3]),
        'Nufft, source_check="content"': (ours("content"), TOLERANCES[:3]),
    }
    if optional("pytorch_finufft"):
        entrants["pytorch-finufft"] = (pytorch_finufft, TOLERANCES)
    if optional("torchkbnufft"):
        entrants["torchkbnufft"] = (torchkbnufft, (4, 5, 6))

    contenders, errors, allocations = {}, {}, {}
    for name, (make, settings) in entrants.items():
        for setting in settings:
            forward, adjoint = make(points, (size, size), coils, setting)
            errors[name] = forward_error(forward, points, x)
            if errors[name] <= ERROR:
                break
        contenders[name] = lambda forward=forward, adjoint=adjoint: adjoint(forward(x))
        allocations[name] = allocations_per_call(contenders[name], 2) / 2

    seconds = best_seconds(contenders, *((1, 1) if quick else (20, 7)))
    bare = seconds["bare cufinufft plan"]
    print(f"{'':<32}{'ms':>9}{'/ bare':>9}{'error':>10}")
    for name, value in seconds.items():
        print(f"{name:<32}{value * 1e3:>9.3f}{value / bare:>9.2f}{errors[name]:>10.1e}")
    for name in (name for name in seconds if name.startswith("Nufft")):
        verdict(f"{name} / bare plan", seconds[name] / bare, 1.05)
        verdict(f"{name}, allocations per transform", allocations[name], 1)


if __name__ == "__main__":
    main()
