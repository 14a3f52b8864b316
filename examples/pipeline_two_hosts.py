"""Inference with the layers of one network on two hosts, each stage with a resource of its own.

On the first host, whose address is HOST, and then with --node-rank 1 on the second:

    torchrun --nnodes 2 --node-rank 0 --master-addr HOST --master-port 29500 \\
        examples/pipeline_two_hosts.py

To try it on one machine: torchrun --nproc-per-node 2 examples/pipeline_two_hosts.py
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import devres
from devres.nufft import Nufft

SIZE, SAMPLES, SCANS, MICROBATCHES = 32, 2000, 8, 4


class Gridding(nn.Module):
    """The first stage: from k-space samples to a rough image, with a NUFFT plan."""

    def __init__(self):
        super().__init__()
        self.nufft = Nufft(torch.rand(2, SAMPLES) * 6 - 3, (SIZE, SIZE), norm="ortho")
        self.layer = nn.Conv2d(2, 4, 3, padding=1)

    def forward(self, samples):
        image = self.nufft.adjoint(torch.view_as_complex(samples))
        return self.layer(torch.stack([image.real, image.imag], dim=1)).relu()


class LowPass(devres.DeviceResource):
    def __init__(self, width):
        super().__init__()
        self.width = width

    def build(self, device, size):
        frequencies = torch.fft.fftfreq(size, device=device)
        return torch.exp(-(frequencies[:, None] ** 2 + frequencies**2) / self.width**2)


class Smoothing(nn.Module):
    """The second stage, with a filter as its plan."""

    def __init__(self):
        super().__init__()
        self.low_pass = LowPass(width=0.25)
        self.layer = nn.Conv2d(4, 1, 3, padding=1)

    def forward(self, features):
        with self.low_pass.use(features, features.shape[-1]) as response:
            return self.layer(torch.fft.ifft2(torch.fft.fft2(features) * response).real)


def make_stage(index):
    torch.manual_seed(index)  # A trained network would load this stage's weights here.
    return (Gridding, Smoothing)[index]().eval()


@torch.no_grad()
def main():
    if os.environ.get("WORLD_SIZE") != "2":
        sys.exit(f"This example needs torchrun and two ranks.\n\n{__doc__}")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank = dist.get_rank()

    stage = PipelineStage(make_stage(rank).to(device), rank, num_stages=2, device=device)
    schedule = ScheduleGPipe(stage, MICROBATCHES)
    scans = torch.randn(SCANS, SAMPLES, 2, generator=torch.Generator().manual_seed(2))
    images = schedule.eval(scans.to(device)) if rank == 0 else schedule.eval()
    print(f"Plans on rank {rank}:\n{devres.registry}", flush=True)

    if rank == 1:
        expected = make_stage(1)(make_stage(0)(scans))
        error = (images.cpu() - expected).norm() / expected.norm()
        print(f"{len(images)} images; relative difference from one process {error:.2e}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
