"""An MLP with any norm before it: gated or plain, SiLU or GELU, with gate and up as two linears or as one."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fp8cli.fusion.gathering import gather
from fp8cli.fusion.graph import Graph
from fp8cli.fusion.projection import UnitCall
from fp8cli.fusion.structure import LinearInfo, Modules
from fp8cli.fusion.tracing import Op
from fp8cli.fusion.units.base import Cost, Kernel, Training, Unit
from fp8cli.fusion.units.exact import can_repeat
from fp8cli.fusion.units.mlp_passes import run_exact_mlp, run_mlp
from fp8cli.fusion.units.norm_gemm import (
    as_kernel,
    claim_with_any_norm,
    norm_gemm_cost,
    norm_parameters,
)
from fp8cli.kernels.fused.activation import Activation
from fp8cli.kernels.lora.low_rank import MOST_RANKS
from fp8cli.model.activations import FUNCTIONS


@dataclass(frozen=True)
class Mlp(Unit):
    label = "MLP"

    first: tuple[LinearInfo, ...]  # gate and up, or a single linear
    activation: Activation
    down: LinearInfo
    multiplier: float = 1.0  # This and the next are as in Linears.
    saves_float8: bool = False

    @classmethod
    def find(cls, graph: Graph) -> None:
        for down in graph.calls(LinearInfo):
            sources = _linears_before(graph, down.inputs[0])
            if len({(op.inputs, op.function.has_bias) for op in sources}) != 1:
                continue
            (x,), candidates = sources[0].inputs, cls._candidates([op.function for op in sources], down.function)
            for unit, (output, multiplier) in itertools.product(candidates, graph.endings(down.outputs[0])):
                if claim_with_any_norm(graph, replace(unit, multiplier=multiplier), x, [output]):
                    break

    @classmethod
    def _candidates(cls, first: list[LinearInfo], down: LinearInfo) -> Iterator["Mlp"]:
        widths, inner = [linear.out_features for linear in first], down.in_features
        if widths in ([inner], [2 * inner], [inner, inner]):
            for order in dict.fromkeys([tuple(first), tuple(first[::-1])]):
                yield from (cls(None, order, Activation(name, sum(widths) > inner), down) for name in FUNCTIONS)

    @property
    def gemms(self) -> Sequence[Sequence[LinearInfo]]:
        return self.first, (self.down,)

    def fuses_adapters(self, first_ranks: int, down_ranks: int) -> bool:
        """Return whether the activation's kernels can run the GEMMs of adapters with these total ranks."""
        return self.activation.is_gated and first_ranks > 0 and max(first_ranks, down_ranks) <= MOST_RANKS

    def formula(self, modules: Modules, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        x = self.normed(modules, inputs[0])
        hidden = self.activation(torch.cat([modules[linear.name](x) for linear in self.first], -1))
        return [modules[self.down.name](hidden) * self.multiplier]

    def bind(self, call: UnitCall, modules: Modules) -> Kernel:
        layers = (*gather(call, modules, self.first), *gather(call, modules, [self.down]))
        parameters = (*norm_parameters(call, modules, self.norm), *layers)
        return as_kernel(
            functools.partial(run_exact_mlp, modules) if call.is_exact else run_mlp, call, self, parameters
        )

    def can_be_exact(self, ops: Sequence[Op]) -> bool:
        return can_repeat(ops)

    def cost(self, training: Training) -> Cost:
        trains, rank, reads_twice, recomputes = training
        width, inner = self.first[0].in_features, self.down.in_features
        cost = norm_gemm_cost(bool(self.norm), self.saves_float8 and not recomputes, width, training)
        wide = inner * (1 + self.activation.is_gated)
        forward = 2 * wide * (1 + reads_twice) + inner
        backward = 4 * inner + 3 * wide + (wide + inner) * trains + (3 + trains) * self.down.out_features
        hidden = 2 * wide + inner * (rank > 0 and not self.fuses_adapters(rank * len(self.first), rank))
        transient = 2 * inner + wide + (wide + inner) * trains + hidden * recomputes
        own = Cost(forward, backward, 0 if recomputes else hidden, transient, 7)
        return Cost(*(a + b for a, b in zip(cost, own, strict=True)))  # type: ignore[arg-type]


def _linears_before(graph: Graph, number: int) -> list[Op]:
    """Return the calls of the linears that a tensor is made from by torch's ops, or none if it needs anything else."""
    found: dict[Op, None] = {}
    seen, pending = set(), [number]
    while pending:
        op = graph.producer.get(pending.pop())
        if op is None or not graph.is_free(op) or not (callable(op.function) or isinstance(op.function, LinearInfo)):
            return []
        if isinstance(op.function, LinearInfo):
            found[op] = None
        elif op not in seen:
            pending += op.inputs
        seen.add(op)
    return list(found)
