"""Files of every format version load whole, and compute what they did."""

import pytest
import torch

from tests.saved.model import FOLDER, POINTS, make

FORMATS = [1]


def load_model(version):
    return torch.load(FOLDER / f"format{version}_model.pt", weights_only=False)


def load_state_dict(version):
    model = make(scale=7.0)
    model.load_state_dict(torch.load(FOLDER / f"format{version}_state_dict.pt", weights_only=True))
    return model


def fourier_sum(x, rows, columns, sign):
    phases = POINTS[0, :, None, None] * rows[:, None] + POINTS[1, :, None, None] * columns
    return (x * torch.exp(sign * 1j * phases)).sum((1, 2))


@pytest.mark.parametrize("version", FORMATS)
@pytest.mark.parametrize("load", [load_model, load_state_dict])
def test_saved_files_load(load, version):
    model, x = load(version), torch.arange(12.0, dtype=torch.float64).reshape(4, 3) + 1j
    assert model.state_dict().keys() == make().state_dict().keys()

    centred = fourier_sum(x, torch.arange(-2, 2), torch.arange(-1, 2), +1) / 12**0.5
    torch.testing.assert_close(model["fixed"](x), centred)
    wrapped = fourier_sum(x, torch.tensor([0, 1, -2, -1]), torch.tensor([0, 1, -1]), -1)
    torch.testing.assert_close(model["learned"](x), wrapped)
    assert model["learned"].points.requires_grad and model["fixed"].source_check == "version"

    with model["gains"].use(x) as gain, model["buffer"].use(x, 100) as block:
        assert gain == 9 and model["gains"].max_plans == 3 and block.nbytes >= 100
    assert torch.equal(model["factory"].get(x), 2 * POINTS)
    torch.testing.assert_close(model["fft"](x), torch.fft.fft2(x, norm="ortho"))
    wrapper = model["parallel"]  # the saved one comes from a machine with no accelerator
    assert wrapper.to("sim:0" if wrapper.device_ids else "cpu")(torch.tensor([-2.0])).item() == -1
