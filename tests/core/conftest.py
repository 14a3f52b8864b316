import gc

import pytest

import devres


@pytest.fixture(autouse=True)
def empty_registry(devices):
    """Budgets act across resources, so plans left by other tests would count."""
    devres.registry.clear()
    yield
    for device in ["cpu", *devices]:
        devres.registry.set_budget(device, None)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()
