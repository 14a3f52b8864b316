"""The Toeplitz form: its engines, when it is chosen, and what it keeps. Density weights too."""

import math
import tracemalloc

import pytest
import torch

import devres
from devres.nufft import Nufft, convolution, ffts, host, normal, toeplitz, workspace
from devres.nufft.costs import Costs
from tests.nufft.reference import direct_normal, error, random_data, random_points, total

SHAPE, COUNT = (48, 40), 4000


def kernels(op, field="builds"):
    return total(op, field, "ToeplitzKernels")


def exact_normal(op, x, weights=None, maps=None):
    """By two double-precision transforms, where the dense matrix would be too large."""
    exact = Nufft(op.points.cpu().double(), op.shape, eps=1e-11, fft_order=op.fft_order)
    maps = torch.ones(1, *op.shape) if maps is None else maps
    samples = exact(x.cpu().cdouble().unsqueeze(-len(op.shape) - 1) * maps)
    coils = exact.adjoint(samples if weights is None else samples * weights)
    return (coils * maps.conj()).sum(-len(op.shape) - 1)


@pytest.fixture
def always_by_kernel(monkeypatch):
    monkeypatch.setattr(normal, "estimate", lambda *_: Costs(1, 0, 1, 0))


@pytest.mark.parametrize("library", ["pyfftw", "ducc0", "torch"])
@pytest.mark.parametrize("shape", [(1,), (301,), (1, 7), (131, 170), (5, 1, 1), (11, 14, 17)])
@pytest.mark.parametrize(
    ("dtype", "fft_order"), [(torch.complex64, True), (torch.complex128, False)]
)
def test_every_fft_library_convolves_right(
    library, shape, dtype, fft_order, monkeypatch, always_by_kernel
):
    pytest.importorskip(library)
    monkeypatch.setattr(ffts, "fastest_library", lambda: library)
    op = Nufft(random_points(len(shape), 500), shape, fft_order=fft_order)
    weights, maps = random_points(500) + 2, random_data(3, *shape, dtype=dtype)
    x = random_data(2, *shape, dtype=dtype, seed=3)
    op.normal(x * torch.nan, weights=weights, maps=maps)  # must leave nothing in the buffers
    bound = 2e-4 if dtype == torch.complex64 else 2e-9
    assert (
        error(op.normal(x, weights=weights, maps=maps), exact_normal(op, x, weights, maps)) < bound
    )
    assert error(op.normal(x), exact_normal(op, x)) < bound
    assert kernels(op) == 2


@pytest.mark.parametrize("shape", [(50,), (20, 15), (6, 7, 8)])
@pytest.mark.parametrize(("images", "coils"), [(1, 0), (5, 0), (1, 2), (1, 7), (4, 2), (3, 1)])
def test_threads_divide_images_and_coils(shape, images, coils, monkeypatch, always_by_kernel):
    monkeypatch.setattr(host, "thread_count", lambda: 3)
    monkeypatch.setattr(convolution, "_LEAST_PIXELS_FOR_THREADS", 1)
    monkeypatch.setattr(convolution, "_LEAST_PIXELS_PER_THREAD", 1)
    monkeypatch.setattr(convolution, "_LEAST_SIZE_PER_FFT_THREAD", 1)
    op, x = (
        Nufft(random_points(len(shape), 200), shape, fft_order=True),
        random_data(images, *shape),
    )
    maps = random_data(coils, *shape, seed=4) if coils else None
    assert error(op.normal(x, maps=maps), exact_normal(op, x, None, maps)) < 2e-4


@pytest.mark.parametrize("fft_order", [False, True])
@pytest.mark.parametrize("chunk", [1, 5000, 2**24])
@pytest.mark.parametrize("shape", [(33,), (9, 12), (3, 5, 4)])
def test_devices_convolve_in_chunks(devices, shape, chunk, fft_order, monkeypatch):
    monkeypatch.setattr(normal, "_DEVICE_CHUNK", chunk)
    points, weights = random_points(len(shape), 90), random_points(90).abs()
    x, maps = random_data(3, *shape), random_data(5, *shape, seed=2)
    op = Nufft(points, shape, fft_order=fft_order)
    result = op.normal(x.to(devices[1]), weights=weights, maps=maps)
    assert result.device == devices[1]
    assert error(result, direct_normal(points, x, shape, weights, maps, -1, fft_order)) < 2e-4
    assert op.plans.kernels.plan_devices == {devices[1]}


def test_complex_weights_and_a_batch_of_maps():
    points, x = random_points(2, 50), random_data(2, 5, 6)
    op, maps = Nufft(points, (5, 6)), random_data(2, 3, 5, 6, seed=2)
    for weights in None, random_data(50), torch.arange(50), torch.arange(50) > 9:
        expected = direct_normal(points, x, (5, 6), weights, maps)
        assert error(op.normal(x, weights=weights, maps=maps), expected) < 2e-4


def test_a_one_off_call_builds_no_kernel_and_repeated_calls_build_one(backend):
    op, x = Nufft(random_points(2, COUNT), SHAPE, backend=backend), random_data(*SHAPE)
    weights, maps = random_points(COUNT).abs(), random_data(1, *SHAPE)
    expected = exact_normal(op, x, weights, maps)
    assert error(op.normal(x, weights=weights, maps=maps), expected) < 2e-4
    assert kernels(op) == 0
    for _ in range(10):
        assert error(op.normal(x, weights=weights.clone(), maps=maps), expected) < 2e-4
    assert kernels(op) == 1


@pytest.mark.parametrize("device", ["cpu", "sim:1"])
@pytest.mark.parametrize("changing", ["points", "weights"])
def test_sources_that_change_every_step_get_no_kernel(device, changing):
    op, x = Nufft(random_points(2, COUNT), SHAPE), random_data(*SHAPE).to(device)
    weights = random_points(COUNT).abs()
    for _ in range(8):
        (op.points if changing == "points" else weights).data.mul_(0.9)
        assert error(op.normal(x, weights=weights), exact_normal(op, x, weights)) < 2e-4
    assert kernels(op) == (0 if device == "cpu" else 1)  # a device builds its first at once


def test_edited_weights_replace_their_kernel(always_by_kernel):
    op, x, weights = Nufft(random_points(2, COUNT), SHAPE), random_data(*SHAPE), torch.ones(COUNT)
    for start in range(0, 900, 300):
        weights.numpy()[start : start + 300] = 5
        assert error(op.normal(x, weights=weights), exact_normal(op, x, weights)) < 2e-4
    assert (kernels(op), kernels(op, "plans")) == (3, 1)


def test_few_points_on_a_large_grid_get_no_kernel():
    op, x = Nufft(random_points(3, 10), (40, 40, 40)), random_data(40, 40, 40)
    for _ in range(30):
        op.normal(x)
    assert kernels(op) == 0


def test_a_kernel_beyond_the_budget_is_done_without():
    op, x = Nufft(random_points(2, COUNT), SHAPE), random_data(20, *SHAPE)
    devres.registry.set_budget("cpu", 200_000)
    try:
        result = op.normal(x)
        assert kernels(op) == 0
    finally:
        devres.registry.set_budget("cpu", None)
    assert error(result, op.normal(x)) < 2e-4
    assert kernels(op) == 1


def test_a_kernel_beyond_the_memory_is_done_without_and_not_tried_again(monkeypatch):
    attempts = []

    def fail(*_):
        attempts.append(1)
        raise MemoryError

    monkeypatch.setattr(toeplitz, "build_kernel", fail)
    op, x = Nufft(random_points(2, COUNT), SHAPE), random_data(20, *SHAPE)
    for _ in range(3):
        assert error(op.normal(x), exact_normal(op, x)) < 2e-4
    assert len(attempts) == 2  # the second comes after idle plans have been released


def test_deterministic_mode_gives_the_same_bits_from_the_first_call():
    op, x = Nufft(random_points(2, COUNT), SHAPE), random_data(*SHAPE)
    torch.use_deterministic_algorithms(True)
    try:
        results = [op.normal(x) for _ in range(10)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(result, results[0]) for result in results)


def test_work_memory_does_not_grow_with_the_coils(always_by_kernel):
    def used(coils):
        op, x = Nufft(random_points(2, COUNT), SHAPE), random_data(*SHAPE)
        maps = random_data(coils, *SHAPE)
        op.normal(x, maps=maps)
        tracemalloc.start()
        with torch.profiler.profile(profile_memory=True) as profile:
            before = tracemalloc.get_traced_memory()[0]
            tracemalloc.reset_peak()
            op.normal(x, maps=maps)
            by_numpy = tracemalloc.get_traced_memory()[1] - before
            tracemalloc.stop()
        by_torch = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
        return total(op, "nbytes") + by_numpy + by_torch

    assert used(200) < 1.1 * used(2)


def test_density_weights_of_a_full_grid_invert_it():
    shape = (6, 9)
    axes = [2 * math.pi * (torch.arange(size) - size // 2) / size for size in shape]
    points = torch.cartesian_prod(*axes).T
    torch.testing.assert_close(
        Nufft(points, shape).density_weights(), torch.full((54,), 1 / 54), rtol=1e-3, atol=0
    )
    doubled = Nufft(points.repeat(1, 2), shape, norm="ortho").density_weights()
    torch.testing.assert_close(doubled, torch.full((108,), 0.5), rtol=1e-3, atol=0)


def test_density_weights_reconstruct_a_radial_scan(devices, backend):
    angles, radii = torch.arange(64) * math.pi / 64, torch.linspace(-math.pi, math.pi, 65)[:-1]
    points = (torch.stack([angles.cos(), angles.sin()])[..., None] * radii).flatten(1)
    axis = torch.linspace(-1, 1, 32)
    image = torch.exp(-8 * ((axis[:, None] - 0.2) ** 2 + axis**2) ** 2)
    op = Nufft(points, (32, 32), backend=backend).to(devices[1])
    weights = op.density_weights()
    assert (weights.device, weights.dtype) == (devices[1], torch.float32)
    assert (weights > 0).all()
    assert total(op, "plans") == 0
    assert error(op.adjoint(weights * op(image.to(devices[1]))), image) < 0.03


def test_density_weights_stay_positive_beside_a_dense_cluster():
    points = torch.cat([torch.zeros(100_000), torch.tensor([2.0, -1.0])])
    weights = Nufft(points, 16).density_weights()
    assert weights[:-2].sum().item() == pytest.approx(1 / 16, rel=0.05)
    assert weights[-2:].tolist() == pytest.approx([1 / 16] * 2, rel=0.05)


def test_ctrl_c_while_fftw_measures_leaves_the_operator_usable(monkeypatch, always_by_kernel):
    pytest.importorskip("pyfftw")
    monkeypatch.setattr(workspace, "_LEAST_PIXELS_TO_MEASURE", 0)
    monkeypatch.setattr(workspace, "_PIXELS_BEFORE_MEASURING", 1)
    op, x = Nufft(random_points(2, 200), SHAPE), random_data(2, *SHAPE)
    op.normal(x)

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ffts, "plan_fft", interrupt)
        op.normal(x)
    assert error(op.normal(x), exact_normal(op, x)) < 2e-4
    assert total(op, "leased") == 0


@pytest.mark.parametrize("shape", [(20,), (12, 10), (4, 6, 5)])
def test_fftw_measures_only_after_enough_work_and_keeps_the_padding(
    shape, monkeypatch, always_by_kernel
):
    pytest.importorskip("pyfftw")
    monkeypatch.setattr(workspace, "_LEAST_PIXELS_TO_MEASURE", 0)
    monkeypatch.setattr(workspace, "_PIXELS_BEFORE_MEASURING", 2 * math.prod(shape))
    op, x = Nufft(random_points(len(shape), 100), shape), random_data(*shape)
    for expected in False, False, True, True:
        assert error(op.normal(x), exact_normal(op, x)) < 2e-4
        with op.plans.workspaces.use(x, convolution.layout_for(shape, x.dtype, 1)) as plan:
            assert plan.is_measured == expected
