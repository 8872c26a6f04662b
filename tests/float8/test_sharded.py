"""Layers that FSDP2 or tensor parallelism reached before conversion, or after it. One process is enough."""

import pytest
import torch
import torch.distributed as distributed
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fp8cli
from tests.support import ScaledMmCalls, float8_names, small_model


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp"))
    distributed.destroy_process_group()


def mlp():
    return nn.Sequential(nn.Linear(64, 250), nn.Linear(250, 64))


@pytest.mark.parametrize("sharded_first", [False, True])
def test_a_sharded_layer_converts_and_reverts(mesh, sharded_first):
    model = mlp()
    if not sharded_first:
        fp8cli.convert(model)
    fully_shard(model[0], mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    fp8cli.convert(model)
    for gemms in (5, 0):
        with ScaledMmCalls() as record:
            model(torch.randn(15, 64)).sum().backward()
        assert len(record.calls) == gemms
        assert isinstance(model[0], FSDPModule) and model[0].weight.grad.full_tensor().any()
        fp8cli.revert(model)


@pytest.mark.parametrize("order", ["fused first", "sharded first", "replicated"])
def test_fused_blocks_give_the_same_gradients_sharded_or_replicated(mesh, order):
    whole, model, tokens = small_model(), small_model(), torch.randint(256, (2, 15))
    fp8cli.convert(whole, fuse=True)
    if order != "sharded first":
        fp8cli.convert(model, fuse=True)
    if order != "replicated":
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh["dp"])
    if order == "sharded first":
        fp8cli.convert(model, fuse=True)
    for module in (whole, nn.parallel.DistributedDataParallel(model) if order == "replicated" else model):
        for _ in range(2):
            module(tokens, labels=tokens).loss.backward()
    assert all(block.ran_fused for block in model.model.layers)
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours.grad if order == "replicated" else ours.grad.full_tensor(), expected.grad)
    fp8cli.revert(model)
    assert model(tokens).logits.isfinite().all() and not hasattr(model.model.layers[0], "ran_fused")


@pytest.mark.parametrize("with_fsdp", [False, True])
def test_a_layer_that_tensor_parallelism_has_split_is_skipped(mesh, with_fsdp):
    model = parallelize_module(mlp(), mesh["tp"], {"0": ColwiseParallel()})
    if with_fsdp:
        fully_shard(model, mesh=mesh["dp"])
    assert "DTensor" in fp8cli.convert(model).layers[0].reason
    assert float8_names(model) == ["1"]


def test_splitting_a_converted_layer_is_a_clear_error(mesh):
    model = mlp()
    fp8cli.convert(model)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()})
    with pytest.raises(fp8cli.Fp8Error, match="tensor parallelism"):
        model(torch.randn(15, 64))
