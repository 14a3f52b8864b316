"""Training on one GPU: `DataParallel` with a device repeated, and one rank of DDP over NCCL."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import devres
from tests import cuda_double
from tests.cuda.helpers import Doubled, total
from tests.frameworks.network import (
    assert_trained_like_one_plain_process,
    data,
    network,
    optimizer_for,
    train,
)


@pytest.mark.parametrize("wrapper", [nn.DataParallel, devres.DataParallel])
def test_data_parallel_on_one_gpu_twice(wrapper):
    model = network(0).to("cuda:0")
    rows = []
    model[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    train(wrapper(model, [0, 0]), data().to("cuda:0"), optimizer_for(model, fused=False))
    assert rows == [4, 4] * len(data())
    assert_trained_like_one_plain_process(model, "cuda:0")


@pytest.fixture
def one_rank(device, monkeypatch):
    for variable in "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME":
        monkeypatch.setenv(variable, "lo")
    with torch.cuda.device(device):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.get_backend() == ("gloo" if cuda_double.ACTIVE else "nccl")
        yield
        dist.destroy_process_group()


@pytest.mark.parametrize("source_check", ["content", "version"])
def test_ddp_trains_a_model_with_warm_plans(one_rank, device, source_check):
    model = network(0, source_check=source_check).to(device)
    with torch.no_grad():
        model(data()[0].to(device))
    wrapper = DistributedDataParallel(model, [device])
    train(wrapper, data().to(device), optimizer_for(model, fused=False))
    assert_trained_like_one_plain_process(wrapper, device)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))
        self.register_buffer("factors", torch.ones(8))
        self.table = Doubled(source_check="version")

    def forward(self, x):
        return self.gain * self.table(x, self.factors)


def test_ddps_buffer_sync_is_followed_despite_version_checks(one_rank, device):
    model, x = Scaled().to(device), torch.ones(8, device=device)
    wrapper = DistributedDataParallel(model, [device])
    for factor in 1, 1, 3:
        model.factors.data.fill_(factor)  # as another rank's broadcast would: no new version
        y = wrapper(x)
        y.sum().backward()
        assert y.tolist() == [2 * factor] * 8
    assert total(model, "builds") == 2


def test_without_the_buffer_sync_version_checks_compare_nothing(double, one_rank, device):
    setting = "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers"
    launches = {}
    for syncs in True, False:
        wrapper = DistributedDataParallel(Scaled().to(device), [device], **{setting: syncs})
        for _ in range(3):
            before = double.calls("cuLaunchKernel")
            wrapper(torch.ones(8, device=device)).sum().backward()
        launches[syncs] = double.calls("cuLaunchKernel") - before
    assert launches == {True: 1, False: 0}
