import importlib
import warnings

import numpy as np
import pytest

from tests.examples.output import EXAMPLES, assert_is_picture


@pytest.fixture
def example(monkeypatch):
    """Imports a module of examples/ by name, as the scripts there import each other."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def saved(tmp_path):
    def save(array, name="input"):
        np.save(tmp_path / f"{name}.npy", array)
        return tmp_path / f"{name}.npy"

    return save


@pytest.fixture
def run(example, capsys, tmp_path):
    """Runs an example small, checks that it draws a picture, and returns what it printed."""

    def run_example(name, size, steps):
        picture = tmp_path / "picture.png"
        main = example(name).main
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            main(["--size", str(size), "--steps", str(steps), "--out", str(picture)])
        assert_is_picture(picture)
        return capsys.readouterr().out

    return run_example
