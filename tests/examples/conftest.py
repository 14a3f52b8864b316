import importlib

import pytest

from tests.support import ROOT


@pytest.fixture
def example(monkeypatch):
    """Imports a module of examples/ by name, as the scripts there import each other."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module
