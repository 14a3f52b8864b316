"""The MRI that the examples share: coils, trajectories and conjugate gradients."""

import math

import common
import torch


def coil_maps(coils, shape):
    """Smooth sensitivities of a ring of coils, whose squared magnitudes sum to one."""
    ring = 1.5 * torch.exp(2j * math.pi * torch.arange(coils) / coils)
    maps = 1 / (common.positions(shape) - ring[:, None, None])
    return maps / torch.linalg.vector_norm(maps, dim=0)


def radial(spokes, samples):
    """Evenly turned spokes through the centre of k-space, as `(2, spokes, samples)` radians."""
    return _spokes(torch.arange(spokes) * math.pi / spokes, samples)


def golden_angle(spokes, samples):
    """As `radial`, but turned so that any run of consecutive spokes covers k-space evenly."""
    return _spokes(torch.arange(spokes) * 2 * math.pi / (1 + math.sqrt(5)), samples)


def _spokes(angles, samples):
    radius = (torch.arange(samples) - samples // 2) * 2 * math.pi / samples
    return torch.stack([angles.cos(), angles.sin()])[..., None] * radius


def with_noise(kspace, deviation):
    return kspace + deviation * torch.randn_like(kspace)


def conjugate_gradients(operator, b, iterations, start=None):
    """Solve `operator(x) = b` for each image of a batch. The operator is positive semidefinite."""

    def dot(u, v):
        return (u.conj() * v).real.sum(tuple(range(1, b.ndim)), keepdim=True)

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
