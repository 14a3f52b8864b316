"""The functions in docs/conventions.md equal the libraries that they stand for."""

import math
import re
import types

import pytest
import torch

from tests.support import ROOT

pytestmark = pytest.mark.parametrize("shape", [(12,), (9, 12), (8, 7, 6)], ids=str)

COILS, COUNT = 3, 40

# mri-nufft imports torchkbnufft wherever that is installed.
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="torchkbnufft cannot be imported with this torch"
)


@pytest.fixture(scope="module")
def page():
    text, names = (ROOT / "docs" / "conventions.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    return types.SimpleNamespace(**names)


@pytest.fixture
def points(shape):
    torch.manual_seed(0)
    return (2 * torch.rand(len(shape), COUNT, dtype=torch.float64) - 1) * math.pi


def random(*shape):
    return torch.randn(shape, dtype=torch.complex128)


def assert_within(tolerance, ours, theirs):
    theirs = torch.as_tensor(theirs)
    assert ours.shape == theirs.shape
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


@needs_torchscript
@pytest.mark.parametrize("norm", [None, "ortho"])
def test_torchkbnufft(page, points, shape, norm):
    kb = pytest.importorskip("torchkbnufft")
    accuracy = 2e-3  # of its default interpolation table
    forward, adjoint = (
        kind(shape, dtype=torch.float64) for kind in (kb.KbNufft, kb.KbNufftAdjoint)
    )
    image, data, maps = random(2, 1, *shape), random(2, COILS, COUNT), random(1, COILS, *shape)
    for smaps in (None, maps):
        options = {"smaps": smaps, "norm": norm}
        ours = page.kb_nufft(image, points, shape, **options)
        assert_within(accuracy, ours, forward(image, points, **options))
        ours = page.kb_nufft_adjoint(data, points, shape, **options)
        assert_within(accuracy, ours, adjoint(data, points, **options))

    weights = torch.rand(COUNT, dtype=torch.float64)
    kernel = kb.calc_toeplitz_kernel(points, shape, weights=weights[None], norm=norm)
    theirs = kb.ToepNufft()(image, kernel, smaps=torch.cat([maps, maps]), norm=norm)
    assert_within(accuracy, page.toep_nufft(image, points, shape, weights, maps, norm), theirs)

    batch = torch.stack([points, points.flip(1) / 2])
    ours = page.kb_nufft(image, batch, shape, maps)
    assert_within(accuracy, ours, forward(image, batch, smaps=maps))
    assert_within(accuracy, page.type2(batch, image), forward(image, batch))
    assert_within(accuracy, page.type1(batch, data, shape), adjoint(data, batch))


def test_pytorch_finufft(page, points, shape):
    theirs = pytest.importorskip("pytorch_finufft.functional")
    values, targets = random(2, COUNT), random(2, *shape)
    expected = theirs.finufft_type1(points, values, shape, eps=1e-10)
    assert_within(1e-8, page.finufft_type1(points, values, shape), expected)
    expected = theirs.finufft_type2(points, targets, eps=1e-10)
    assert_within(1e-8, page.finufft_type2(points, targets), expected)
    expected = theirs.finufft_type2(points, targets, eps=1e-10, isign=1, modeord=0)
    assert_within(1e-8, page.type2(points, targets, sign=1, fft_order=False), expected)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:Samples will be rescaled")
def test_mri_nufft(page, points, shape):
    finufft_operator = pytest.importorskip("mrinufft").get_operator("finufft")
    samples = (points.T / (2 * math.pi)).reshape(4, -1, len(shape))
    image, data, smaps = random(*shape), random(COILS, COUNT), random(COILS, *shape)
    options = {"n_coils": COILS, "smaps": smaps.numpy(), "eps": 1e-10}
    theirs = finufft_operator(samples.numpy(), shape, **options)
    assert_within(1e-8, page.mri_op(image, samples, shape, smaps), theirs.op(image.numpy()))
    assert_within(1e-8, page.mri_adj_op(data, samples, shape, smaps), theirs.adj_op(data.numpy()))

    weights = torch.rand(COUNT, dtype=torch.float64)
    theirs = finufft_operator(samples.numpy(), shape, density=weights.numpy(), **options)
    ours = page.mri_adj_op(weights * data, samples, shape, smaps)
    assert_within(1e-8, ours, theirs.adj_op(data.numpy().copy()))
