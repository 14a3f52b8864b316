"""The fixture that users get, in a pytest run of their own."""

from tests.support import run_python

USERS_TESTS = """
import pytest, torch, devres

def test_a_backward_comes_first():
    torch.ones(1, requires_grad=True).sum().backward()

def test_a_full_device(simulated_devices):
    assert len(simulated_devices) == 3
    devres.testing.set_capacity(simulated_devices[2], 0)
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1, device=simulated_devices[2])

def test_the_capacity_is_back(simulated_devices):
    torch.ones(1, device=simulated_devices[2], requires_grad=True).sum().backward()
"""


def test_the_fixture_works_after_another_tests_backward(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["devres.testing.pytest_plugin"]')
    (tmp_path / "pytest.ini").write_text("[pytest]\ndevres_simulated_devices = 3")
    result = run_python(
        "import pytest; raise SystemExit(pytest.main([]))",
        cwd=tmp_path,
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    assert "3 passed" in result.stdout
