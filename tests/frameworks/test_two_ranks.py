"""DDP, FSDP2, Lightning, accelerate and RPC, on one pair of ranks."""

import collections
import itertools
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import devres
from tests.frameworks.network import (
    TOLERANCE,
    Plain,
    Planned,
    assert_computes_like,
    assert_trained_like_one_plain_process,
    data,
    loss_of,
    network,
    optimizer_for,
    resources_of,
    train,
)
from tests.parallel.pool_modules import count_builds
from tests.parallel.ranks import Ranks

ranks = Ranks(2, simulated=2, quiet=False)
end_ranks = ranks.fixture()


def join():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def warm(seed, device="cpu", source_check="content"):
    model = network(seed, source_check=source_check).to(device)
    assert_computes_like(model, network(seed, Plain), device)
    return model


def every_setting(rank):
    join()
    return itertools.product(["cpu", f"sim:{rank}"], ["content", "version"])


@ranks.test
def test_ddp_ranks_with_different_seeds_and_warm_plans_follow_rank_0(rank):
    for device, source_check in every_setting(rank):
        model = warm(rank, device, source_check)
        wrapper = DistributedDataParallel(model)
        assert_computes_like(model, network(0, Plain), device)
        # "version" is a promise that a fused optimizer would break.
        optimizer = optimizer_for(model, fused=(device, source_check) == ("cpu", "content"))
        train(wrapper, data()[:, rank::2].to(device), optimizer)
        assert_trained_like_one_plain_process(wrapper, device)


@ranks.test
def test_ddps_options_work_on_simulated_devices(rank):
    join()
    device, x, reference = f"sim:{rank}", data()[0], network(0, Plain)
    loss_of(reference(x)).backward()
    for option in "gradient_as_bucket_view", "find_unused_parameters":
        model = DistributedDataParallel(network(rank).to(device), **{option: True})
        for _ in range(3):
            model.zero_grad()
            loss_of(model(x[rank::2].to(device))).backward()
        for ours, plain in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.cpu(), plain.grad, **TOLERANCE)


@ranks.test
def test_ddp_construction_releases_the_plans_built_before_it(rank):
    for device, source_check in every_setting(rank):
        model = warm(rank, device, source_check)
        assert model[1].own.plan_devices == model[1].passed.plan_devices == {torch.device(device)}
        DistributedDataParallel(model)
        assert not any(resource.plan_devices for resource in resources_of(model))


@ranks.test
def test_ddps_buffer_sync_in_each_forward_is_noticed(rank):
    for device, source_check in every_setting(rank):
        model, reference = warm(rank, device, source_check), network(0, Plain)
        wrapper, x = DistributedDataParallel(model), data()[0]
        for name in ["", "1.mask", "1.own.offset", "1.nufft.points"]:
            if name:
                reference.get_buffer(name).mul_(0.5)
            if name and rank == 0:
                model.get_buffer(name).mul_(0.5)
            output = wrapper(x.to(device))
            torch.testing.assert_close(output.cpu(), reference(x), **TOLERANCE)
            loss_of(output).backward()
        builds = count_builds(model[1].own)
        loss_of(wrapper(x.to(device))).backward()
        assert count_builds(model[1].own) == builds


@ranks.test
def test_plans_add_no_collective_to_ddp(rank):
    def collectives(form):
        model = network(rank, form)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            wrapper = DistributedDataParallel(model)
            for batch in data():
                if rank == 1:  # One rank alone builds again, which a collective would not survive.
                    devres.registry.clear()
                train(wrapper, [batch])
        return collections.Counter(e.name for e in profile.events() if e.name.startswith("c10d::"))

    join()
    with_plans, without = collectives(Planned), collectives(Plain)
    assert with_plans == without
    assert without["c10d::allreduce_"] >= 3 and without["c10d::broadcast_"] >= 3


@ranks.test
def test_a_pool_runs_a_ddp_model_between_training_steps(rank):
    join()
    wrapper, reference = DistributedDataParallel(warm(rank)), network(0, Plain)
    with devres.Pool(wrapper, distributed=True) as pool:
        for batch in data():
            train(wrapper, [batch[rank::2]])
            expected = [train(reference, [batch])(data())] if rank == 0 else []
            results = list(pool.map(data()))
            torch.testing.assert_close(results, [*itertools.chain(*expected)], **TOLERANCE)
    with devres.Pool(torch.nn.Sequential(wrapper)) as pool, pytest.raises(ValueError, match="'0'"):
        pool.map([])


@ranks.test
def test_fsdp2(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    join()
    mesh = init_device_mesh("cpu", (2,))
    for reshard, operator_alone in itertools.product((True, False), repeat=2):
        model = warm(0)
        for module in [model[1].mix] * operator_alone + [model[1], model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        train(model, data()[:, rank::2], optimizer_for(model, fused=False))
        with devres.Pool(model) as pool, pytest.raises(ValueError, match="sharded over ranks"):
            pool.map([])
        assert_trained_like_one_plain_process(model)


@ranks.test
def test_lightning(rank):
    import lightning

    validated = []

    class Training(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = warm(rank)

        def forward(self, x):
            return self.network(x)

        def training_step(self, batch):
            return loss_of(self.network(batch))

        def validation_step(self, batch):
            validated.append(self.network(batch))

        def configure_optimizers(self):
            return optimizer_for(self)

    module = Training()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        precision="64-true",
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=tempfile.gettempdir(),
    )
    validation = DataLoader(data()[:1], batch_size=None)
    trainer.validate(module, validation, verbose=False)  # Builds plans in inference mode.
    trainer.fit(module, DataLoader(data()[:, rank::2], batch_size=None), validation)
    trainer.validate(module, validation, verbose=False)
    assert trainer.world_size == 2
    expected = train(network(0, Plain), data())(data()[0])
    torch.testing.assert_close(validated[-2:], [expected] * 2, **TOLERANCE)
    assert_trained_like_one_plain_process(module.network)
    with devres.Pool(module) as pool:  # It now refers to its trainer, and that to it.
        torch.testing.assert_close(next(pool.map(data())), expected, **TOLERANCE)


@ranks.test
def test_accelerate(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = warm(rank)
    loader = DataLoader(data().flatten(0, 1), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, optimizer_for(model), loader)
    assert accelerator.num_processes == 2 and isinstance(model, DistributedDataParallel)
    train(model, loader, optimizer, accelerator.backward)
    assert_trained_like_one_plain_process(accelerator.unwrap_model(model))
    with devres.Pool(model, distributed=True) as pool, pytest.raises(ValueError, match="left out"):
        list(pool.map(loader))


def run_received(model, x):
    was_cold = not any(resource.plan_devices for resource in resources_of(model))
    return dist.rpc.get_worker_info().name, was_cold, model(x).detach()


@ranks.test
def test_a_warm_module_works_on_the_far_side_of_rpc(rank):
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=2)
    rpc.init_rpc(["near", "far"][rank], rank=rank, world_size=2, rpc_backend_options=options)
    try:
        if rank == 0:
            model, x = warm(3), data()[0]
            name, was_cold, output = rpc.rpc_sync("far", run_received, (model, x))
            assert (name, was_cold) == ("far", True)
            torch.testing.assert_close(output, network(3, Plain)(x), **TOLERANCE)
            assert model[1].own.plan_devices == {torch.device("cpu")}
    finally:
        rpc.shutdown()
