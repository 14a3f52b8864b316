"""Reconstruct multi-coil MRI by conjugate gradients under stock nn.DataParallel.

It runs on every GPU or, without one, on two simulated devices. By default the data are a simulated
radial acquisition of a real head scan. Files are .npy, or .npz with one array.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import mri
import readers
import torch
from torch import nn
from tqdm import tqdm

import devres
from devres.nufft import Nufft

COILS = 8
NOISE = 0.003
CALIBRATION_RADIUS = 12  # grid cells around the centre of k-space


class Sense(nn.Module):
    """Finds the image that best explains the samples of all coils."""

    def __init__(self, points, shape, iterations):
        super().__init__()
        self.nufft = Nufft(points, shape, norm="ortho")  # Its plans follow the data to any device.
        self.shape, self.iterations = shape, iterations
        self.register_buffer("weights", None)
        self.register_buffer("maps", None)

    def acquire(self, images):
        return self.nufft(self.maps * images[:, None])

    def combine(self, kspace):
        return (self.maps.conj() * self.nufft.adjoint(self.weights * kspace)).sum(1)

    def forward(self, kspace):
        def normal(x):
            return self.nufft.normal(x, weights=self.weights, maps=self.maps)

        return mri.conjugate_gradients(normal, self.combine(kspace), self.iterations)

    def calibrate(self, kspace):
        """Estimate the coil maps from the centre of one frame's k-space."""
        points = self.nufft.points
        cells = points * points.new_tensor(self.shape)[:, None] / (2 * math.pi)
        radius = torch.linalg.vector_norm(cells, dim=0) / CALIBRATION_RADIUS
        window = torch.cos(radius * math.pi / 2).square() * (radius < 1)
        blurred = self.nufft.adjoint(window * self.weights * kspace)
        strength = torch.linalg.vector_norm(blurred, dim=0)
        if not strength.any():
            raise SystemExit("The centre of k-space has no samples to estimate coil maps from.")
        self.maps = torch.where(strength > 0.05 * strength.max(), blurred / strength, 0)


class Scan(NamedTuple):
    points: torch.Tensor
    shape: tuple[int, int]
    kspace: torch.Tensor | None  # (frames, coils, M); None if it is to be simulated
    on_grid: bool


def load(options):
    shape = options.size and (options.size[0], options.size[-1])
    kspace, on_grid = None, options.kspace and not options.points
    if on_grid:
        kspace, points, shape = readers.read_grid(options.kspace, options.coil_axis)
    elif options.points:
        points, shape, unit = readers.read_points(options.points, options.unit, shape)
        print(f"Read {points[0].size:,} points in the unit '{unit}' (--unit and --size override).")
        if options.kspace:
            kspace = readers.read_samples(options.kspace, points.shape[1:])
    else:
        shape = shape or readers.DEFAULT_SHAPE
        points = mri.radial(max(shape) // 4, 2 * max(shape))
    if kspace is not None:
        # Scanners' units can be far enough from 1 for their squares to leave single precision.
        kspace = torch.from_numpy(kspace / abs(kspace).max()).to(torch.complex64).contiguous()
    return Scan(torch.as_tensor(points).float().reshape(2, -1), shape, kspace, bool(on_grid))


def choose_devices():
    if torch.cuda.is_available():
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        print(f"Devices: {', '.join(map(str, devices))}.")
        return devices
    print("Devices: no GPU, so two simulated ones, which run on the CPU.")
    print("On those, stand-ins replace the three CUDA-only copy functions of nn.DataParallel.")
    return devres.testing.simulate(2)


def reconstruct(model, kspace, devices):
    parallel = nn.DataParallel(model)
    images = []
    with tqdm(total=len(kspace), desc="Reconstructing", unit="frame") as progress:
        for batch in kspace.split(len(devices)):
            images.append(parallel(batch).cpu())
            progress.update(len(batch))
    return torch.cat(images)


def plain_adjoint(model, kspace):
    """The baseline: one weighted adjoint, scaled to fit the samples."""
    image = model.combine(kspace)
    predicted = model.acquire(image)
    weighted = model.weights * predicted.conj()
    return (image * (weighted * kspace).sum().real / (weighted * predicted).sum().real).cpu()[0]


def report_simulated(images, baseline, truth):
    print(f"Error against the truth: {mri.relative_error(images, truth):.2%}", end=" ")
    print(f"(adjoint alone, first frame: {mri.relative_error(baseline, truth[0]):.2%})")
    figure, axes = mri.panels(1, 4, f"A real head scan; a simulated {COILS}-coil acquisition")
    mri.show(axes[0, 0], truth[0], f"Truth, frame 1 of {len(truth)}")
    for panel, image, name in (
        (axes[0, 1], baseline, "Adjoint alone"),
        (axes[0, 2], images[0], "Conjugate gradients"),
    ):
        mri.show(panel, image, f"{name}: {mri.relative_error(image, truth[0]):.1%} error")
    mri.show(axes[0, 3], images[0] - truth[0], "Its error, 10 times brighter", white=0.1)
    return figure


def report_measured(model, images, baseline, kspace, name):
    misfit = mri.relative_error(model.acquire(images[:1].to(kspace.device)), kspace)
    print(f"Measured data have no truth. Misfit to the samples of the first frame: {misfit:.2%}")
    figure, axes = mri.panels(1, 3, f"{name}, frame 1 of {len(images)}")
    axes[0, 0].plot(*model.nufft.points.cpu().flip(0).numpy(), ",", color="black")
    axes[0, 0].set(aspect="equal", title="Samples (radians)")
    white = float(images[0].abs().flatten()[: 2**24].quantile(0.998))
    mri.show(axes[0, 1], baseline, "Adjoint alone", white)
    mri.show(axes[0, 2], images[0], "Conjugate gradients", white)
    return figure


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--kspace", type=Path, metavar="FILE", help="measured k-space; a centred grid by default")
    add("--points", type=Path, metavar="FILE", help="where the samples are, if not on a grid")
    add("--unit", choices=readers.UNITS, help="of the points: edge at pi, at 0.5 or at size/2")
    add("--coil-axis", choices=("first", "last"), help="of a grid, where its shape leaves doubt")
    add("--size", type=mri.positive, nargs="+", metavar="N", help="image side, or rows and columns")
    add("--frames", type=mri.positive, default=8, help="to simulate (default: 8)")
    add("--iterations", type=mri.positive, default=12, help="of conjugate gradients (default: 12)")
    add("--out", type=Path, default=Path("out/demo.png"), help="picture (default: out/demo.png)")
    options = parser.parse_args(arguments)
    sizes = options.size or []
    if len(sizes) > 2 or not all(8 <= side <= readers.MAX_SIDE for side in sizes):
        parser.error(f"--size takes one or two numbers from 8 to {readers.MAX_SIDE}")
    if options.unit and not options.points:
        parser.error("--unit describes --points, which is missing")
    if options.kspace and not options.points and options.size:
        parser.error("k-space on a grid has its own size: leave out --size, or give --points")
    return options


@torch.no_grad()
def main(arguments=None):
    options = parse_options(arguments)
    try:
        scan = load(options)
    except readers.BadFile as error:
        raise SystemExit(f"error: {error}") from None
    devices = choose_devices()
    home = devices[0]
    model = Sense(scan.points, scan.shape, options.iterations).to(home)
    count = scan.points.shape[1]
    model.weights = (
        torch.ones(count, device=home) if scan.on_grid else model.nufft.density_weights()
    )

    if scan.kspace is None:
        print("The image is a real head scan; its nodding and the acquisition are simulated.")
        torch.manual_seed(0)
        truth = torch.stack([mri.head(scan.shape, 1.5 * frame) for frame in range(options.frames)])
        model.maps = mri.coil_maps(COILS, scan.shape).to(home)
        kspace = torch.cat([model.acquire(frame.to(home)).cpu() for frame in truth.split(1)])
        kspace = mri.with_noise(kspace, NOISE)
    else:
        kspace = scan.kspace
        model.calibrate(kspace.mean(0).to(home))
    frames, coils, _ = kspace.shape
    print(f"Frames: {frames}. Coils: {coils}. Samples: {count:,}. Image: {tuple(scan.shape)}.")

    images = reconstruct(model, kspace, devices)

    first = kspace[:1].to(home)
    baseline = plain_adjoint(model, first)
    if scan.kspace is None:
        figure = report_simulated(images, baseline, truth)
    else:
        figure = report_measured(model, images, baseline, first, options.kspace.name)
    print(devres.registry)
    mri.save(figure, options.out)
    return images


if __name__ == "__main__":
    main()
