"""Train a small CT reconstruction across two devices, with astra-toolbox's projector as a layer.

The network learns from random ellipses and is tested on a real head scan, which stands in for a
slice of attenuation. All projections are simulated. Needs `pip install astra-toolbox`.
"""

import math

import astra
import common
import torch
from torch import nn
from tqdm import trange

import devres

NOISE = 0.003  # of the image's side, which is the longest that a projection can be


class Radon(devres.LinearOperator):
    arrays = "numpy"

    def __init__(self, angles, size):
        super().__init__((size, size), (len(angles), 3 * size // 2), dtype=torch.float32)
        self.register_buffer("angles", angles)

    def build(self, device):
        rays = astra.create_proj_geom("parallel", 1.0, self.output_shape[1], self.angles.numpy())
        return astra.create_projector("linear", rays, astra.create_vol_geom(*self.input_shape))

    def destroy(self, projector):  # It is a number in astra's table, which nothing else would free.
        astra.projector.delete(projector)

    def matvec(self, projector, image):
        number, sinogram = astra.create_sino(image, projector)
        astra.data2d.delete(number)
        return sinogram

    def rmatvec(self, projector, sinogram):
        number, image = astra.create_backprojection(sinogram, projector)
        astra.data2d.delete(number)
        return image


class Reconstruction(nn.Module):
    """Filtered back-projection, then steps that each see what the image leaves unexplained."""

    def __init__(self, radon, steps=3, channels=16):
        super().__init__()
        self.radon = radon
        self.steps = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(2, channels, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(channels, 1, 3, padding=1),
            )
            for _ in range(steps)
        )
        views, detectors = radon.output_shape
        lag = (torch.arange(detectors)[:, None] - torch.arange(detectors)).abs()
        ramp = torch.where(lag == 0, 0.25, -(lag % 2) / (math.pi * lag).square())  # Ram-Lak
        self.register_buffer("filter", ramp * math.pi / views)

    def back_project(self, sinograms):
        return self.radon.adjoint(sinograms @ self.filter)

    def forward(self, sinograms):
        images = self.back_project(sinograms)
        for step in self.steps:
            unexplained = self.back_project(sinograms - self.radon(images))
            images = images + step(torch.stack([images, unexplained], 1))[:, 0]
        return images


def acquire(radon, images):
    sinograms = radon(images)
    return sinograms + NOISE * images.shape[-1] * torch.randn_like(sinograms)


def train(model, devices, steps):
    parallel = devres.DataParallel(model, devices) if len(devices) > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc="Training"):
        truth = common.phantoms(2, model.radon.input_shape).to(devices[0])
        loss = (parallel(acquire(model.radon, truth)) - truth).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main(arguments=None):
    options = common.parse_options("ct_astra", __doc__, arguments, size=96, steps=300)
    devices = common.choose_devices()[:2]
    torch.manual_seed(0)
    views = options.size // 4
    radon = Radon(torch.arange(views) * math.pi / views, options.size)
    model = Reconstruction(radon).to(devices[0])
    train(model, devices, options.steps)

    truth = common.head(radon.input_shape).to(devices[0])
    with torch.no_grad():
        sinogram = acquire(radon, truth[None])
        results = {"Back-projection": model.back_project(sinogram), "Network": model(sinogram)}
    figure, axes = common.panels(1, 4, "Trained on ellipses, tested on a head (simulated CT)")
    common.show(axes[0, 0], truth, "Truth")
    common.show(axes[0, 1], sinogram[0], f"{views} projections", white=float(sinogram.max()))
    axes[0, 1].set_aspect(sinogram.shape[2] / views)
    for panel, (name, images) in zip(axes[0, 2:], results.items(), strict=True):
        caption = f"{name}: {common.relative_error(images[0], truth):.1%} error"
        print(caption)
        common.show(panel, images[0], caption)
    print(devres.registry)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
