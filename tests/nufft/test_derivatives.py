"""Derivatives of every kind, against those of the dense matrix."""

import functools
import os

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from devres.nufft import Nufft, type1, type2, type3
from tests.nufft.reference import (
    dense_type3,
    direct_adjoint,
    direct_forward,
    direct_normal,
    error,
    random_data,
    random_points,
)

COUNT = 5


def real(*shape, seed=0):
    return random_points(*shape, dtype=torch.float64, reach=5, seed=seed)


def data(*shape, seed=1):
    return random_data(*shape, dtype=torch.complex128, seed=seed)


def grid_case(name, shape, sign, fft_order, backend="auto"):
    """A function of real and complex tensors, its dense twin, and inputs."""
    points, x = real(len(shape), COUNT), data(2, *shape)
    convention = {"sign": sign, "fft_order": fft_order}
    make = functools.partial(Nufft, shape=shape, eps=1e-12, backend=backend, **convention)
    weights, maps = real(COUNT, seed=2), data(2, *shape, seed=3)

    def dense_normal(x, k=points, w=weights, s=maps):
        return direct_normal(k, x, shape, w, s, **convention)

    op = make(points)
    return {
        "forward": (
            lambda x, k: make(k)(x),
            lambda x, k: direct_forward(k, x, shape, **convention),
            (x, points),
        ),
        "adjoint": (
            lambda y, k: make(k).adjoint(y),
            lambda y, k: direct_adjoint(k, y, shape, **convention),
            (data(2, COUNT), points),
        ),
        "normal": (
            lambda x, k, w, s: make(k).normal(x, weights=w, maps=s),
            dense_normal,
            (x[0], points, weights, maps),
        ),
        "toeplitz": (lambda x: op.normal(x, weights=weights, maps=maps), dense_normal, (x,)),
        "maps": (
            lambda x, s: op.normal(x, weights=weights, maps=s),
            lambda x, s: dense_normal(x, s=s),
            (x[0], maps),
        ),
    }[name]


def each(function):
    return lambda *batches: torch.stack([function(*one) for one in zip(*batches, strict=True)])


def dense3(c, k, s):
    return c @ dense_type3(k, s, -1).T


CASES = {
    "forward": lambda: grid_case("forward", (3, 2), -1, False),
    "adjoint": lambda: grid_case("adjoint", (2, 3), 1, True),
    "normal": lambda: grid_case("normal", (3,), -1, True),
    "toeplitz": lambda: grid_case("toeplitz", (2, 3), 1, False),
    "maps": lambda: grid_case("maps", (3, 2), -1, True),
    "real 1-D": lambda: (
        lambda x, k: type2(k, x, eps=1e-12),
        lambda x, k: direct_forward(k[None], x, (4,)),
        (real(4), real(COUNT, seed=5)),
    ),
    "paired": lambda: (
        lambda y, k: type1(k, y, (2, 2), eps=1e-12),
        each(lambda y, k: direct_adjoint(k, y, (2, 2))),
        (data(2, 2, 3), real(2, 2, 3)),
    ),
    "type3": lambda: (
        lambda c, k, s: type3(k, c, s, eps=1e-12, sign=-1),
        dense3,
        (data(2, 4), real(2, 4) / 3, real(2, 3, seed=4) / 3),
    ),
    "paired type3": lambda: (
        lambda c, k, s: type3(k, c, s, eps=1e-12, sign=-1),
        lambda c, k, s: each(dense3)(c, k, s.expand(2, 1, 3)),
        (data(2, 2, 4), real(2, 1, 4), real(3, seed=4)),
    ),
}
every_case = pytest.mark.parametrize("name", CASES)


def leaves(inputs):
    return tuple(tensor.clone().requires_grad_() for tensor in inputs)


def loss_of(function):
    def loss(*inputs):
        result = function(*inputs)
        return (result - data(*result.shape, seed=9)).abs().square().sum()

    return loss


def of_one_real_vector(function, inputs):
    """torch.func's Jacobians take real inputs only."""
    parts = [torch.view_as_real(t) if t.is_complex() else t for t in inputs]
    offset = data(*function(*inputs).shape, seed=9)

    def loss(vector):
        pieces = vector.split([part.numel() for part in parts])
        pieces = [piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)]
        pairs = zip(pieces, inputs, strict=True)
        arguments = [torch.complex(*p.unbind(-1)) if t.is_complex() else p for p, t in pairs]
        return torch.view_as_real(function(*arguments) - offset).square().sum()

    return loss, torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize("name", ["forward", "adjoint", "normal", "toeplitz", "maps"])
@pytest.mark.parametrize("shape", [(5,), (4, 3), (3, 1, 4)])
@pytest.mark.parametrize(("sign", "fft_order"), [(-1, False), (1, False), (-1, True), (1, True)])
def test_gradients_match_the_dense_matrix(backend, name, shape, sign, fft_order):
    ours, theirs, inputs = grid_case(name, shape, sign, fft_order, backend)
    inputs = leaves(inputs)
    gradients = [torch.autograd.grad(loss_of(f)(*inputs), inputs) for f in (ours, theirs)]
    assert max(map(error, *gradients)) < 1e-10


# That of "normal" is the slowest by far, and test_normal_derivatives.py has one much like it.
@pytest.mark.parametrize(
    "name", [name for name in CASES if name != "normal" or os.environ.get("DEVRES_SOAK")]
)
def test_gradcheck_and_gradgradcheck(name):
    ours, _, inputs = CASES[name]()
    torch.manual_seed(0)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(
        ours, leaves(inputs), check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert gradgradcheck(ours, leaves(inputs), check_fwd_over_rev=True, **options)


@every_case
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_hessians_by_every_order_of_modes(name, outer, inner):
    ours, theirs, inputs = CASES[name]()
    loss, vector = of_one_real_vector(ours, inputs)
    expected = torch.autograd.functional.hessian(of_one_real_vector(theirs, inputs)[0], vector)
    assert error(outer(inner(loss))(vector), expected) < 1e-9


@every_case
def test_each_input_alone_has_its_tangent_and_gradient_and_can_be_mapped(name):
    ours, theirs, inputs = CASES[name]()
    for index, value in enumerate(inputs):

        def only(function, index=index):
            return lambda one: function(*inputs[:index], one, *inputs[index + 1 :])

        tangent = value.flip(-1) + 1
        expected = func.jvp(only(theirs), (value,), (tangent,))[1]
        with torch.no_grad(), forward_ad.dual_level():
            dual = only(ours)(forward_ad.make_dual(value, tangent))
            assert error(forward_ad.unpack_dual(dual).tangent, expected) < 1e-10

        result, pull_back = func.vjp(only(ours), value)
        assert error(pull_back(result)[0], func.vjp(only(theirs), value)[1](result)[0]) < 1e-10

        batch = torch.stack([value, tangent, value / 2], -1).requires_grad_()
        mapped = torch.vmap(only(ours), in_dims=-1)(batch)
        looped = each(only(theirs))(batch.movedim(-1, 0))
        assert error(mapped, looped) < 1e-10
        gradients = [torch.autograd.grad(y.abs().sum(), batch)[0] for y in (mapped, looped)]
        assert error(*gradients) < 1e-9


@every_case
def test_nested_vmap_over_everything(name):
    ours, theirs, inputs = CASES[name]()
    factors = torch.tensor([[1.0, 0.5, 0.2], [-1.0, 0.3, 0.7]], dtype=torch.float64)
    batches = [torch.tensordot(factors.to(t.dtype), t, dims=0) for t in inputs]
    assert error(torch.vmap(torch.vmap(ours))(*batches), each(each(theirs))(*batches)) < 1e-10


def test_per_sample_gradients_for_a_module_with_learned_points():
    op, x = Nufft(torch.nn.Parameter(real(2, COUNT)), (3, 4), norm="ortho"), data(3, 3, 4)

    def ours(points, x):
        return func.functional_call(op, {"points": points}, x).abs().sum()

    def theirs(points, x):
        return direct_forward(points, x, (3, 4)).abs().sum() / 12**0.5

    gradients = [torch.vmap(func.grad(f), (None, 0))(op.points, x) for f in (ours, theirs)]
    assert error(*gradients) < 1e-8


@pytest.mark.parametrize("name", ["forward", "toeplitz"])
def test_tracers_record_the_transform_and_not_its_result(name):
    ours, theirs, inputs = CASES[name]()
    tangents = tuple(t.flip(-1) for t in inputs)
    linear = func.linearize(ours, *inputs)[1]
    assert error(linear(*tangents), func.jvp(theirs, inputs, tangents)[1]) < 1e-10


def test_single_precision_data_gives_gradients_in_each_input_s_own_dtype():
    inputs = leaves([real(6, 7).float(), real(2, 50), real(50).float(), data(2, 6, 7)])
    x, points, weights, maps = inputs
    ours = Nufft(points, (6, 7)).normal(x, weights=weights, maps=maps)
    theirs = direct_normal(points, x, (6, 7), weights, maps)
    assert ours.dtype == torch.complex64
    gradients = [torch.autograd.grad(y.abs().square().sum(), inputs) for y in (ours, theirs)]
    assert max(map(error, *gradients)) < 5e-4


def test_results_can_be_edited_in_place_and_checkpointed():
    op, x = Nufft(torch.nn.Parameter(real(2, COUNT)), (3, 4)), data(3, 4).requires_grad_()

    def ours(x):
        return op.adjoint(op(x).mul_(2)).add_(1).abs().sum()

    loss = torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=False)
    expected = (2 * direct_normal(op.points, x, (3, 4)) + 1).abs().sum()
    gradients = [torch.autograd.grad(value, (x, op.points)) for value in (loss, expected)]
    assert max(map(error, *gradients)) < 1e-8


def test_density_weights_are_differentiable_in_the_points():
    def weights(points):
        return Nufft(points, (3, 4)).density_weights()

    torch.manual_seed(0)
    assert gradcheck(weights, leaves([real(2, 20)]), fast_mode=True, check_forward_ad=True)


@every_case
def test_batched_gradients_keep_their_history(name):
    def second_derivatives(function, inputs):
        result = function(*inputs)
        seeds = data(3, *result.shape, seed=6).requires_grad_()
        first = torch.autograd.grad(result, inputs, seeds, is_grads_batched=True, create_graph=True)
        return torch.autograd.grad(
            sum(g.abs().square().sum() for g in first), (seeds, inputs[-1]), materialize_grads=True
        )

    ours, theirs, inputs = CASES[name]()
    torch.testing.assert_close(*(second_derivatives(f, leaves(inputs)) for f in (ours, theirs)))


def test_mapping_over_no_trajectories_gives_an_empty_result():
    assert torch.vmap(type2, (0, None))(real(0, 2, COUNT), data(3, 4)).shape == (0, COUNT)
