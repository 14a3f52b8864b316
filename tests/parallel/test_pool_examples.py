"""The examples for several hosts, started as their users would start them."""

import contextlib
import io
import os
import re
import runpy
import sys
from unittest import mock

import numpy as np
import pytest

from tests.parallel.hosts import two_hosts
from tests.parallel.ranks import Ranks
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


def run_script(rank, script, folder, *args):
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", [str(script), *map(str, args)]),
        contextlib.chdir(folder),
        contextlib.redirect_stdout(output),
    ):
        runpy.run_path(str(script), run_name="__main__")
    (folder / f"{rank}.txt").write_text(output.getvalue())
    return output.getvalue()


def on_two_ranks(script, *args, cwd):
    ranks = Ranks(2, quiet=False)
    ranks.run(run_script, script, cwd, *args)
    ranks.end()
    return [(cwd / f"{rank}.txt").read_text() for rank in range(2)]


@pytest.fixture
def launch():
    """torchrun itself, on two hosts, takes six interpreters to start."""
    if os.environ.get("DEVRES_SOAK"):
        with two_hosts() as hosts:
            yield hosts.torchrun
    else:
        yield on_two_ranks


def test_one_script_reconstructs_a_data_set_plainly_and_on_two_ranks(launch, tmp_path):
    script = EXAMPLES / "pool_dataset.py"
    plain = run_script("plain", script, tmp_path, "--frames", 5, "--out", "plain.npy")
    first, second = launch(script, "--frames", 5, "--out", "ranks.npy", cwd=tmp_path)
    for output in (plain, first):
        assert float(re.search(r"5 frames saved .* error (\S+)", output)[1]) < 0.01
    assert "frames saved" not in second
    frames = [np.load(tmp_path / name) for name in ("plain.npy", "ranks.npy")]
    np.testing.assert_allclose(*frames, atol=0.01)


def test_two_stages_run_on_two_ranks_each_with_its_own_plans(launch, tmp_path):
    first, second = launch(EXAMPLES / "pipeline_two_hosts.py", cwd=tmp_path)
    assert "Nufft" in first and "LowPass" not in first
    assert "LowPass" in second and "Nufft" not in second
    assert float(re.search(r"8 images; .* one process (\S+)", second)[1]) < 1e-4
