"""What other engines send to their workers, which import it by name."""

import os
import time

import torch

import devres

builds = []


class Solver(devres.DeviceResource):
    scope = "process"

    def __init__(self, matrix):
        super().__init__()
        self.register_buffer("matrix", matrix)

    def build(self, device):
        builds.append(device)
        return torch.linalg.lu_factor(self.matrix)


def solve(solver, b, folder):
    """The solution, this worker and its builds so far. It waits until two workers have a task."""
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 120
    while len(os.listdir(folder)) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    with solver.use(b) as (lu, pivots):
        return torch.linalg.lu_solve(lu, pivots, b), os.getpid(), len(builds)
