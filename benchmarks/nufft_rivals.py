"""The contenders of benchmarks/nufft.py, behind one interface. It measures nothing by itself.

Each takes `(points, shape, weights, maps, threads, **setting)` and has `normal(x)`, which is
Σ_c conj(S_c)·AᴴWA(S_c·x), unscaled. Weights and maps may be None. `points` may be edited in
place between calls if it requires a gradient.
"""

import math

import numpy as np
import torch

FFTW_ESTIMATE, FFTW_MEASURE = 64, 0


class Devres:
    def __init__(self, points, shape, weights, maps, threads, **setting):
        from devres.nufft import Nufft

        self.op = Nufft(points, shape, **setting)
        self.weights, self.maps = weights, maps

    def normal(self, x):
        return self.op.normal(x, weights=self.weights, maps=self.maps)

    def pair(self, x):
        return self.op.adjoint(self.op(x))

    def first_coil(self, x):
        return self.op(x if self.maps is None else x * self.maps[0])


class DevresTransforms(Devres):
    """The same sum, written out as a user of another library would write it."""

    def normal(self, x):
        return self.op.adjoint(self.weights * self.op(x, maps=self.maps), maps=self.maps)


class TwoTransforms:
    def __init__(self, points, shape, weights, maps, threads, **setting):
        self.points, self.shape, self.weights, self.maps = points, shape, weights, maps
        self.conjugate_maps = None if maps is None else maps.conj().resolve_conj()
        self.prepare(threads, **setting)

    def normal(self, x):
        samples = self.forward(x if self.maps is None else x * self.maps)
        coils = self.adjoint(samples if self.weights is None else samples * self.weights)
        return coils if self.maps is None else (coils * self.conjugate_maps).sum(0)

    def pair(self, x):
        return self.adjoint(self.forward(x))

    def first_coil(self, x):
        return self.forward(x) if self.maps is None else self.forward(x * self.maps)[0]


class PytorchFinufft(TwoTransforms):
    def prepare(self, threads, **setting):
        from pytorch_finufft import functional

        self.functional, self.options = functional, {"modeord": 0, "nthreads": threads, **setting}

    def forward(self, x):
        return self.functional.finufft_type2(self.points, x, isign=-1, **self.options)

    def adjoint(self, y):
        return self.functional.finufft_type1(self.points, y, self.shape, isign=1, **self.options)


class MriNufft(TwoTransforms):
    """Its own autograd wrapper needs deepinv, so `_Differentiable` runs the same transforms."""

    def prepare(self, threads, backend="finufft", **setting):
        from mrinufft import get_operator

        coils = 1 if self.maps is None else len(self.maps)
        samples = self.points.detach().T.contiguous().numpy()
        if backend == "finufft":
            setting |= {"n_trans": coils}
        else:
            samples = samples / np.float32(2 * math.pi)
        self.op = get_operator(backend)(
            samples, self.shape, n_coils=coils, nthreads=threads, **setting
        )

    def normal(self, x):
        if self.points.requires_grad:
            self.op.update_samples(self.points.detach().numpy().T, unsafe=True)
        return super().normal(x) * float(self.op.norm_factor) ** 2

    def first_coil(self, x):
        return super().first_coil(x) * float(self.op.norm_factor)

    def forward(self, x):
        return (
            _Differentiable.apply(x, self.points, self, False)
            if _records(x, self)
            else self.op.op(x)
        )

    def adjoint(self, y):
        return (
            _Differentiable.apply(y, self.points, self, True)
            if _records(y, self)
            else self.op.adj_op(y)
        )


def _records(data, rival):
    return torch.is_grad_enabled() and (data.requires_grad or rival.points.requires_grad)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, data, points, rival, is_adjoint):
        ctx.rival, ctx.is_adjoint = rival, is_adjoint
        ctx.save_for_backward(data)
        return (rival.op.adj_op if is_adjoint else rival.op.op)(data.detach())

    @staticmethod
    def backward(ctx, grad):
        op, shape, data = ctx.rival.op, ctx.rival.shape, ctx.saved_tensors[0].detach()
        by_data = by_points = None
        if ctx.needs_input_grad[0]:
            by_data = (op.op if ctx.is_adjoint else op.adj_op)(grad)
        if ctx.needs_input_grad[1]:
            modes, values = (grad, data) if ctx.is_adjoint else (data, grad)
            numbers = torch.meshgrid(*(torch.arange(n) - n // 2 for n in shape), indexing="ij")
            by_points = torch.stack(
                [(values.conj() * op.op(modes * n)).imag.sum(0) for n in numbers]
            )
        return by_data, by_points, None, None


class TorchKbNufft(TwoTransforms):
    def prepare(self, threads, **setting):
        import torchkbnufft

        self.to_points = torchkbnufft.KbNufft(self.shape, **setting)
        self.to_grid = torchkbnufft.KbNufftAdjoint(self.shape, **setting)

    def forward(self, x):
        return self.to_points(x.reshape(1, -1, *self.shape), self.points)[0].squeeze(0)

    def adjoint(self, y):
        return self.to_grid(y.reshape(1, -1, y.shape[-1]), self.points)[0].squeeze(0)


class TorchKbToeplitz:
    def __init__(self, points, shape, weights, maps, threads, **setting):
        import torchkbnufft

        weights = None if weights is None else weights[None]
        kernel = torchkbnufft.calc_toeplitz_kernel(points, shape, weights, norm="ortho", **setting)
        self.kernel = kernel * math.prod(2 * size for size in shape)
        self.maps, self.convolve = maps[None], torchkbnufft.ToepNufft()

    def normal(self, x):
        return self.convolve(x[None, None], self.kernel, smaps=self.maps, norm="ortho")[0, 0]


def _loosest_first(**setting):
    return [{**setting, "eps": eps} for eps in (8e-4, 4e-4, 2e-4, 1e-4, 5e-5, 3e-5)]


_FINUFFT = [
    _loosest_first(upsampfac=1.25, fftw=FFTW_ESTIMATE),
    _loosest_first(upsampfac=1.25, fftw=FFTW_MEASURE),
    _loosest_first(upsampfac=2.0, fftw=FFTW_MEASURE),
]
_KAISER_BESSEL = [[{"numpoints": 5, "table_oversamp": 2**15}]]  # the default table is too coarse

# Name: the class, the workloads that it can run, and ladders of settings. Of each ladder, the
# first setting that is accurate enough is timed.
CONTENDERS = {
    "devres": (Devres, "abcde", [_loosest_first()]),
    "devres, FINUFFT": (Devres, "abcde", [_loosest_first(backend="finufft")]),
    "devres, adjoint(op(x))": (DevresTransforms, "c", [_loosest_first()]),
    "pytorch-finufft": (PytorchFinufft, "abcde", _FINUFFT),
    "mri-nufft": (MriNufft, "abcde", _FINUFFT),
    "mri-nufft, ducc0": (MriNufft, "ade", [_loosest_first(backend="ducc0")]),  # has no autograd
    "torchkbnufft": (TorchKbNufft, "e", _KAISER_BESSEL),
    "torchkbnufft, Toeplitz": (TorchKbToeplitz, "abd", _KAISER_BESSEL),
}
