"""The examples for several hosts, started as their users would start them."""

import re

import numpy as np
import pytest

from tests.parallel.hosts import two_hosts
from tests.support import ROOT, run_python


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


def test_one_script_reconstructs_a_data_set_plainly_and_on_two_hosts(hosts, tmp_path):
    script = ROOT / "examples" / "pool_dataset.py"
    plain = run_python(script, "--frames", 9, "--out", "plain.npy", cwd=tmp_path).stdout
    first, second = hosts.torchrun(script, "--frames", 9, "--out", "hosts.npy", cwd=tmp_path)
    for output in (plain, first):
        assert float(re.search(r"9 frames saved .* error (\S+)", output)[1]) < 0.01
    assert "frames saved" not in second
    frames = [np.load(tmp_path / name) for name in ("plain.npy", "hosts.npy")]
    np.testing.assert_allclose(*frames, atol=0.01)


def test_two_stages_run_on_two_hosts_each_with_its_own_plans(hosts, tmp_path):
    first, second = hosts.torchrun(ROOT / "examples" / "pipeline_two_hosts.py", cwd=tmp_path)
    assert "NufftPlans" in first and "LowPass" not in first
    assert "LowPass" in second and "NufftPlans" not in second
    assert float(re.search(r"8 images; .* one process (\S+)", second)[1]) < 1e-4
