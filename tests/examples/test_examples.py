"""The examples, run small."""

import re

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from tests.support import ROOT, run_python, shared_data

EXAMPLES = ROOT / "examples"


def percentage(output, label):
    return float(re.search(rf"{label}: ([\d.]+)%", output)[1])


def table_rows(output):
    """The registry's rows, as dicts."""
    lines = [re.split(r"\s{2,}", line) for line in output.splitlines()]
    header = next(cells for cells in lines if cells[0] == "resource")
    rows = [dict(zip(header, cells, strict=True)) for cells in lines if len(cells) == len(header)]
    return rows[1:]


def assert_is_picture(path):
    assert imread(path)[..., :3].std() > 0.2


@pytest.fixture
def demo(example, tmp_path):
    def run(*arguments):
        return example("demo").main([*map(str, arguments), "--out", str(tmp_path / "demo.png")])

    return run


def test_the_demo_reconstructs_on_two_devices(tmp_path):
    result = run_python(EXAMPLES / "demo.py", "--size", 64, "--frames", 5, cwd=tmp_path)
    assert "acquisition are simulated" in result.stdout
    error = percentage(result.stdout, "against the truth")
    assert error < 10
    assert error < 0.7 * percentage(result.stdout, "adjoint alone, first frame")
    kernels = [row for row in table_rows(result.stdout) if row["resource"] == "ToeplitzKernels"]
    assert [(row["device"], row["builds"]) for row in kernels] == [("sim:0", "1"), ("sim:1", "1")]
    assert "5/5" in result.stderr
    assert "Warning" not in result.stderr
    assert_is_picture(tmp_path / "out" / "demo.png")


def assert_shows(image, truth, tolerance):
    """Estimated coil maps leave the scale and the phase open."""
    shown = image.abs() * truth.norm() / image.norm()
    assert (shown - truth).norm() < tolerance * truth.norm()


def test_samples_from_the_direct_sum_give_their_image(demo, example, tmp_path):
    mri, shape = example("mri"), (32, 40)
    truth, points = mri.head(shape), mri.radial(48, 80)
    rows, columns = (
        torch.exp(-1j * k[..., None] * (torch.arange(n) - n // 2))
        for k, n in zip(points, shape, strict=True)
    )
    kspace = torch.einsum("smi,cij,smj->csm", rows, mri.coil_maps(4, shape) * truth, columns)
    np.save(tmp_path / "k.npy", 1e-25 * kspace.numpy())
    np.save(tmp_path / "p.npy", points.movedim(0, -1).numpy() / (2 * np.pi))
    images = demo("--kspace", tmp_path / "k.npy", "--points", tmp_path / "p.npy", "--size", *shape)
    assert_shows(images[0], truth, 0.1)


def test_a_full_grid_gives_its_inverse_fft(demo, example, tmp_path):
    truth = example("mri").head((33, 40))
    np.save(tmp_path / "k.npy", np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(truth.numpy()))))
    assert_shows(demo("--kspace", tmp_path / "k.npy")[0], truth, 0.03)


def test_the_measured_brain_is_explained_by_its_image(demo, capsys, tmp_path):
    images = demo("--kspace", shared_data("brain_8coil_kspace.npy"))
    assert images.shape == (1, 230, 180)
    assert percentage(capsys.readouterr().out, "first frame") < 6
    assert_is_picture(tmp_path / "demo.png")


def test_a_scanners_trajectory_serves_as_points(demo, capsys):
    images = demo("--points", shared_data("radial_trajectory.npy"), "--frames", 1)
    assert images.shape == (1, 256, 256)
    assert percentage(capsys.readouterr().out, "against the truth") < 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--kspace", "absent.npy"], "absent.npy: cannot be read"),
        (["--kspace", "k.npy", "--size", 64], "has its own size"),
        (["--unit", "grid"], "describes --points"),
        (["--size", 100_000], "from 8 to 4096"),
        (["--frames", 0], "positive whole number"),
    ],
)
def test_the_demo_explains_bad_arguments(demo, capsys, arguments, cause):
    with pytest.raises(SystemExit) as stopped:
        demo(*arguments)
    assert stopped.value.code != 0
    assert cause in f"{stopped.value}{capsys.readouterr().err}"


def test_the_own_resource_is_short_and_builds_once_per_value():
    script = EXAMPLES / "own_resource.py"
    assert len(script.read_text().splitlines()) <= 30
    output = run_python(script).stdout
    errors = re.findall(r"largest error (\S+)", output)
    assert len(errors) == 4
    assert max(map(float, errors)) < 1e-5
    assert [(row["builds"], row["hits"]) for row in table_rows(output)] == [("2", "2")] * 2


def test_the_unrolled_network_learns_and_its_ranks_agree(tmp_path):
    script = EXAMPLES / "unrolled_ddp.py"
    output = run_python(script, "--size", 24, "--steps", 30, cwd=tmp_path, timeout=240).stdout
    assert "networks of 2 ranks: 0.0\n" in output
    assert percentage(output, "Unrolled network") < percentage(output, "Untrained network")
    assert_is_picture(tmp_path / "out" / "unrolled_ddp.png")


def test_the_learned_trajectory_beats_the_radial_one(example, capsys, tmp_path):
    picture = tmp_path / "trajectory.png"
    example("learn_trajectory").main(["--size", "24", "--steps", "30", "--out", str(picture)])
    output = capsys.readouterr().out
    assert percentage(output, "Learned") < 0.9 * percentage(output, "Radial")
    assert_is_picture(picture)
