"""The residual add, with any norm or multiplier on its branch, and a norm on its own. They share one kernel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fp8cli.fusion.gathering import require
from fp8cli.fusion.graph import Graph
from fp8cli.fusion.projection import UnitCall, note_amax, zero_amaxes
from fp8cli.fusion.structure import Modules, NormInfo
from fp8cli.fusion.tracing import Op
from fp8cli.fusion.units.base import Cost, Kernel, Training, Unit
from fp8cli.fusion.units.exact import can_repeat
from fp8cli.fusion.units.norm_gemm import Input, as_rows, norm_parameters
from fp8cli.kernels.fused.normalizing import Statistics


@dataclass(frozen=True)
class Residual(Unit):
    """From the branch and the stream to stream + multiplier * norm(branch)."""

    label = "residual add"

    width: int
    multiplier: float

    @classmethod
    def find(cls, graph: Graph) -> None:
        for op in graph.ops:
            is_pair = len(set(op.inputs)) == 2 and len(op.outputs) == 1 and graph.is_free(op)
            if not is_pair or {graph.shape(n) for n in (*op.inputs, *op.outputs)} != {graph.shape(0)}:
                continue
            stream, branch = sorted(op.inputs)  # The stream is the older one.
            unit, starts = cls(None, graph.tensor(0).shape[-1], 1.0), []
            for number in graph.lineage(branch):
                starts.append((number, unit))
                if unit.norm or not (producer := graph.producer.get(number)):
                    break
                norm = graph.norm_before(number)
                # A dropout's float is no multiplier. If its probability is 0, it changes nothing.
                factor = producer.floats[0] if len(producer.floats) == 1 and producer.floats[0] else 1.0
                unit = cls(norm and norm.function, unit.width, unit.multiplier * factor)
            starts = [(x, unit) for x, unit in starts[::-1] if graph.shape(x) == graph.shape(0) and x != stream]
            any(graph.claim(unit, [x, stream], op.outputs) for x, unit in starts)

    def formula(self, modules: Modules, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return [inputs[1] + self.normed(modules, inputs[0]) * self.multiplier]

    def bind(self, call: UnitCall, modules: Modules) -> Kernel:
        parameters = norm_parameters(call, modules, self.norm)

        def kernel(branch: torch.Tensor, stream: torch.Tensor) -> Sequence[torch.Tensor]:
            stream = call.streams.pop(id(stream), stream)
            if self.norm is None:
                return [torch.add(stream, branch, alpha=self.multiplier)]
            require(branch.shape == stream.shape, "its input is unusual")
            rows, residual = (as_rows(call, x, self.width) for x in (branch, stream))
            out = _NormAdd.apply(rows, *parameters, residual, call.kernels.norm, self.norm, self.multiplier)
            # Gemma 4 scales this in place, for which autograd would copy a view in both passes.
            return [torch.ops.aten._unsafe_view(out, stream.shape)]

        return kernel

    def can_be_exact(self, ops: Sequence[Op]) -> bool:
        return self.norm is None and self.multiplier == 1 and can_repeat(ops)

    def cost(self, training: Training) -> Cost:
        if self.norm:
            return Cost(6 * self.width, 6 * self.width, 2 * self.width, 2 * self.width, 5)
        return Cost(6 * self.width, 6 * self.width * (self.multiplier != 1), 0, 0, 1)


@dataclass(frozen=True)
class LoneNorm(Unit):
    """A norm that no other unit has taken, such as the one before a mixture of experts."""

    label = "norm"

    elements: int  # for each token; a norm of each head has several rows

    @classmethod
    def find(cls, graph: Graph) -> None:
        for op in graph.calls(NormInfo):
            elements = graph.tensor(op.inputs[0]).numel() // graph.tensor(0).shape[:2].numel()
            graph.claim(cls(op.function, elements), op.inputs, op.outputs)

    def formula(self, modules: Modules, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return [self.normed(modules, inputs[0]).contiguous()]

    def bind(self, call: UnitCall, modules: Modules) -> Kernel:
        return functools.partial(self._kernel, call, norm_parameters(call, modules, self.norm))

    def _kernel(self, call: UnitCall, parameters: Sequence[Any], x: torch.Tensor) -> Sequence[torch.Tensor]:
        assert self.norm
        out = _NormAdd.apply(as_rows(call, x, self.norm.width), *parameters, None, call.kernels.norm, self.norm, 1.0)
        return [out.view(x.shape)]

    def cost(self, training: Training) -> Cost:
        return Cost(4 * self.elements, 12 * self.elements, 2 * self.elements, 2 * self.elements, 5)


class _NormAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,  # [T, H]
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,  # [T, H]
        kernels: Any,
        info: NormInfo,
        multiplier: float,
    ) -> torch.Tensor:
        out, statistics = kernels.norm_add(x, Input(x, weight, bias).norm(info), residual, multiplier)
        ctx.save_for_backward(x, weight, bias, *statistics)
        ctx.options = kernels, info, multiplier
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        saved, (kernels, info, multiplier) = ctx.saved_tensors, ctx.options
        given, statistics, trains = Input(*saved[:3]), Statistics(*saved[3:]), any(ctx.needs_input_grad[1:3])
        with torch.cuda.device_of(gradient):
            (amax,) = zero_amaxes(gradient, 1)
            arguments = (given.x, statistics, given.norm(info), amax, trains, multiplier)
            gradients = kernels.norm_backward(gradient.contiguous(), None, *arguments)
        note_amax(gradients.x, amax)
        return *gradients, gradient if ctx.needs_input_grad[3] else None, None, None, None
