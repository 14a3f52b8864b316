"""The fixture `simulated_devices`. Turn it on with `-p devres.testing.pytest_plugin`.

It has no entry point, which would import torch into every pytest run in the environment.
"""

import contextlib
from collections.abc import Iterator

import pytest
import torch

from devres.testing.simulation.devices import set_capacity, simulate

_SETTING = "devres_simulated_devices"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(_SETTING, "how many devices the fixture simulated_devices gives", default="2")


def pytest_collection_finish(session: pytest.Session) -> None:
    """Simulate before any test runs: after an earlier test's backward() it would be too late."""
    wanted = any("simulated_devices" in getattr(item, "fixturenames", ()) for item in session.items)
    if wanted and not session.config.option.collectonly:
        # The fixture meets the same error again, and then only its own tests fail.
        with contextlib.suppress(RuntimeError, ValueError):
            _simulate(session.config)


@pytest.fixture
def simulated_devices(pytestconfig: pytest.Config) -> Iterator[list[torch.device]]:
    """Simulated devices: two, or `devres_simulated_devices`. Capacities end with the test."""
    devices = _simulate(pytestconfig)
    yield devices
    for device in devices:
        set_capacity(device, None)


def _simulate(config: pytest.Config) -> list[torch.device]:
    count = str(config.getini(_SETTING))
    if not count.isdecimal():
        raise ValueError(f"{_SETTING} must be a whole number of devices, not {count!r}.")
    return simulate(int(count))
