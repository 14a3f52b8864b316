"""Simulated devices compute as the CPU does and refuse what a GPU refuses."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from devres.testing import set_capacity, simulate
from devres.testing.simulation.probes import stream_log
from tests.support import run_together


def test_devices_are_distinct_and_tensors_stay_on_them(devices):
    assert [str(device) for device in devices] == ["sim:0", "sim:1", "sim:2", "sim:3"]
    for device in devices:
        x = torch.ones(4, device=device)
        assert type(x) is torch.Tensor
        assert {x.device, x[1:].device, (x + 1).device, x.new_empty(2).device} == {device}


def test_calling_again_returns_the_first_devices(devices):
    assert simulate(4) == devices
    assert simulate(2) == devices[:2]
    assert torch.accelerator.device_count() == 4


@pytest.mark.parametrize(
    ("n", "error"),
    [(0, ValueError), (-1, ValueError), (65, ValueError), (2.0, TypeError), (True, TypeError)],
)
def test_a_bad_number_of_devices_is_refused(n, error):
    with pytest.raises(error, match="devices"):
        simulate(n)


@pytest.mark.parametrize("other", ["sim:2", "cpu"])
@pytest.mark.parametrize(
    "mix", [torch.add, torch.dot, torch.Tensor.mul_, lambda a, b: torch.cat([a, b])]
)
def test_mixing_devices_raises(mix, other):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(3, device="sim:1"), torch.ones(3, device=other))


def test_host_scalars_and_indices_may_meet_device_tensors():
    x = torch.arange(4.0, device="sim:1")
    assert (x * torch.tensor(2.0))[torch.tensor([3, 1])].tolist() == [6, 2]


def test_a_missing_device_is_refused():
    with pytest.raises(RuntimeError, match="there is no sim:4"):
        torch.ones(1, device="sim:4")


def test_a_transfer_copies_and_a_view_shares(devices):
    x = torch.zeros(4, device=devices[0])
    moved, view = x.to(devices[1]), x.view(2, 2).T
    view += 1
    assert x.tolist() == [1] * 4
    assert moved.tolist() == [0] * 4


OPERATIONS = {
    "fft": lambda z: torch.fft.fftshift(torch.fft.fft2(z)),
    "real fft": lambda z: torch.fft.irfft(torch.fft.rfft(z.real)),
    "lazy conjugate": lambda z: z.conj() @ z.mH.conj().resolve_conj() + z.conj().imag.sum(),
    "real view": lambda z: torch.view_as_real(z).flip(0).cumsum(1),
    "indexing": lambda z: z[z.real > 0].sum() + z[[0, 2], 1:],
    "sorting": lambda z: z.abs().sort().values + z.abs().topk(1).values,
    "linear algebra": lambda z: torch.linalg.solve(z, z.T) + torch.linalg.svdvals(z),
    "symbolic zero gradient": lambda z: z.real.sgn() + z.imag,
    "forward mode": lambda z: torch.func.jvp(lambda v: (v * z.conj()).sin(), (z,), (z,))[1],
    "padding": lambda z: nn.functional.pad(z, (1, 2)).roll(1, 0),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients_equal_the_cpus(name):
    def run(device):
        z = torch.randn(4, 4, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))
        z = z.to(device).requires_grad_()
        result = OPERATIONS[name](z)
        result.abs().square().sum().backward()
        assert result.device == z.grad.device == z.device
        return result.cpu(), z.grad.cpu()

    assert_close(run("sim:2"), run("cpu"))


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    "lstm": lambda: nn.LSTM(8, 5),
    "gru": lambda: nn.GRU(8, 5),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_train_as_on_the_cpu(name):
    torch.manual_seed(0)
    layer, x = LAYERS[name]().double(), torch.randn(2, 3, 8, dtype=torch.float64)

    def train(device):
        model = copy.deepcopy(layer).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            model(x.to(device))[0].sin().sum().backward()
            optimizer.step()
        return model.cpu().state_dict()

    assert_close(train("sim:1"), train("cpu"))


def test_symbolic_zeros_read_as_zeros():
    x = torch.ones(3, device="sim:1", requires_grad=True)
    (gradient,) = torch.autograd.grad(x.sgn().sum(), x)
    assert gradient.device == x.device
    assert gradient.cpu().tolist() == [0, 0, 0]


@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("used_in_inference", [False, True])
def test_views_and_results_are_inference_tensors_as_on_the_cpu(
    made_in_inference, used_in_inference
):
    def kinds(device):
        with torch.inference_mode(made_in_inference):
            z = torch.ones(4, dtype=torch.complex64, device=device)
        with torch.inference_mode(used_in_inference):
            results = torch.view_as_real(z), z.unfold(0, 2, 1), z.view(2, 2), z.imag, z + 1
            return [result.is_inference() for result in results]

    assert kinds("sim:1") == kinds("cpu")


def test_resizing_and_out_arguments_reach_the_callers_tensor():
    out = torch.empty(0, device="sim:1")
    assert torch.add(torch.arange(3.0, device="sim:1"), 1, out=out) is out
    assert out.resize_(1000)[:3].tolist() == [1, 2, 3]
    assert out.untyped_storage().device == torch.device("sim:1")


def test_moving_a_module_keeps_its_parameters_as_cuda_does():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    for device in ("sim:0", "sim:3", "cpu"):
        assert layer.to(device).weight is weight
        assert (weight * 2).device == torch.device(device)


def test_saving_and_loading_keeps_device_and_values():
    x, file = torch.arange(3.0, device="sim:2"), io.BytesIO()
    torch.save(x, file)
    assert_close(torch.load(io.BytesIO(file.getvalue())), x)
    assert_close(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), x.cpu())


def test_seeds_and_generators_repeat_random_numbers():
    def draw():
        torch.manual_seed(1)
        own = torch.Generator("sim").manual_seed(2)
        return torch.rand(3, device="sim:1"), torch.rand(3, device="sim:1", generator=own)

    assert_close(draw(), draw())


@pytest.mark.filterwarnings("error")
def test_stock_data_parallel_equals_the_cpu(devices):
    model, x = nn.Linear(3, 2), torch.randn(7, 3)
    on_devices, seen = copy.deepcopy(model).to(devices[0]), set()
    on_devices.register_forward_hook(lambda module, args, result: seen.add(result.device))
    results = [model(x), nn.DataParallel(on_devices)(x).cpu()]
    for result in results:
        result.square().sum().backward()
    assert seen == set(devices)
    assert_close(*results)
    assert_close(on_devices.weight.grad.cpu(), model.weight.grad)


def test_each_thread_has_its_own_device_and_stream(devices):
    streams = [torch.Stream(device) for device in devices]

    def enter(index):
        with torch.sim.stream(streams[index]):
            return torch.empty(1, device="sim").device, torch.accelerator.current_stream()

    assert run_together(4, enter) == list(zip(devices, streams, strict=True))
    assert torch.accelerator.current_device_index() == 0
    assert torch.accelerator.current_stream(3) != streams[3]


def test_the_stream_log_shows_calls_in_order(devices):
    producer, consumer, event = torch.Stream(devices[1]), torch.Stream(devices[2]), torch.Event()
    producer.synchronize()
    with stream_log() as calls:
        event.record(producer)
        consumer.wait_event(event)
        event.synchronize()
        torch.ones(1, device=devices[2]).record_stream(consumer)
        consumer.synchronize()
        torch.accelerator.synchronize(3)
    identity = calls[0].event
    assert calls == [
        ("record", 1, producer.stream_id, identity),
        ("wait", 2, consumer.stream_id, identity),
        ("synchronize_event", 1, producer.stream_id, identity),
        ("record_stream", 2, consumer.stream_id, None),
        ("synchronize_stream", 2, consumer.stream_id, None),
        ("synchronize_device", 3, None, None),
    ]


def test_autocast_casts_in_its_own_thread_only():
    layer, x = nn.Linear(3, 3).to("sim:1"), torch.ones(2, 3, device="sim:1")
    with torch.autocast("sim", dtype=torch.bfloat16):
        low = layer(x)
        assert (low.dtype, low.softmax(0).dtype) == (torch.bfloat16, torch.float32)
        assert (x.double() @ x.double().T).dtype == torch.float64
        assert run_together(1, lambda _: layer(x).dtype) == [torch.float32]
    low.sum().backward()
    assert layer.bias.grad.tolist() == [2, 2, 2]


def test_memory_statistics_count_bytes_per_device(devices):
    memory = torch.accelerator
    before, elsewhere = memory.memory_allocated(1), memory.memory_allocated(2)
    memory.reset_peak_memory_stats(1)
    kept = torch.ones(1000, device=devices[1]).exp()
    assert memory.memory_allocated(1) - before == 4000
    assert memory.max_memory_allocated(1) - before == 8000
    assert memory.memory_allocated(2) == elsewhere
    del kept
    memory.reset_peak_memory_stats(1)
    assert memory.max_memory_allocated(1) == before


@pytest.mark.parametrize(
    "grow", [torch.exp, torch.clone, lambda x: x.resize_(2000), lambda x: x.new_empty(2**50)]
)
def test_a_full_device_raises_and_loses_nothing(devices, grow):
    x = torch.ones(1000, device=devices[1])
    used = torch.accelerator.memory_allocated(1)
    set_capacity(devices[1], used + 3999)
    with pytest.raises(torch.OutOfMemoryError, match="sim:1"):
        grow(x)
    assert torch.accelerator.memory_allocated(1) == used
    assert x.to(devices[2]).exp().shape == (1000,)
    set_capacity(devices[1], None)
    assert x.clone().sum() == 1000


@pytest.mark.parametrize(
    ("device", "nbytes", "error"),
    [
        ("cpu", 1, ValueError),
        ("sim:4", 1, ValueError),
        ("sim:0", -1, ValueError),
        ("sim:0", 2**64, ValueError),
        ("sim:0", "1 GB", TypeError),
    ],
)
def test_a_bad_capacity_is_refused(device, nbytes, error):
    with pytest.raises(error, match="capacity"):
        set_capacity(device, nbytes)


@pytest.mark.parametrize(
    "widen",
    [
        torch.Tensor.double,
        lambda x: x.to(torch.complex128),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: x.to("cpu", torch.float64),
        lambda x: torch.ones(3, dtype=torch.float64).to(x.device),
    ],
)
def test_a_device_like_mps_refuses_double_precision(mps, widen):
    x = torch.ones(3, dtype=torch.float64).to(mps, torch.float32)
    with pytest.raises(TypeError, match="float64"):
        widen(x)
    assert (x * 0.5).cpu().double().tolist() == [0.5] * 3


def test_a_device_like_mps_has_one_stream_that_cannot_be_waited_for(mps):
    stream = torch.Stream(mps)
    assert stream == torch.accelerator.current_stream(mps)
    x = torch.ones(1, device=mps)
    for call in stream.synchronize, stream.query, lambda: x.record_stream(stream):
        with pytest.raises(RuntimeError, match="doesn't support"):
            call()
    stream.record_event().synchronize()
    torch.accelerator.synchronize(mps)
