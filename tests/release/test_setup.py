"""What `make demo` installs on each kind of machine, with scripts in place of its programs."""

import os
import subprocess

import pytest

from tests.support import ROOT, run_python

PYPI, FOR_THE_DRIVER = "-m pip install --quiet -r", "--torch-backend=auto"


@pytest.fixture
def install_torch(tmp_path):
    """Returns the new Python's command lines, and what the user is told."""

    def install(yours="exit 1", nvidia="exit 1", amd="exit 1", new=""):
        new = f'echo "$*" >> {tmp_path}/log\n{new}\necho {tmp_path}'
        programs = {"yours": yours, "new": new, "nvidia-smi": nvidia, "rocm_agent_enumerator": amd}
        for name, script in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        result = subprocess.run(
            [ROOT / "requirements" / "install-torch", "yours", "new"],
            env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            check=True,
        )
        return (tmp_path / "log").read_text(), result.stderr

    return install


def test_a_torch_that_sees_a_gpu_is_used_as_it_is(install_torch, tmp_path):
    commands, _ = install_torch(yours="echo /jetson/site-packages", nvidia="")
    assert "install" not in commands
    assert (tmp_path / "torch.pth").read_text() == "/jetson/site-packages\n"


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_a_gpu_gets_the_build_for_its_driver(install_torch, vendor):
    commands, said = install_torch(**{vendor: ""})
    assert FOR_THE_DRIVER in commands and PYPI not in commands and not said


def test_without_that_build_pypis_serves_and_an_unused_gpu_is_mentioned(install_torch):
    commands, said = install_torch(nvidia="", new='[ "$2" = pip ] || exit 1')
    assert PYPI in commands and "cannot use your GPU" in said


def test_without_a_gpu_pypis_serves(install_torch):
    commands, said = install_torch()
    assert PYPI in commands and FOR_THE_DRIVER not in commands and not said


@pytest.mark.skipif(not (ROOT / "setup.py").exists(), reason="needs the checkout")
def test_windows_gets_one_sentence():
    program = "import runpy, setuptools, sys; sys.platform = 'win32'; runpy.run_path('setup.py')"
    result = run_python(program, cwd=ROOT, check=False, fresh=True)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and "Windows" in result.stderr and "WSL" in result.stderr
