"""`make test-gpu` passes only if every required part has run."""

import sys

import pytest

from tests.cuda import on_gpu

PASSED = '<testcase classname="tests.cuda.test_pool" name="test_order"/>'


def pool_test(child):
    return f'<testcase classname="tests.cuda.test_pool" name="test_other">{child}</testcase>'


@pytest.mark.parametrize(
    ("cases", "verdict"),
    [
        (PASSED, "ok"),
        (PASSED + pool_test('<skipped message="needs a second GPU"/>'), "ok"),
        (pool_test('<skipped message="needs a second GPU"/>'), "DID NOT RUN"),
        ("", "DID NOT RUN"),
        (PASSED + pool_test('<skipped message="needs cupy"/>'), "FAILED"),
        (PASSED + pool_test("<failure/>"), "FAILED"),
        (PASSED + pool_test("<error/>"), "FAILED"),
    ],
)
def test_a_part_needs_a_pass_and_an_excuse_for_each_skip(
    tmp_path, monkeypatch, capsys, cases, verdict
):
    monkeypatch.setattr(on_gpu, "REQUIRED", {"Pool": on_gpu.REQUIRED["Pool"]})
    (tmp_path / "report.xml").write_text(f"<testsuite>{cases}</testsuite>")
    assert on_gpu.summarize(list(on_gpu.outcomes_in(tmp_path / "report.xml"))) == (verdict == "ok")
    assert capsys.readouterr().out.splitlines()[2].endswith(verdict)


def test_a_benchmark_that_crashes_keeps_its_figures_and_fails(monkeypatch):
    monkeypatch.setattr(on_gpu, "DEADLINE", float("inf"))
    command = [sys.executable, "-c", "print('Figure: a / b = 0.5'); raise SystemExit(3)"]
    assert list(on_gpu.step("benchmark", 60, command)) == [
        ("figure::a / b", "passed", "0.5"),
        ("benchmark", "failed", "exit code 3"),
    ]
