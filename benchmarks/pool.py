"""Start-up, overhead, speed on CPU workers and memory of devres.Pool.

Start-up: wall time in a fresh process that has imported torch and devres, from making the model to
holding its first result. Pool's figure includes loading its own code. The rival spawns two gloo
ranks, wraps the model in DDP and sends one result back.

Overhead: wall time on simulated devices, so it is host time and says nothing about a GPU's speed.
Both rivals get the same batches on the host, run without gradients, and deliver to the host.
Their results are compared. Here and for CPU workers, rivals take turns, and a figure is the median
of the ratios within a round, which a machine's changes of speed disturb least.

CPU workers: wall time of conjugate-gradient reconstructions with warm plans and one thread each.
It needs two idle cores. The two independent processes do half of the frames each, started together.

Memory: peak resident size of a fresh process that streams 1 MiB results, alone or as rank 0 of two
ranks on loopback, after N batches and again after 10 N more.
"""

import compileall
import contextlib
import math
import os
import resource
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import devres

SPAWN = torch.multiprocessing.get_context("spawn")
FRAMES = 16


def report(what, detail, figure, target, holds):
    print(f"{what:<52}{detail:<36}{figure:8.2f}   target {target:<8} {'ok' if holds else 'MISSED'}")


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def times_by_round(calls, rounds):
    return torch.tensor([[seconds(call) for call in calls] for _ in range(rounds)])


def median(table):
    return table.quantile(0.5, dim=0).tolist()


@contextlib.contextmanager
def processes(function, count, *args):
    """Run `function(pipe, index, *args)` in fresh processes, and yield our ends of the pipes."""
    pipes, started = [], []
    for index in range(count):
        ours, theirs = SPAWN.Pipe()
        started.append(SPAWN.Process(target=function, args=(theirs, index, *args)))
        started[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        yield pipes
    finally:
        for pipe in pipes:
            pipe.close()
        for process in started:
            process.join()


def join_ranks(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


def first_result_from_pool(pipe, _):
    start = time.perf_counter()
    with devres.Pool(nn.Linear(8, 8), ["cpu", "cpu"]) as pool:
        next(pool.map(torch.ones(100, 4, 8)))
        pipe.send(time.perf_counter() - start)


def first_result_from_ddp(pipe, rank, folder):
    join_ranks(rank, folder)
    pipe.send(nn.parallel.DistributedDataParallel(nn.Linear(8, 8))(torch.ones(4, 8)).tolist())
    dist.barrier()
    dist.destroy_process_group()


def time_start_up():
    compileall.compile_dir(os.path.dirname(devres.__file__), quiet=1)  # As pip does on installing.
    ours, theirs = [], []
    for _ in range(3):
        with processes(first_result_from_pool, 1) as (pipe,):
            ours.append(pipe.recv())
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            with processes(first_result_from_ddp, 2, folder) as pipes:
                pipes[0].recv()
                theirs.append(time.perf_counter() - start)
                pipes[1].recv()
    ratio = min(theirs) / min(ours)
    detail = f"{min(ours) * 1e3:.1f} ms, DDP {min(theirs) * 1e3:.0f} ms"
    report("First result: times sooner than DDP", detail, ratio, ">= 100", ratio >= 100)


def small_layers(device):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(100))).to(device)


@torch.no_grad()
def time_against_data_parallel(devices):
    model, batches = small_layers(devices[0]), list(torch.randn(100, 16, 8))

    def pooled():
        with devres.Pool(model, devices) as pool:
            return list(pool.map(batches, progress=False))

    def stock():
        wrapper = nn.DataParallel(model, [device.index for device in devices])
        return [wrapper(batch).cpu() for batch in batches]

    torch.testing.assert_close(pooled(), stock())
    table = times_by_round([pooled, stock], rounds=5)
    (ours, theirs), ratio = median(table), median(table[:, 0] / table[:, 1])
    detail = f"{ours * 1e3:.0f} ms, stock {theirs * 1e3:.0f} ms"
    report("100 batches, 100 layers: / DataParallel loop", detail, ratio, "<= 0.15", ratio <= 0.15)


class Reconstruction(nn.Module):
    """CG-SENSE on a 256 x 256 grid, with 8 coils and 128 radial spokes of 512 samples."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        angles, radii = torch.arange(128) * math.pi / 128, torch.linspace(-3.14, 3.14, 512)
        points = torch.stack([angles.cos().outer(radii), angles.sin().outer(radii)]).flatten(1)
        self.nufft = devres.nufft.Nufft(points, (256, 256))
        self.register_buffer("maps", torch.randn(8, 256, 256, dtype=torch.complex64))

    def forward(self, samples):
        residual = direction = (self.maps.conj() * self.nufft.adjoint(samples)).sum(0)
        image, energy = torch.zeros_like(residual), residual.norm() ** 2
        for _ in range(10):
            curved = self.nufft.normal(direction, maps=self.maps)
            step = energy / (direction.conj() * curved).real.sum()
            image, residual = image + step * direction, residual - step * curved
            energy, previous = residual.norm() ** 2, energy
            direction = residual + energy / previous * direction
        return image


def scans(count):
    return [torch.randn(8, 128 * 512, dtype=torch.complex64) for _ in range(count)]


@torch.no_grad()
def reconstruct_on_request(pipe, _):
    torch.set_num_threads(1)
    model, share = Reconstruction(), scans(FRAMES // 2)
    with contextlib.suppress(EOFError):
        while pipe.recv():
            pipe.send(len([model(samples) for samples in share]))


def time_cpu_workers():
    model, frames = Reconstruction(), scans(FRAMES)
    with (
        devres.Pool(model, ["cpu"]) as one,
        devres.Pool(model, ["cpu", "cpu"]) as two,
        processes(reconstruct_on_request, 2) as pipes,
    ):

        def independent():
            for pipe in pipes:
                pipe.send(True)
            assert sum(pipe.recv() for pipe in pipes) == FRAMES

        calls = [lambda pool=pool: list(pool.map(frames, progress=False)) for pool in (one, two)]
        table = times_by_round([*calls, independent], rounds=8)[1:]  # the first warms up
    alone, together, apart = median(table)
    gain, ratio = median(table[:, 0] / table[:, 1]), median(table[:, 1] / table[:, 2])
    detail = f"{together:.2f} s, one worker {alone:.2f} s"
    report("NUFFT, two CPU workers: times faster than one", detail, gain, ">= 1.8", gain >= 1.8)
    detail = f"{together:.2f} s, processes {apart:.2f} s"
    report("  or: time / two independent processes", detail, ratio, "<= 1.1", ratio <= 1.1)


class Expand(nn.Module):
    def forward(self, index):
        return torch.full((2**18,), float(index))


def stream_results(pipe, rank, folder):
    torch.set_num_threads(1)
    if folder is not None:
        join_ranks(rank, folder)
    peaks = []
    with devres.Pool(Expand(), ["cpu", "cpu"], distributed=True) as pool:
        for count in (200, 2000):
            for index, result in enumerate(pool.map(range(count), progress=False)):
                assert result.mean() == index
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    pipe.send([peak / (2**20 if sys.platform == "darwin" else 2**10) for peak in peaks])
    if folder is not None:
        dist.destroy_process_group()


def measure_memory():
    with tempfile.TemporaryDirectory() as folder:
        for what, count, store in (("one process", 1, None), ("rank 0 of two", 2, folder)):
            with processes(stream_results, count, store) as pipes:
                (few, many), *_ = [pipe.recv() for pipe in pipes]
            detail, ratio = f"{many:.0f} MiB, before {few:.0f} MiB", many / few
            report(f"10 x the batches: peak memory, {what}", detail, ratio, "<= 1.1", ratio <= 1.1)


def main():
    torch.set_num_threads(1)
    time_start_up()
    measure_memory()
    time_cpu_workers()
    time_against_data_parallel(devres.testing.simulate(4))


if __name__ == "__main__":
    main()
