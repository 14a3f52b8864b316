"""The model in this folder's files. `python -m tests.saved.model N` writes those of format N."""

import functools
import sys
from pathlib import Path

import torch
from torch import nn

import devres

FOLDER = Path(__file__).parent
POINTS = torch.tensor([[0.5, -1.0, 2.0], [3.0, 0.25, -2.0]], dtype=torch.float64)


class Gains(devres.DeviceResource):
    def __init__(self, gain):
        super().__init__()
        self.register_buffer("gain", torch.tensor(gain))
        self.power, self.max_plans, self.source_check = 2, 3, "version"

    def build(self, device):
        return self.gain**self.power


def doubled(values, device):
    return 2 * values


def make(scale=1.0):
    """Everything of devres's that can be saved."""
    fixed = devres.nufft.Nufft(scale * POINTS, (4, 3), sign=1, norm="ortho", source_check="version")
    return nn.ModuleDict(
        {
            "fixed": fixed,
            "learned": devres.nufft.Nufft(nn.Parameter(scale * POINTS), (4, 3), fft_order=True),
            "gains": Gains(3 * scale),
            "factory": devres.resource(functools.partial(doubled, POINTS), shareable=True),
            "fft": devres.cuda.FFT((4, 3), norm="ortho"),
            "buffer": devres.cuda.Buffer(),
            "parallel": devres.DataParallel(nn.PReLU(init=0.5 * scale)),
        }
    )


if __name__ == "__main__":
    from tests.saved import model  # so that the pickle names this module, and not __main__

    saved = model.make()
    saved["fixed"](torch.ones(4, 3))  # warm, as a user's would be
    for name, value in ("model", saved), ("state_dict", saved.state_dict()):
        with open(FOLDER / f"format{int(sys.argv[1])}_{name}.pt", "xb") as file:
            torch.save(value, file)
