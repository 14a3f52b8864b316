"""Each example fails on torch's wrapper, and checks its own numbers on ours."""

import runpy

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("replaced_method", "same device"),
        ("object_graph", "same device"),
        ("online_pruning", "cannot be multiplied"),
    ],
)
def test_example(name, failure, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    (stock,) = (line for line in lines if line.startswith("nn.DataParallel fails"))
    assert failure in stock
    assert lines[-1].startswith("devres.DataParallel works")
