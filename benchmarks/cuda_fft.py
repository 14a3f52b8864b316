"""`FFT` against `cupy.fft` and `torch.fft`, under `nn.DataParallel` and on one GPU.

The work is a 2-D FFT of 8 complex64 images of 320 x 320 on each GPU. DataParallel starts new
threads on every call and CuPy caches plans per thread, so there `cupy.fft` plans every time.
Times are wall time with the queued work included, the least of interleaved rounds.
"""

import argparse

import torch
from cuda_timing import allocations_per_call, best_seconds, figure, optional, require_gpu
from torch import nn

from devres.cuda import FFT, cupy_context, to_cupy, to_torch


class CupyFFT(nn.Module):
    def forward(self, x):
        import cupy

        with cupy_context(x):
            return to_torch(cupy.fft.fft2(to_cupy(x)))


class TorchFFT(nn.Module):
    def forward(self, x):
        return torch.fft.fft2(x)


def compare(title, modules, x, quick):
    expected = torch.fft.fft2(x.cpu())
    for name, module in modules.items():
        assert (module(x).cpu() - expected).norm() < 1e-5 * expected.norm(), name
    contenders = {name: lambda module=module: module(x) for name, module in modules.items()}
    seconds = best_seconds(contenders, *((1, 1) if quick else (50, 7)))
    print(f"\n{title:<24}{'µs':>10}{'/ FFT':>9}")
    for name, value in seconds.items():
        print(f"  {name:<22}{value * 1e6:>10,.0f}{value / seconds['FFT']:>9.2f}")
    for rival in "cupy.fft", "torch.fft":
        figure(f"FFT / {rival}, {title}", seconds["FFT"] / seconds[rival])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    quick = parser.parse_args().quick
    quick = require_gpu() or quick
    if not optional("cupy"):
        return

    shape, count = (16, 16) if quick else (320, 320), torch.cuda.device_count()
    modules = {"FFT": FFT(shape), "cupy.fft": CupyFFT(), "torch.fft": TorchFFT()}
    x = torch.randn(8 * count, *shape, dtype=torch.complex64, device="cuda")
    compare("one GPU", modules, x[:8], quick)
    figure("FFT, allocations per call", allocations_per_call(lambda: modules["FFT"](x)), 1)
    if count < 2:
        print("skipped: DataParallel needs a second GPU")
        return
    parallel = {name: nn.DataParallel(module) for name, module in modules.items()}
    compare(f"DataParallel on {count}", parallel, x, quick)


if __name__ == "__main__":
    main()
