"""The MRI that the examples share: images, coils, trajectories and conjugate gradients."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from torch.nn import functional


def head(shape, degrees=0.0):
    """The head scan that matplotlib ships, scaled to [0, 1], resized and turned."""
    with cbook.get_sample_data("s1045.ima.gz") as file:
        pixels = np.frombuffer(file.read(), ">u2").reshape(1, 1, 256, 256)
    image = torch.from_numpy((pixels / pixels.max()).astype(np.float32))
    if degrees:
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        turn = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
        grid = functional.affine_grid(turn, image.shape, align_corners=False)
        image = functional.grid_sample(image, grid, mode="bicubic", align_corners=False)
    return functional.interpolate(image, shape, mode="bilinear", antialias=True)[0, 0]


def phantoms(count, shape, ellipses=12):
    """Random overlapping ellipses to train on, so that the head scan stays unseen."""
    position = _positions(shape)
    centre = torch.rand(count, ellipses, 1, 1, dtype=torch.complex64) - (0.5 + 0.5j)
    angle, level, width, height = torch.rand(4, count, ellipses, 1, 1)
    local = (position - centre) * torch.exp(1j * math.pi * angle)
    distance = torch.hypot(local.real / (0.03 + 0.5 * width), local.imag / (0.03 + 0.5 * height))
    images = (torch.sigmoid(20 * (1 - distance)) * (level - 0.3)).sum(1).abs()
    return images / images.amax((1, 2), keepdim=True)


def coil_maps(coils, shape):
    """Smooth sensitivities of a ring of coils, whose squared magnitudes sum to one."""
    ring = 1.5 * torch.exp(2j * math.pi * torch.arange(coils) / coils)
    maps = 1 / (_positions(shape) - ring[:, None, None])
    return maps / torch.linalg.vector_norm(maps, dim=0)


def _positions(shape):
    rows, columns = (torch.linspace(-1, 1, n) for n in shape)
    return rows[:, None] + 1j * columns


def radial(spokes, samples):
    """Evenly turned spokes through the centre of k-space, as `(2, spokes, samples)` radians."""
    angle = torch.arange(spokes)[:, None] * math.pi / spokes
    radius = (torch.arange(samples) - samples // 2) * 2 * math.pi / samples
    return torch.stack([radius * angle.cos(), radius * angle.sin()])


def with_noise(kspace, deviation):
    return kspace + deviation * torch.randn_like(kspace)


def conjugate_gradients(operator, b, iterations, start=None):
    """Solve `operator(x) = b` for each image of a batch. The operator is positive semidefinite."""

    def dot(u, v):
        return (u.conj() * v).real.sum((-2, -1), keepdim=True)

    x = torch.zeros_like(b) if start is None else start
    residual = direction = b if start is None else b - operator(start)
    energy = dot(residual, residual)
    # Once an image has converged, or if it is empty, further steps would divide noise by noise.
    floor = 1e-10 * dot(b, b).detach() + 1e-30
    for _ in range(iterations):
        mapped, active = operator(direction), energy > floor
        step = active * energy / torch.where(active, dot(direction, mapped), 1)
        x, residual = x + step * direction, residual - step * mapped
        previous, energy = energy, dot(residual, residual)
        direction = residual + active * energy / (previous + floor) * direction
    return x


def relative_error(estimate, truth):
    return float(torch.linalg.vector_norm(estimate - truth) / torch.linalg.vector_norm(truth))


def positive(text):
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a positive whole number, not {text!r}")
    return int(text)


def panels(rows, columns, title):
    figure = Figure(figsize=(3.2 * columns, 3.3 * rows + 0.4), layout="compressed")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, squeeze=False)


def show(axes, image, title, white=1.0):
    axes.imshow(image.detach().abs().cpu().numpy(), cmap="gray", vmin=0, vmax=white)
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()


def save(figure, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
