"""Makes FSDP2 all-gather weights in float8. No scales are sent, since every rank knows all the amaxes.

A shard is cast exactly as the coming GEMM would cast it, and the gathered weight is dequantized into a plain tensor.
Layers, fused blocks and compiled graphs therefore need no change, and their GEMMs read the same values as without it.
"""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8cli.compat.fsdp import is_shard, local_shard, rows_of_shard
from fp8cli.compat.fsdp_internals import ShardWithHooks, reset_gather_buffers, set_local_shard
from fp8cli.compat.torch_ops import foreach_norm
from fp8cli.errors import first_and_count
from fp8cli.fusion.fuse import fused_units, gemm_groups
from fp8cli.fusion.units.mlp import Mlp
from fp8cli.kernels.cast import transport
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.model.blocks import blocks_of, tied_parameters
from fp8cli.model.experts import weights_of
from fp8cli.plans.plan import LayerPlan, Plan
from fp8cli.plans.recipes import GemmConfig, why_gathered_plain

log = logging.getLogger(__name__)


class _WireFormat(NamedTuple):
    amaxes: torch.Tensor  # [R, 1], [1, C] or [1, 1]
    dtype: torch.dtype


@dataclass
class _GatheredWeight:
    """The state of one weight [R, C] that is gathered in float8."""

    gather: "Float8Gather"
    weight: Any
    own: slice  # this rank's rows
    row_amaxes: torch.Tensor
    column_amaxes: torch.Tensor  # empty, unless a GEMM scales by column
    formats: tuple[_WireFormat, _WireFormat]  # for the forward pass, and the backward


class _Shard(ShardWithHooks):
    """This rank's rows of a weight, with FSDP2's two all-gather hooks."""

    entry: _GatheredWeight

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Keep the hooks when FSDP2 moves an offloaded shard to the GPU."""
        return _with_hooks(super().to(*args, **kwargs), self.entry)

    def fsdp_pre_all_gather(self, mesh: Any, size: torch.Size, _stride: Any, _module: Any, _policy: Any) -> Any:
        entry, rows, padded = self.entry, len(self), -(-size[0] // mesh.size())
        amaxes, dtype = format = entry.formats[entry.gather.is_backward]
        data = (self.new_empty if rows == padded else self.new_zeros)((padded, size[1]), dtype=torch.uint8)
        if rows:
            own = amaxes[entry.own] if len(amaxes) > 1 else amaxes
            entry.gather.kernels.pack(self.detach(), own, data[:rows].view(dtype))
        return (data,), format

    def fsdp_post_all_gather(self, gathered: Any, format: _WireFormat, dtype: torch.dtype, *, out: Any = None) -> Any:
        data = gathered[0][: self.entry.weight.shape[0]].view(format.dtype)
        whole = torch.empty_like(data, dtype=dtype) if out is None else out.data  # Autograd must see no change.
        self.entry.gather.kernels.unpack(data, format.amaxes, whole)
        return whole, (whole,)


def _with_hooks(rows: torch.Tensor, entry: _GatheredWeight) -> _Shard:
    shard = rows.as_subclass(_Shard)
    shard.entry = entry
    return shard


class Float8Gather:
    """Installs the hooks on a converted and sharded model, none of whose units is gathered at the time."""

    def __init__(self, model: nn.Module, plan: Plan, group: Any, device: torch.device) -> None:
        self.is_backward, self.entries = False, []
        self._model, self._group = model, group
        layers = _layers_to_gather(model, plan)
        together, recomputed = _fused_groups(model, layers), _recomputed(model, plan)
        together.sort(key=lambda modules: not any(module.weight.requires_grad for module in modules))

        def column_count(module: Any) -> int:
            return module.weight.shape[1] * ("columns" in _granularities(layers[module]))

        # One flat buffer holds, for each set of layers that share a scale, their row amaxes and then any column amaxes.
        sizes = [[*(x.weight.shape[0] for x in modules), *map(column_count, modules)] for modules in together]
        self._amaxes = torch.zeros(sum(map(sum, sizes)), device=device)
        self._by_set = self._amaxes.split(list(map(sum, sizes))) if sizes else ()
        self._overall = torch.zeros(len(sizes), device=device)
        self.kernels = kernels_for(transport, self._amaxes, plan.emulated)
        for modules, counts, amaxes, overall in zip(together, sizes, self._by_set, self._overall, strict=True):
            parts = amaxes.split(counts)
            for module, rows, columns in zip(modules, parts, parts[len(modules) :], strict=False):
                by_granularity = {"rows": rows[:, None], "columns": columns[None], "tensor": overall.view(1, 1)}
                layer = layers[module]
                forward, backward = (
                    _WireFormat(by_granularity[granularity], getattr(torch, gemm.dtypes[1]))
                    for granularity, gemm in zip(_granularities(layer), _weight_gemms(layer), strict=True)
                )
                own = rows_of_shard(len(rows), group.rank(), group.size())
                # A backward pass that repeats the forward one must get the same values again.
                formats = (forward, forward if module in recomputed else backward)
                self.entries.append(_GatheredWeight(self, module.weight, own, rows, columns, formats))
        self._stale = self.entries
        self.install()

    def install(self) -> None:
        for entry in self.entries:
            set_local_shard(entry.weight, _with_hooks(local_shard(entry.weight), entry))
        reset_gather_buffers(self._model)

    def measure(self) -> None:
        """Update the amaxes, once a step, with one all-reduce for all weights. Frozen weights are measured once."""
        if not self._stale:
            return
        for entry in self._stale:
            entry.row_amaxes.zero_()
            if len(entry.column_amaxes):
                entry.column_amaxes.zero_()
            rows = local_shard(entry.weight).to(self._amaxes.device, non_blocking=True)
            for dim, out in ((1, entry.row_amaxes[entry.own]), (0, entry.column_amaxes)):
                if len(rows) and len(out):
                    torch.linalg.vector_norm(rows, math.inf, dim, dtype=torch.float32, out=out)
        dist.all_reduce(self._amaxes.nan_to_num_(math.inf, math.inf), dist.ReduceOp.MAX, self._group)
        torch.stack(foreach_norm(self._by_set, math.inf), out=self._overall)
        self._stale = [entry for entry in self.entries if entry.weight.requires_grad]

    @contextlib.contextmanager
    def for_backward(self) -> Iterator[None]:
        self.is_backward = True
        try:
            yield
        finally:
            self.is_backward = False

    def remove(self) -> None:
        for entry in self.entries:
            set_local_shard(entry.weight, local_shard(entry.weight))
        reset_gather_buffers(self._model)  # Evaluation needs the high-precision weights again.


def _layers_to_gather(model: nn.Module, plan: Plan) -> dict[Any, LayerPlan]:
    layers, left, tied = {}, defaultdict(list), tied_parameters(model)
    for layer in plan.float8_layers:
        module = model.get_submodule(layer.name)
        weight = weights_of(module)[0]
        reason = "it is stacked experts" if layer.kind == "experts" else why_gathered_plain(layer.products)
        if not is_shard(weight):
            continue
        if reason := reason or ("the weight is tied" if id(weight) in tied else None):
            left[reason].append(layer.name)
        else:
            layers[module] = layer
    log.info("The weights of %d of %d float8 layers are gathered in float8.", len(layers), len(plan.float8_layers))
    for reason, names in left.items():
        log.info("Not so for %s: %s.", first_and_count(names), reason)
    return layers


def _fused_groups(model: nn.Module, layers: dict[Any, LayerPlan]) -> list[list[Any]]:
    """Return the layers in sets that share one scale."""
    groups = (group for block, unit in fused_units(model) for group in gemm_groups(block, unit))
    sets = [group for group in groups if all(module in layers for module in group)]
    taken = {module for group in sets for module in group}
    return sets + [[x] for x in layers if x not in taken]


def _recomputed(model: nn.Module, plan: Plan) -> set[Any]:
    """Return the modules whose forward pass runs again in the backward pass."""
    savings, blocks = plan.prediction.fit.savings, list(blocks_of(model))
    modules = {module for block in blocks[: savings.checkpointed_blocks] for module in block.modules()}
    for block, unit in fused_units(model):
        if isinstance(unit, Mlp) and block in blocks[: savings.recomputed_mlps]:
            modules.update(gemm_groups(block, unit)[0])
    return modules


def _weight_gemms(layer: LayerPlan) -> tuple[GemmConfig, GemmConfig]:
    forward, grad_input, _ = layer.products
    assert forward and grad_input
    return forward, grad_input


def _granularities(layer: LayerPlan) -> list[str]:
    """Return what each scale covers, for forward and backward. Rowwise, those are an output and an input feature."""
    along = ("columns", "rows") if layer.kind == "conv1d" else ("rows", "columns")
    return [
        granularity if x.scaling == "rowwise" else "tensor"
        for granularity, x in zip(along, _weight_gemms(layer), strict=True)
    ]
