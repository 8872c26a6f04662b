"""Trains under FSDP2. It calls `fully_shard` directly, since accelerate would load the whole model on one rank."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from fp8cli.compat.fsdp import rows_of_shard
from fp8cli.compat.fsdp_internals import sharded_units, storage_keys
from fp8cli.compat.sharded_loading import restore_shape
from fp8cli.distributed.float8_all_gather import Float8Gather
from fp8cli.distributed.lockstep import Lockstep, needs_lockstep
from fp8cli.distributed.parallel import Forward, MultiRank, cast_in_forward
from fp8cli.distributed.ranks import Ranks
from fp8cli.distributed.unused import UsedParameters, fill_if_reducing
from fp8cli.errors import Fp8Error
from fp8cli.model.blocks import fsdp_units
from fp8cli.plans.parallel import ParallelConfig
from fp8cli.plans.plan import Plan

log = logging.getLogger(__name__)


def require_shardable(model: nn.Module) -> None:
    if not fsdp_units(model):
        raise Fp8Error(f"{type(model).__name__} has no list of blocks to shard. Use --strategy ddp.")


class FsdpModel(MultiRank):
    model: Any

    def __init__(self, model: nn.Module, accelerator: Accelerator, ranks: Ranks, config: ParallelConfig) -> None:
        super().__init__(model, accelerator, ranks, config)
        sizes = {"replicas": config.replicas, "shards": config.shards}
        sizes = sizes if config.replicas > 1 else {"shards": config.shards}
        self.mesh = dist.init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for parameter, dtype in cast_in_forward(model).items():
            self._make_whole(parameter, dtype)
        # FSDP2 cannot shard a scalar, or a unit with two dtypes. Those parameters stay whole on every rank.
        dtype = max(model.parameters(), key=torch.numel).dtype
        self._whole = {name: p for name, p in model.named_parameters() if not p.ndim or p.dtype != dtype}
        self._gather: Float8Gather | None = None
        self._lockstep: Lockstep | None = None

    def place(self) -> None:
        """Shard the model onto the device. Only one unit at a time has its full size."""
        model, device, cls = self.model, self.device, type(self.model)
        offload = CPUOffloadPolicy(pin_memory=device.type != "cpu") if self.config.cpu_offload else OffloadPolicy()
        in_lockstep, whole = needs_lockstep(model), set(self._whole.values())
        for parameter in whole:
            parameter.data = parameter.data.to(device)
        for unit in (*fsdp_units(model), model):
            for parameter in unit.parameters():
                restore_shape(parameter, device)
            options: dict[str, Any] = {"reshard_after_forward": unit is not model, "ignored_params": whole}
            sharded = fully_shard(unit, mesh=self.mesh, offload_policy=offload, **options)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        self._storage_key = storage_keys(model)
        self.used = UsedParameters(model.parameters(), self.ranks)
        if in_lockstep:
            self._lockstep = Lockstep(model, self.ranks, self.used)
            log.info("This model's ranks may run different blocks, so they agree on each collective before it runs.")
        else:
            for fsdp_unit in sharded_units(model):
                fsdp_unit.call_before_reduction(functools.partial(fill_if_reducing, fsdp_unit, self.used))
        # transformers looks up what a model supports and records, and its source, by its class's name.
        for name in ("__name__", "__qualname__", "__module__"):
            setattr(type(model), name, getattr(cls, name))
        if whole:
            first = next(iter(self._whole))
            log.info("%d parameters are not sharded, for their shape or dtype, such as %s.", len(whole), first)

    def reshard(self) -> None:
        self.model.reshard()

    def begin(self, plan: Plan) -> None:
        super().begin(plan)
        if self.config.float8_all_gather and plan.float8_layers:
            self._gather = Float8Gather(self.model, plan, self.mesh.get_group("shards"), self.device)
            self.gathered_layers = len(self._gather.entries)

    def end(self) -> None:
        if self._gather:
            self._gather.remove()
            self._gather = None

    @contextlib.contextmanager
    def in_high_precision(self) -> Iterator[None]:
        if self._gather:
            self._gather.remove()
        try:
            yield
        finally:
            if self._gather:
                self._gather.install()

    def _forward_backward(self, forward: Forward, is_first: bool, is_last: bool) -> torch.Tensor:
        """Run one micro-batch and reduce-scatter its gradients. HSDP all-reduces across replicas after the last."""
        self.model.set_requires_all_reduce(is_last)
        if self._gather and is_first:
            self._gather.measure()
        loss = forward()
        with (
            self._gather.for_backward() if self._gather else contextlib.nullcontext(),
            self._lockstep.for_backward() if self._lockstep else contextlib.nullcontext(),
        ):
            if loss.requires_grad or not self._lockstep:
                self.accelerator.backward(loss)
        return loss

    def _end_step(self) -> None:
        super()._end_step()
        for parameter in self._whole.values():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad)

    def _make_whole(self, parameter: nn.Parameter, dtype: torch.dtype) -> None:
        """Cast a parameter, and assemble it on every rank, as each may have loaded only its own rows."""
        group, device = self.mesh.get_group("shards"), self.device
        restore_shape(parameter, device)
        whole = torch.zeros(parameter.shape, dtype=dtype, device=device)
        rows = rows_of_shard(whole.shape[0], group.rank(), group.size())
        whole[rows] = parameter.data[rows]
        dist.all_reduce(whole, group=group)
        parameter.data = whole

    def weight_key(self, weight: torch.Tensor) -> int:
        return self._storage_key(weight)
