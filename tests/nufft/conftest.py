import pytest

import devres
from devres.nufft import recipe


@pytest.fixture(params=["finufft", "ducc0", "torch"])
def backend(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture(autouse=True)
def empty_shared_cache():
    yield
    devres.registry.clear()


@pytest.fixture
def forget_choices():
    """A function that makes the next call choose its backend afresh."""

    def forget():
        recipe._recipe.cache_clear()

    yield forget
    forget()
