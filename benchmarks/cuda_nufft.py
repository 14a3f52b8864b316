"""`Nufft` on a GPU: backend="torch" against the FFTs alone, and against each installed rival.

The work is A then its adjoint for 8 coils in complex64, on radial scans of 256 x 256 with 402 x 512
points and of 64 x 64 x 64 with 2,000 x 128. Each library gets the loosest setting at which its
measured error, against the direct sum at 200 of the points, is within 1.5e-4. "The FFTs alone" are
the two on the doubled grid. `normal` is timed on the same scans, with coil maps. Times are wall
time with the queued work included, the least of interleaved rounds.
"""

import argparse
import functools
import math

import torch
from cuda_timing import allocations_per_call, best_seconds, figure, optional, require_gpu

from devres.nufft import Nufft, backends

ERROR = 1.5e-4
TOLERANCES = (1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
TORCH, CUFINUFFT, BARE, FFTS = '"torch"', '"cufinufft"', "bare cufinufft plan", "the FFTs alone"


def radial_points(dimensions, spokes, samples):
    if dimensions == 2:
        angles = torch.arange(spokes) * math.pi / spokes
        directions = torch.stack([angles.cos(), angles.sin()])
    else:
        directions = torch.randn(3, spokes, generator=torch.Generator().manual_seed(0))
        directions /= directions.norm(dim=0)
    radii = (torch.arange(samples) / samples - 0.5) * 2 * math.pi
    return (directions[:, :, None] * radii).flatten(1).cuda()


def forward_error(forward, points, x):
    chosen = torch.randperm(points.shape[1], generator=torch.Generator().manual_seed(0))[:200]
    modes = torch.arange(x.shape[-1], dtype=torch.float64) - x.shape[-1] // 2
    *others, last = torch.exp(-1j * points.cpu().double()[:, chosen, None] * modes)
    expected = x.cpu().cdouble() @ last.T
    for factors in reversed(others):
        expected = (expected * factors.T).sum(-2)
    return float((forward(x).cpu()[:, chosen] - expected).norm() / expected.norm())


def ours(backend, source_check, points, shape, coils, eps):
    op = Nufft(points, shape, eps=eps, backend=backend, source_check=source_check)
    return op, op.adjoint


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


def entrants():
    """By name, what makes a pair of transforms, and its settings from loose to tight."""
    found, names = {}, ["torch"]
    try:
        backends.load("cufinufft")  # which also makes it importable for the rivals
    except ImportError as error:
        print(f"skipped: {error}")
    else:
        names.append("cufinufft")
        found[BARE] = bare_plan, TOLERANCES
        if optional("pytorch_finufft"):
            found["pytorch-finufft"] = pytorch_finufft, TOLERANCES
    for name in names:
        found[f'"{name}"'] = functools.partial(ours, name, "version"), TOLERANCES
        found[f'"{name}", by content'] = functools.partial(ours, name, "content"), TOLERANCES
    if optional("torchkbnufft"):
        found["torchkbnufft"] = torchkbnufft, (4, 5, 6)
    return found


def compare(case, libraries, points, x, repeats):
    coils, *shape = x.shape
    axes = tuple(range(1, x.ndim))
    grid = x.new_zeros(coils, *(2 * side for side in shape))
    contenders = {FFTS: lambda: torch.fft.ifftn(torch.fft.fftn(grid, dim=axes), dim=axes)}
    errors, forwards = {}, {}
    for name, (make, settings) in libraries.items():
        for setting in settings:
            forward, adjoint = make(points, tuple(shape), coils, setting)
            errors[name] = forward_error(forward, points, x)
            if errors[name] <= ERROR:
                break
        forwards[name] = forward
        contenders[name] = lambda forward=forward, adjoint=adjoint: adjoint(forward(x))
    assert errors[TORCH] <= ERROR, errors

    op, maps = forwards[TORCH], torch.randn_like(x)
    for method in "auto", "toeplitz", "transforms":
        contenders[f"normal, {method}"] = functools.partial(
            op.normal, x[0], maps=maps, method=method
        )

    seconds = best_seconds(contenders, *repeats)
    print(f"\n{case:<32}{'ms':>9}{'error':>10}")
    for name, value in seconds.items():
        print(
            f"  {name:<30}{value * 1e3:>9.3f}"
            + (f"{errors[name]:>10.1e}" if name in errors else "")
        )

    figure(f"{case}: {TORCH}, ms", seconds[TORCH] * 1e3)
    aims = {FFTS: None, "torchkbnufft": 0.2, BARE: 1 if len(shape) == 2 else None}
    for rival in filter(seconds.__contains__, aims):
        figure(f"{case}: {TORCH} / {rival}", seconds[TORCH] / seconds[rival], aims[rival])
    figure(f"{case}: normal, ms", seconds["normal, auto"] * 1e3)
    figure(
        f"{case}: normal / two transforms", seconds["normal, auto"] / seconds["normal, transforms"]
    )
    if BARE in seconds:
        figure(f"{case}: {CUFINUFFT} / {BARE}", seconds[CUFINUFFT] / seconds[BARE], 1.05)
        allocations = allocations_per_call(contenders[CUFINUFFT], 2) / 2
        figure(f"{case}: {CUFINUFFT}, allocations per transform", allocations, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    quick = parser.parse_args().quick
    quick = require_gpu() or quick
    libraries = entrants()
    scans = [(2, 16, 12), (3, 8, 4)] if quick else [(2, 256, 402), (3, 64, 2000)]
    for dimensions, size, spokes in scans:
        points = radial_points(dimensions, spokes, 2 * size)
        x = torch.randn(
            2 if quick else 8, *[size] * dimensions, dtype=torch.complex64, device="cuda"
        )
        compare(f"{size}^{dimensions}", libraries, points, x, (1, 1) if quick else (10, 5))


if __name__ == "__main__":
    main()
