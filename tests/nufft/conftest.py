import pytest

import devres


@pytest.fixture(params=["finufft", "ducc0"])
def backend(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture(autouse=True)
def empty_shared_cache():
    yield
    devres.registry.clear()
