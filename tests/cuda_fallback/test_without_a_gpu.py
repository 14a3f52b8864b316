"""The report, the extension and cuFINUFFT's arithmetic, on a machine that may have no GPU."""

import itertools
import re

import pytest
import torch

import devres
from devres import _native
from devres.nufft.backends import cufinufft, gridding
from tests.support import run_python


def test_the_report_says_what_loads_and_how_to_mend_the_rest(tmp_path):
    (tmp_path / "pyfftw.py").write_text("raise OSError('libfftw3.so.3:\\n no such file')")
    report = run_python(
        f"""
        import runpy, sys
        sys.path.insert(0, {str(tmp_path)!r})
        sys.modules["cufinufft"] = sys.modules["cupy"] = None
        runpy.run_module("devres", run_name="__main__")
        """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    ).stdout
    assert devres.__version__ in report and torch.__version__ in report
    assert re.search(r"cuda +none: ", report)
    assert re.search(r" finufft +[\d.]+ loads", report)
    for name, cause, command in (
        ("pyfftw", "libfftw3.so.3: no such file", "pip install pyfftw"),
        ("cufinufft", "No module named", 'pip install "cufinufft>=2.5.1,<2.6" nvidia-cuda-runtime'),
        ("cupy", "import of cupy", 'pip install "cupy-cuda1'),
    ):
        assert re.search(rf"{name} +does not load.*\n +Why: {cause}.*\n +Mend: {command}", report)


@pytest.mark.parametrize("device", [-1, 100, 1000])
def test_the_extension_answers_unknown_for_a_device_it_has_not_prepared(device):
    assert _native.cuda_compare(device, 0, 8, 8, 8) is None
    assert _native.cuda_is_capturing(device, 8) is None
    assert _native.cuda_is_capturing(device, 0) is False
    with pytest.raises(RuntimeError, match=r"driver did not load|out of range|context failed"):
        _native.cuda_attach(device)
    with pytest.raises(RuntimeError, match="not loaded"):
        _native.cuda_trust_compare(device, True)


def test_grid_sides_round_up_as_in_cufinufft():
    def is_smooth(number):
        return number % 2 == 0 and 30**12 % number == 0

    for least in range(1, 1500, 7):
        assert gridding.smooth_length(least) == next(filter(is_smooth, itertools.count(least)))


@pytest.mark.parametrize(
    ("batch", "grid_mib", "grids"), [(1, 2, 1), (8, 2, 8), (9, 2, 5), (32, 100, 2), (8, 1024, 1)]
)
def test_a_batch_shares_its_grids_evenly_within_a_memory_limit(batch, grid_mib, grids):
    assert cufinufft._grids(batch, grid_mib * 2**20) == grids


@pytest.mark.parametrize(
    ("batch", "length", "size"), [(8, 10**5, 8), (96, 10**8, 16), (7, 2**30, 1)]
)
def test_a_batch_is_split_before_32_bit_offsets_overflow(batch, length, size):
    assert cufinufft._transforms_per_call(batch, length) == size
