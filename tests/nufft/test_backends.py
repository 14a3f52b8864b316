import pytest
import torch

from tests.nufft import contract


@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize("name", ["finufft", "ducc0", "torch"])
def test_contract(name, check):
    pytest.importorskip(name)
    check(name, torch.device("cpu"))
