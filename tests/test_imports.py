"""What importing devres costs, and which way imports point."""

import ast
from pathlib import Path

import pytest

import devres
from tests.support import run_python

PACKAGE = Path(devres.__file__).parent
MAY_USE = {
    "core": {"devres.core", "devres._native"},
    "parallel": {"devres.parallel", "devres.core", "devres._native"},
    "testing": {"devres.testing", "devres.core", "devres._native"},
    # Only what a user's resource could, which proves that the public API is enough.
    "cuda": {"devres.cuda", "devres.DeviceResource", "devres.registry"},
    "nufft": {"devres.nufft", "devres.cuda", "devres.DeviceResource", "devres.registry"},
}
PRIVATE_IN_MODULES_AND_TENSORS = {
    "_parameters",
    "_buffers",
    "_modules",
    "_apply",
    "_version",
    "_base",
    "_replicate_for_data_parallel",
    "_forward_hooks",
    "_forward_pre_hooks",
}


def names_in(path):
    """Every dotted name that a file imports or spells out."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.mark.parametrize("package", MAY_USE)
def test_imports_point_one_way(package):
    used = {
        ".".join(name.split(".")[:2])
        for path in (PACKAGE / package).rglob("*.py")
        for name in names_in(path)
        if name.startswith("devres.")
    }
    assert f"devres.{package}" in used and used <= MAY_USE[package]


def test_private_names_of_torch_are_confined():
    def is_private(name):
        first, *rest = name.split(".")
        hidden = [part for part in rest if part.startswith("_") and not part.endswith("__")]
        return (first == "torch" and hidden) or PRIVATE_IN_MODULES_AND_TENSORS.intersection(rest)

    files = {path.name for path in PACKAGE.rglob("*.py") if any(map(is_private, names_in(path)))}
    assert files == {"torch_private.py"}


def test_importing_loads_no_optional_library_and_replaces_nothing_in_torch():
    run_python("""
        import sys
        import torch
        from torch import nn

        owners = nn.Module, torch.Tensor, nn.DataParallel, nn.parallel.DistributedDataParallel
        before = [dict(vars(owner)) for owner in owners]

        from devres import *

        nufft.Nufft(torch.zeros(1, 3), (4,)), cuda.FFT((4,)), cuda.Buffer()
        optional = "finufft cufinufft ducc0 pyfftw cupy matplotlib pytest torch._dynamo".split()
        assert not [name for name in optional if name in sys.modules]
        assert not torch.cuda.is_initialized()
        assert before == [dict(vars(owner)) for owner in owners]
    """)
