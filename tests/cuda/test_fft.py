"""`FFT` on cuFFT. The references are computed on the CPU."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from devres.cuda import FFT, cupy_context
from devres.testing import check_resource
from tests.cuda.helpers import allocations, never_waiting, on_new_thread, side_stream, stall, total
from tests.nufft.reference import error, random_data

pytestmark = pytest.mark.usefixtures("cupy")


def numpy_fft(x, ndim, inverse=False, norm=None):
    transform = np.fft.ifftn if inverse else np.fft.fftn
    values = x.detach().cpu().to(torch.complex128).resolve_conj().numpy()
    return torch.from_numpy(transform(values, axes=range(-ndim, 0), norm=norm))


@pytest.mark.parametrize("norm", [None, "backward", "ortho", "forward"])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.complex64, 1e-6), (torch.complex128, 1e-14)])
def test_both_directions_match_numpy(device, norm, dtype, bound):
    for shape, batch in (
        ((7,), ()),
        ((4, 6), (3,)),
        ((3, 1, 5), (2, 2)),
        ((2, 3, 4), (1,)),
        ((1,), (2,)),
    ):
        fft, x = FFT(shape, norm=norm), random_data(*batch, *shape, dtype=dtype).to(device)
        original, forward = x.clone(), fft(x)
        assert (forward.dtype, forward.device) == (dtype, device)
        assert error(forward, numpy_fft(x, len(shape), norm=norm)) < bound
        assert error(fft.inverse(x), numpy_fft(x, len(shape), True, norm)) < bound
        assert torch.equal(x, original)
        assert (total(fft, "builds"), total(fft, "hits")) == (1, 1)


VIEWS = {
    "plain": lambda x: x,
    "conjugate": lambda x: x.conj(),
    "transposed": lambda x: x.transpose(1, 2),
    "expanded": lambda x: x[:1].expand(3, 6, 6),
    "offset": lambda x: x[1:],
    "real": lambda x: x.real,
    "negated": lambda x: x.conj().imag,
    "half": lambda x: x.real.half(),
    "integer": lambda x: (9 * x.real).long(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_or_dtype_costs_one_allocation_and_no_wait(device, view):
    fft, x = FFT((6, 6), norm="ortho"), VIEWS[view](random_data(3, 6, 6).to(device))
    fft(x)
    before = allocations(device)
    with never_waiting(device):
        result = fft(x)
    assert allocations(device) - before == 1
    assert result.dtype == torch.complex64
    assert error(result, numpy_fft(x, 2, norm="ortho")) < 1e-6


@pytest.mark.parametrize("dtype", [torch.complex128, torch.float64])
@pytest.mark.parametrize("norm", [None, "ortho"])
def test_gradients_to_second_order(device, dtype, norm):
    fft, x = FFT((2, 3), norm=norm), random_data(2, 2, 3, dtype=dtype).to(device).requires_grad_()
    for function in fft, fft.inverse:
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


@pytest.mark.parametrize("inverse", [False, True])
def test_backward_reuses_the_handle_and_matches_torch(device, inverse):
    fft, x = FFT((4, 6)), random_data(3, 4, 6).to(device).requires_grad_()
    reference, y = x.detach().cpu().requires_grad_(), random_data(3, 4, 6, seed=2)
    (fft.inverse if inverse else fft)(x).backward(y.to(device))
    (torch.fft.ifft2 if inverse else torch.fft.fft2)(reference).backward(y)
    assert error(x.grad, reference.grad) < 1e-6
    assert (total(fft, "builds"), total(fft, "hits")) == (1, 1)


def test_torch_func_transforms(device):
    fft, x = FFT(5), random_data(5, 3, dtype=torch.float64).to(device)
    assert error(torch.vmap(fft, in_dims=1)(x), numpy_fft(x.T, 1)) < 1e-14
    matrix = numpy_fft(torch.eye(5), 1)
    for jacobian in torch.func.jacrev, torch.func.jacfwd:
        assert error(jacobian(lambda v: fft(v).imag)(x[:, 0]), matrix.imag) < 1e-14


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_batched_gradients_and_traced_graphs(device):
    fft, x = FFT(5), random_data(5, dtype=torch.float64).to(device)
    jacobian = torch.autograd.functional.jacobian(lambda v: fft(v).imag, x, vectorize=True)
    assert error(jacobian, numpy_fft(torch.eye(5), 1).imag) < 1e-14
    for traced in make_fx(fft)(x), torch.jit.trace(fft, x), torch.func.functionalize(fft):
        assert error(traced(2 * x), numpy_fft(2 * x, 1)) < 1e-14


def test_a_default_device_does_not_divert_it_from_cufft(device):
    fft, x = FFT(5), random_data(5).to(device)
    with torch.device("cuda"):
        result = fft(x)
    assert error(result, numpy_fft(x, 1)) < 1e-6 and fft.plan_devices == {device}


def test_it_compiles_into_one_graph(device):
    x = random_data(2, 4, 6).to(device)
    compiled = torch.compile(FFT((4, 6), norm="ortho"), fullgraph=True, backend="eager")
    assert error(compiled(x), numpy_fft(x, 2, norm="ortho")) < 1e-6


def test_the_raw_handle_runs_on_torchs_stream(cupy, device):
    fft, x = FFT((4, 6)), random_data(3, 4, 6).to(device)
    with torch.cuda.stream(side_stream(device)), fft.use(x, x.dtype, 3) as plan:
        stall(device)
        doubled, out = 2 * x, torch.empty_like(x)
        with cupy_context(x):
            cupy.cuda.cufft.execC2C(plan.handle, doubled.data_ptr(), out.data_ptr(), -1)
        assert error(out, 2 * numpy_fft(x, 2)) < 1e-6


def test_two_streams_get_two_handles(device):
    fft, x, handles = FFT(8), random_data(8).to(device), []
    for stream in [side_stream(device), side_stream(device)] * 2:
        with torch.cuda.stream(stream), fft.use(x, x.dtype, 1) as plan:
            handles.append(plan.handle)
            plan.execute(x)
    assert handles[:2] == handles[2:] and handles[0] != handles[1]


def test_threads_without_a_context_build_run_and_destroy(devices):
    for device in devices:
        fft, x = FFT(8), random_data(8).to(device)
        for _ in range(2):
            assert error(on_new_thread(lambda: fft(x)), numpy_fft(x, 1)) < 1e-6  # noqa: B023
        on_new_thread(fft.clear)
        assert fft.plan_devices == set()


def test_data_parallel_plans_once_per_device(two_devices):
    model, x = nn.DataParallel(FFT((4, 6)), [0, 1]), random_data(4, 4, 6).cuda().requires_grad_()
    for _ in range(3):
        y = model(x)
        y.abs().square().sum().backward()
    assert error(y, numpy_fft(x, 2)) < 1e-6 and error(x.grad, 3 * 2 * 24 * x) < 1e-6
    assert total(model, "builds") == total(model, "plans") == 2


def test_handles_go_with_their_resource_even_if_a_plan_is_kept(double, device, no_cycle_collector):
    before, fft, x = double.live_cufft_plans(), FFT(8), random_data(8).to(device)
    with fft.use(x, x.dtype, 1) as plan:
        plan.execute(x)
    copies = copy.deepcopy(fft), pickle.loads(pickle.dumps(fft))
    assert double.live_cufft_plans() == before + 1
    del fft
    assert double.live_cufft_plans() == before
    with pytest.raises(RuntimeError, match="destroyed"):
        plan.execute(x)
    assert all(error(each(x), numpy_fft(x, 1)) < 1e-6 for each in copies)


def test_the_work_area_is_torchs_memory_and_counts_in_the_budget(device):
    fft = FFT(1021)  # a prime, for which cuFFT needs a work area
    before = torch.cuda.memory_allocated(device)
    with fft.use(device, torch.complex64, 64):
        held = torch.cuda.memory_allocated(device) - before
    assert held >= total(fft, "nbytes") and (held > 0) == (total(fft, "nbytes") > 0)
    fft.clear()
    assert torch.cuda.memory_allocated(device) == before


def test_when_cufft_runs_out_of_memory_idle_plans_make_room(double, device):
    idle, x = FFT(4), random_data(2, 4).to(device)
    idle(x)
    with double.hook("cufftMakePlanMany", lambda: 2 * len(idle.plan_devices)):
        assert error(FFT((2, 4))(x), numpy_fft(x, 2)) < 1e-6
    assert idle.plan_devices == set()


def test_a_handle_beyond_32_bits_is_refused(device):
    with (
        pytest.raises(ValueError, match="smaller batch"),
        FFT(2**16).use(device, torch.cfloat, 2**15),
    ):
        pass


@pytest.mark.filterwarnings("ignore:check_resource has only")
def test_it_keeps_the_promises_of_a_resource():
    def run(plan, device):
        return plan.execute(torch.randn(2, 4, 6, dtype=torch.complex64, device=device))

    check_resource(FFT((4, 6)), run, torch.complex64, 2)
