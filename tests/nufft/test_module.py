"""Nufft among torch's module machinery: devices, edits, copies and conversions."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import devres
from devres.nufft import Nufft, type1, type2
from devres.nufft.plan import recipe_for
from devres.nufft.store import SHARED
from tests.nufft.reference import (
    direct_adjoint,
    direct_forward,
    direct_normal,
    error,
    random_data,
    random_points,
    total,
)
from tests.support import run_together

SHAPE = (8, 9)


def make(learned=False, **options):
    points = random_points(2, 60)
    return Nufft(nn.Parameter(points) if learned else points, SHAPE, **options)


@pytest.mark.parametrize("learned", [False, True])
def test_stock_data_parallel_builds_once_per_device(devices, backend, learned):
    op, x = make(learned, backend=backend).to(devices[0]), random_data(8, *SHAPE)
    parallel = nn.DataParallel(op)
    for _ in range(10):
        inputs = (x.to(devices[0]).requires_grad_(), *op.parameters())
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            result = parallel(inputs[0])
        expected = direct_forward(op.points, inputs[0], SHAPE)
        assert result.device == devices[0]
        assert error(result, expected) < 2e-4
        gradients = [
            torch.autograd.grad(y.abs().square().sum(), inputs) for y in (result, expected)
        ]
        assert max(map(error, *gradients)) < 1e-3
    assert total(op, "builds") == 4
    assert op.plans.transforms.plan_devices == set(devices)


def test_the_result_is_where_the_data_is_wherever_the_points_are(devices):
    op, x = make(learned=True), random_data(*SHAPE)
    result = op(x.to(devices[2]))
    result.abs().sum().backward()
    expected = direct_forward(op.points, x, SHAPE)
    assert result.device == devices[2]
    assert error(op.points.grad, torch.autograd.grad(expected.abs().sum(), op.points)[0]) < 1e-3
    assert error(op.to(devices[1])(x), expected) < 2e-4


def fused_step(op):
    op.points.grad = torch.ones_like(op.points)
    torch.optim.SGD([op.points], lr=0.3, fused=True).step()


EDITS = {
    "in place": lambda op: op.points.detach().mul_(0.5),
    "through data": lambda op: op.points.data.mul_(0.5),
    "new data": lambda op: setattr(op.points, "data", op.points.data / 2),
    "numpy": lambda op: op.points.detach().numpy().__imul__(0.5),
    "fused optimiser": fused_step,
    "load": lambda op: op.load_state_dict({"points": random_points(2, 60, seed=8)}),
    "assign": lambda op: setattr(op, "points", nn.Parameter(random_points(2, 60, seed=8))),
    "clear": lambda op: devres.registry.clear(),
    "move": lambda op: op.to("sim:1").points.data.mul_(0.5),
    "double": lambda op: op.double().points.data.mul_(0.5),
}
CALLS = {
    "forward": (lambda op, x: op(x), lambda k, x: direct_forward(k, x, SHAPE)),
    "adjoint": (
        lambda op, x: op.adjoint(x.flatten()[:60]),
        lambda k, x: direct_adjoint(k, x.flatten()[:60], SHAPE),
    ),
    "normal": (lambda op, x: op.normal(x), lambda k, x: direct_normal(k, x, SHAPE)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("learned", [False, True])
def test_the_next_call_sees_an_edit_and_backward_does_not(backend, edit, call, learned):
    ours, theirs = CALLS[call]
    op, x = make(True, backend=backend).requires_grad_(learned), random_data(*SHAPE)
    parameter, points = op.points, op.points.detach().clone().requires_grad_()
    result, expected = ours(op, x.requires_grad_()), theirs(points, x)
    EDITS[edit](op)
    assert error(ours(op, x), theirs(op.points, x)) < 2e-4

    # torch itself cannot give a gradient to a parameter that has changed device or dtype.
    count = 2 if learned and edit not in ("move", "double") else 1
    gradients = torch.autograd.grad(result.abs().square().sum(), (x, parameter)[:count])
    wanted = torch.autograd.grad(expected.abs().square().sum(), (x, points)[:count])
    assert max(map(error, gradients, wanted)) < 1e-3
    assert error(ours(op, x), theirs(op.points, x)) < 2e-4


@pytest.mark.parametrize("call", CALLS)
def test_trusting_versions_still_follows_counted_edits(call):
    ours, theirs = CALLS[call]
    op, x = make(source_check="version"), random_data(*SHAPE).requires_grad_()
    result, expected = ours(op, x), theirs(op.points.clone(), x)
    op.points.mul_(0.5)
    assert error(ours(op, x), theirs(op.points, x)) < 2e-4
    assert error(*(torch.autograd.grad(y.abs().sum(), x)[0] for y in (result, expected))) < 1e-3
    assert op.source_check == copy.deepcopy(op).plans.kernels.source_check == "version"


def test_changing_a_setting_takes_effect_or_is_refused():
    op, x = make(), random_data(*SHAPE)
    op(x), op.normal(x)
    op.sign, op.fft_order = 1, True
    assert error(op(x), direct_forward(op.points, x, SHAPE, 1, True)) < 2e-4
    assert error(op.normal(x), direct_normal(op.points, x, SHAPE, sign=1, fft_order=True)) < 2e-4
    op.sign = 0
    with pytest.raises(ValueError, match="sign"):
        op(x)


def test_only_the_points_are_saved_and_copies_are_cold_and_independent():
    op, x = make(sign=1, norm="ortho"), random_data(*SHAPE)
    expected = op(x)
    assert list(op.state_dict()) == list(dict(op.named_buffers())) == ["points"]
    assert list(dict(make(learned=True).named_parameters())) == ["points"]
    op.plans.transforms.max_plans = 3
    torch.save(op, file := io.BytesIO())
    file.seek(0)
    for twin in copy.deepcopy(op), torch.load(file, weights_only=False):
        assert total(twin, "plans") == 0
        assert twin.plans.transforms.max_plans == 3
        assert torch.equal(twin(x), expected)
        twin.points.zero_()
        assert torch.equal(op(x), expected)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_conversions_keep_the_points_real_and_unrounded(devices, learned):
    parent, x = nn.Sequential(make(learned)), random_data(*SHAPE).requires_grad_()
    before = parent[0].points.detach().clone()
    parent(x).abs().sum().backward()
    for dtype in torch.half, torch.bfloat16, torch.complex64, torch.complex128, torch.float32:
        points = parent.to(devices[1], dtype)[0].points
        assert points.dtype == (torch.float64 if dtype == torch.complex128 else torch.float32)
        assert points.device == devices[1]
        assert torch.equal(points.cpu().float(), before)
        assert not learned or points.grad.dtype == points.dtype


def test_parametrised_points_are_followed_copied_and_not_narrowed():
    op, x = make(learned=True), random_data(*SHAPE)
    nn.utils.parametrize.register_parametrization(op, "points", nn.Tanh())
    twin = copy.deepcopy(op).half()
    twin(x).abs().sum().backward()
    assert twin.parametrizations.points.original.grad.dtype == torch.float32
    assert error(twin(x), direct_forward(op.points, x, SHAPE)) < 2e-4
    assert total(op, "builds") == 0


def test_a_module_made_on_meta_or_in_inference_mode_can_be_trained():
    with torch.device("meta"):
        empty = Nufft(torch.empty(2, 60), SHAPE)
    x = random_data(*SHAPE).requires_grad_()
    with pytest.raises(ValueError, match="meta"):
        empty(x)
    empty.load_state_dict(make().state_dict(), assign=True)
    with torch.inference_mode():
        validated = make(source_check="version")
        validated.normal(validated.adjoint(validated(x)))
    for op in empty, validated:
        results = op.normal(x) + op.adjoint(op(x)), 2 * direct_normal(op.points.clone(), x, SHAPE)
        assert error(*(torch.autograd.grad(y.abs().sum(), x)[0] for y in results)) < 1e-3


def test_autocast_and_default_settings_of_torch_change_nothing(devices):
    op, x = make(), random_data(*SHAPE)
    expected = direct_normal(op.points, x, SHAPE)
    with torch.autocast("cpu"), torch.device(devices[0]):
        results = op.normal(x), op.adjoint(op(x))
    for result in results:
        assert result.is_cpu
        assert error(result, expected) < 2e-4


def test_deleting_the_module_releases_every_plan_without_the_collector(backend):
    gc.disable()
    try:
        op, x = make(backend=backend), random_data(*SHAPE).requires_grad_()
        loss = op.normal(op.adjoint(op(x))).abs().sum()
        loss.backward()
        assert total(op, "plans") == 3
        resources = [weakref.ref(child) for child in op.plans.children()]
        key = recipe_for(2, op._settings(), x.dtype, x.device, 1, 1)
        with op.plans.transforms.use(x, key, op.points) as plan:
            watched = weakref.ref(plan)
        del op, plan
        assert watched() is None
        assert not any(resource() for resource in resources)
    finally:
        gc.enable()


def test_the_functions_reuse_plans_for_equal_points_and_show_in_the_registry():
    builds, x = total(SHARED, "builds"), random_data(*SHAPE)
    for _ in range(5):
        type1(random_points(2, 60), type2(random_points(2, 60), x), SHAPE)
    assert total(SHARED, "builds") == builds + 1
    assert total(SHARED, "nbytes") > 0
    assert "NufftPlans" in str(devres.registry)


def restored(op):
    return pickle.loads(pickle.dumps(op))


@pytest.mark.parametrize("caller", ["function", "module", "restored module"])
def test_forty_trajectories_in_turn_come_to_reuse_their_plans(caller):
    trajectories, x = list(random_points(40, 2, 60)), random_data(*SHAPE)
    op = restored(make()) if caller == "restored module" else make()
    owner = SHARED if caller == "function" else op

    def cycle():
        for points in trajectories:
            op.points = points
            result = type2(points.clone(), x) if caller == "function" else op(x)
            assert error(result, direct_forward(points, x, SHAPE)) < 2e-4
        return total(owner, "builds") + total(owner, "updates")

    *_, settled, last = (cycle() for _ in range(4))
    assert last == settled


def test_points_that_never_recur_do_not_pile_up():
    for points in random_points(100, 2, 60, seed=9):
        type2(points, random_data(*SHAPE))
    assert total(SHARED, "plans") <= 16


def test_a_limit_that_the_user_set_survives_saving_and_holds_for_cycles():
    op, x = make(), random_data(*SHAPE)
    op.plans.transforms.max_plans = 16
    op = restored(op)
    for points in list(random_points(20, 2, 60)) * 3:
        op.points = points
        op(x)
    assert total(op, "plans") == 16


def test_learning_points_updates_one_plan(backend):
    op, x = make(learned=True, backend=backend), random_data(*SHAPE)
    optimiser = torch.optim.Adam(op.parameters(), fused=True)
    for _ in range(20):
        optimiser.zero_grad()
        op.adjoint(op(x)).abs().sum().backward()
        optimiser.step()
    assert (total(op, "builds"), total(op, "updates"), total(op, "plans")) == (1, 19, 1)


def test_threads_share_one_module(backend):
    op, inputs = make(backend=backend), random_data(6, *SHAPE)
    expected = direct_normal(op.points, inputs, SHAPE)

    def work(index):
        x = inputs[index]
        results = [each for _ in range(30) for each in (op.adjoint(op(x)), op.normal(x))]
        return max(error(result, expected[index]) for result in results)

    assert max(run_together(6, work)) < 2e-4


def test_check_finds_nothing_to_report(devices):
    assert not devres.check(nn.Sequential(make()).to(devices[0]))
