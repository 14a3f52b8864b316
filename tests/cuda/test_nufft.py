"""cuFINUFFT behind `Nufft`."""

import math

import pytest
import torch
from torch import nn

import devres
from devres.nufft import Nufft, type1, type2, type3
from devres.nufft.backends import Spec
from devres.nufft.backends import cufinufft as backend
from tests.cuda.helpers import allocations, never_waiting, on_new_thread, side_stream, stall, total
from tests.nufft import contract
from tests.nufft.reference import (
    dense_type3,
    direct_adjoint,
    direct_forward,
    direct_normal,
    error,
    random_data,
    random_points,
)

pytestmark = pytest.mark.usefixtures("cufinufft")

SHAPE, COUNT = (9, 12), 200
POINTS = random_points(2, COUNT)


@pytest.fixture
def op(device):
    return Nufft(POINTS, SHAPE).to(device)


@pytest.fixture
def x(device):
    return random_data(4, *SHAPE).to(device)


@pytest.mark.parametrize("check", contract.CHECKS)
def test_the_backend_contract(device, check):
    check("cufinufft", device)


def test_it_agrees_with_the_packages_own_plan(cufinufft, device, op, x):
    with torch.cuda.device(device):
        plan = cufinufft.Plan(2, SHAPE, 4, 1e-5, -1, gpu_device_id=device.index)
        plan.setpts(*op.points)
        assert error(op(x), plan.execute(x)) < 2e-4
        del plan


def test_lazy_strided_and_subclassed_data_are_resolved(op, x):
    class Tagged(torch.Tensor):
        pass

    strided = x.transpose(-1, -2).contiguous().transpose(-1, -2)
    for data in x.conj(), strided, x.as_subclass(Tagged), x.conj().imag:
        assert error(op(data), direct_forward(POINTS, data.resolve_conj(), SHAPE)) < 2e-4


def test_gradients_for_data_and_points_match_the_direct_sum(device, x):
    op = Nufft(nn.Parameter(POINTS.clone()), SHAPE).to(device)
    points, reference, y = (
        POINTS.clone().requires_grad_(),
        x.cpu().requires_grad_(),
        random_data(COUNT),
    )
    (op(x.requires_grad_()) - y.to(device)).abs().square().sum().backward()
    (direct_forward(points, reference, SHAPE) - y).abs().square().sum().backward()
    assert error(x.grad, reference.grad) < 5e-4
    assert error(op.points.grad, points.grad) < 5e-4


def test_the_functions_and_the_normal_operator_match_the_direct_sum(device, op, x):
    y, targets = random_data(COUNT), random_points(2, 150, seed=4)
    points, values = POINTS.to(device), y.to(device)
    assert error(type1(points, values, SHAPE), direct_adjoint(POINTS, y, SHAPE)) < 2e-4
    assert error(type2(points, x), direct_forward(POINTS, x, SHAPE)) < 2e-4
    expected = dense_type3(POINTS, targets) @ y.cdouble()
    assert error(type3(points, values, targets.to(device)), expected) < 2e-4
    weights, maps = torch.rand(COUNT), random_data(3, *SHAPE, seed=2)
    expected = direct_normal(POINTS, x, SHAPE, weights, maps)
    for _ in range(4):  # later calls convolve with a cached kernel
        assert (
            error(op.normal(x, weights=weights.to(device), maps=maps.to(device)), expected) < 4e-4
        )


def test_a_hidden_edit_of_the_points_is_followed_without_planning_again(op, x):
    before = op(x)
    stall(x.device)
    op.points.data.mul_(0.5)
    assert error(op(x), direct_forward(POINTS / 2, x, SHAPE)) < 2e-4
    assert error(before, direct_forward(POINTS, x, SHAPE)) < 2e-4
    assert (total(op, "builds"), total(op, "updates")) == (1, 1)


def test_points_that_are_not_finite_never_reach_the_library(op, x):
    op.points[0, 3] = math.nan
    with pytest.raises(ValueError, match="finite"):
        op(x)


def test_two_streams_get_two_plans_that_run_on_them(device, op, x):
    streams, results = [side_stream(device), side_stream(device)], []
    for factor, stream in enumerate(streams * 2, 1):
        with torch.cuda.stream(stream):
            stall(device)
            results.append(op(factor * x) / factor)
    torch.cuda.synchronize(device)
    assert max(error(result, direct_forward(POINTS, x, SHAPE)) for result in results) < 2e-4
    assert total(op, "builds") == total(op, "plans") == 2


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("source_check", ["content", "version"])
def test_learning_points_on_two_streams_at_once(device, x, source_check):
    op = Nufft(nn.Parameter(POINTS.clone()), SHAPE, source_check=source_check).to(device)
    main, streams = torch.cuda.current_stream(device), [side_stream(device), side_stream(device)]
    for _ in range(3):
        losses = []
        for stream in streams:
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                stall(device)
                losses.append(sum(op.normal(x).real.sum() for _ in range(3)))
        for stream, loss in zip(streams, losses, strict=True):
            main.wait_stream(stream)
            loss.record_stream(main)
        (grad,) = torch.autograd.grad(sum(losses), op.points)
        points = op.points.detach().cpu().requires_grad_()
        (6 * direct_normal(points, x, SHAPE).real.sum()).backward()
        assert error(grad, points.grad) < 1e-3
        for stream in streams:
            main.wait_stream(stream)
        with torch.no_grad():
            op.points.mul_(0.9)


@pytest.mark.parametrize("wrapper", [nn.DataParallel, devres.DataParallel])
def test_learning_points_under_data_parallel(two_devices, wrapper):
    op, x = Nufft(nn.Parameter(POINTS.clone()), SHAPE).to(two_devices[0]), random_data(4, *SHAPE)
    model, optimizer = wrapper(op, [0, 1]), torch.optim.Adam(op.parameters(), lr=0.05)
    counts = set()
    for _ in range(3):
        y = model(x)
        assert error(y, direct_forward(op.points.detach(), x, SHAPE)) < 2e-4
        y.abs().square().sum().backward()
        optimizer.step()
        counts.add(total(op, "plans"))
    assert error(op.points, POINTS) > 0.01 and len(counts) == 1


def test_a_batch_of_points_density_weights_and_compilation(device, op, x):
    batch = random_points(4, 2, COUNT)
    expected = torch.stack([direct_forward(*pair, SHAPE) for pair in zip(batch, x, strict=True)])
    assert error(Nufft(batch, SHAPE).to(device)(x), expected) < 2e-4
    assert op.density_weights().gt(0).all()
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert error(compiled(x), direct_forward(POINTS, x, SHAPE)) < 2e-4


def test_the_library_is_told_the_device_and_the_stream(double, device, op, x):
    stream = side_stream(device)
    with torch.cuda.stream(stream):
        op(x)
    (plan,) = double.live_cufinufft_plans()
    assert (plan.device, plan.stream) == (device.index, stream.cuda_stream)


def test_a_model_deleted_with_work_queued_loses_no_result(device, x, no_cycle_collector):
    op, stream = Nufft(POINTS, SHAPE, source_check="version").to(device), side_stream(device)
    with torch.cuda.stream(stream):
        op(x)
        stall(device)
        result = op(x)
    del op
    assert stream.query()
    assert error(result, direct_forward(POINTS, x, SHAPE)) < 2e-4


def test_data_never_passes_through_the_host(double, op, x):
    def step():
        op.adjoint(op(x.requires_grad_())).abs().sum().backward()

    step()
    before = double.calls("copy to host"), double.calls("copy to device")
    step()
    assert (double.calls("copy to host"), double.calls("copy to device")) == before


def test_with_version_checks_a_warm_step_never_waits(device, x):
    op = Nufft(POINTS, SHAPE, source_check="version").to(device)

    def step():
        (op.adjoint(op(x.requires_grad_())) + op.normal(x)).abs().sum().backward()

    for _ in range(4):
        step()
    with never_waiting(device):
        step()


@pytest.mark.parametrize("source_check", ["content", "version"])
def test_a_warm_call_allocates_only_its_output(device, x, source_check):
    op = Nufft(POINTS, SHAPE, norm="ortho", source_check=source_check).to(device)
    op.adjoint(op(x))
    before = allocations(device)
    op.adjoint(op(x))
    assert allocations(device) - before == 2


def test_a_new_thread_uses_a_warm_plan(op, x):
    op(x)
    assert error(on_new_thread(lambda: op(x)), direct_forward(POINTS, x, SHAPE)) < 2e-4
    assert total(op, "builds") == 1


@pytest.mark.parametrize("wrapper", [nn.DataParallel, devres.DataParallel])
def test_plans_stay_constant_under_data_parallel_and_go_with_the_model(
    two_devices, wrapper, no_cycle_collector, live_plans
):
    model = wrapper(Nufft(POINTS, SHAPE).to(two_devices[0]), device_ids=[0, 1])
    x, counts = random_data(4, *SHAPE).to(two_devices[0]).requires_grad_(), []
    for _ in range(4):
        y = model(x)
        y.abs().square().sum().backward()
        counts.append((live_plans(), total(model, "builds")))
    assert error(y, direct_forward(POINTS, x.detach(), SHAPE)) < 2e-4
    assert counts == [(4, 4)] * 4
    del model, y
    assert live_plans() == 0


@pytest.fixture
def live_plans(monkeypatch):
    """Counts the plans that the library has made and not yet destroyed."""
    bindings, live = backend.Plan.library.load(), []

    def count(name, change):
        call = getattr(bindings, name)
        monkeypatch.setattr(bindings, name, lambda *args: live.append(change) or call(*args))

    count("_make_planf", 1)
    count("_destroy_planf", -1)
    return lambda: sum(live)


def test_the_budget_counts_the_librarys_memory(device, op, x, live_plans):
    op(x)
    grids = len(x) * math.prod(2 * length for length in SHAPE) * x.itemsize
    size = total(op, "nbytes")
    assert grids < size < 20 * grids
    devres.registry.set_budget(device, size)
    try:
        op.adjoint(op(x))
    finally:
        devres.registry.set_budget(device, None)
    assert live_plans() == 1


def transform(kind, device):
    y, points = random_data(COUNT), POINTS.to(device)
    if kind == 1:
        return error(type1(points, y.to(device), SHAPE), direct_adjoint(POINTS, y, SHAPE))
    return error(type3(points, y.to(device), points), dense_type3(POINTS, POINTS) @ y.cdouble())


@pytest.mark.parametrize("kind", [1, 3])
def test_when_the_library_runs_out_of_memory_idle_plans_make_room(double, device, op, x, kind):
    transform(kind, device)
    devres.registry.clear()
    op(x)
    idle = double.live_cufinufft_plans()[0]

    def full_while_the_idle_plan_lives():
        return 2 * any(plan is idle for plan in double.live_cufinufft_plans())

    with double.hook("cudaMalloc", full_while_the_idle_plan_lives):
        assert transform(kind, device) < 2e-4
    assert total(op, "plans") == 0


@pytest.mark.parametrize("kind", [1, 3])
def test_a_device_that_stays_full_says_so_and_leaks_nothing(double, device, kind):
    spec, points = Spec(kind, SHAPE, 1, 1e-4, torch.complex64), POINTS.to(device)
    arguments = spec, points, points if kind == 3 else None
    with torch.cuda.device(device):
        with (
            double.capacity(device.index, 0),
            pytest.raises(torch.OutOfMemoryError, match=f"cuFINUFFT.*{device}.*bytes"),
        ):
            backend.Plan(*arguments)
        assert double.live_cufinufft_plans() == []
        backend.Plan(*arguments).close()


def test_a_plan_whose_new_points_failed_is_never_run(double, device, x):
    points, out = POINTS.to(device), x.new_empty(4, COUNT)
    with torch.cuda.device(device):
        plan = backend.Plan(Spec(2, SHAPE, -1, 1e-4, x.dtype, batch=4), points)
    failing_once = double.hook("cudaStreamSynchronize", iter([2, 0, 0]).__next__)
    with failing_once, pytest.raises(torch.OutOfMemoryError):
        plan.set_points(points / 2)
    assert double.live_cufinufft_plans() == [] and not plan.set_points(points)
    with pytest.raises(RuntimeError, match="destroyed"):
        plan.execute(x, out)


def test_a_batch_beyond_32_bit_offsets_is_split(monkeypatch, device, op):
    monkeypatch.setattr(backend, "_INT32_MAX", 6 * COUNT)
    x = random_data(15, *SHAPE).to(device)
    y = op(x)
    assert error(y, direct_forward(POINTS, x, SHAPE)) < 2e-4
    assert error(op.adjoint(y), direct_adjoint(POINTS, y, SHAPE)) < 2e-4


def test_a_grid_beyond_32_bits_is_refused(device):
    spec = Spec(2, (700, 700, 700), 1, 1e-3, torch.complex64)
    with pytest.raises(ValueError, match=r"2\*\*31 cells"):
        backend.Plan(spec, random_points(3, 5).to(device))
