"""An MLP with any norm before it: gated or plain, SiLU or GELU, with gate and up as two linears or as one."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fp8cli.fusion import projection
from fp8cli.fusion.gathering import gather
from fp8cli.fusion.graph import Graph
from fp8cli.fusion.projection import Projection, SavedState, UnitCall, project, zero_amaxes
from fp8cli.fusion.structure import LinearInfo, Modules
from fp8cli.fusion.tracing import Op
from fp8cli.fusion.units.base import Cost, Kernel, Training, Unit
from fp8cli.fusion.units.norm_gemm import (
    Input,
    SavedInput,
    as_kernel,
    claim_with_any_norm,
    norm_gemm,
    norm_gemm_backward,
    norm_gemm_cost,
    norm_parameters,
    saved_in_float8,
    take,
)
from fp8cli.kernels.fused.activation import FUNCTIONS, Activation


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

    def formula(self, modules: Modules, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        x = self.normed(modules, inputs[0])
        hidden = self.activation(torch.cat([modules[linear.name](x) for linear in self.first], -1))
        return [modules[self.down.name](hidden) * self.multiplier]

    def bind(self, call: UnitCall, modules: Modules) -> Kernel:
        layers = (*gather(call, modules, self.first), *gather(call, modules, [self.down]))
        parameters = (*norm_parameters(call, modules, self.norm), *layers)
        return as_kernel(_MlpFunction, call, self, parameters)

    def cost(self, training: Training) -> Cost:
        trains, has_adapters, reads_twice, recomputes = training
        width, inner = self.first[0].in_features, self.down.in_features
        cost = norm_gemm_cost(bool(self.norm), self.saves_float8 and not recomputes, width, training)
        wide = inner * (1 + self.activation.is_gated)
        forward = 2 * wide * (1 + reads_twice) + inner
        backward = 4 * inner + 3 * wide + (wide + inner) * trains + (3 + trains) * self.down.out_features
        hidden = 2 * wide + 2 * inner * has_adapters
        transient = 3 * inner + 2 * wide + inner * has_adapters + 2 * wide * recomputes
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


class _MlpFunction(torch.autograd.Function):
    """From x [T, H] to x itself, if there is a norm (see `UnitCall.streams`), and the MLP's output.

    The activation's kernel writes float8 directly, and its backward kernel recomputes the down GEMM's operand.
    """

    @staticmethod
    def forward(ctx: Any, call: UnitCall, unit: Mlp, *tensors: Any) -> Any:
        given, first, down = take(iter(tensors), Input, Projection, Projection)
        hidden_amax, down_amax, *amaxes = zero_amaxes(given.x, 4)
        (wide,), first_state, own = norm_gemm(call, unit.norm, given, first, amaxes)
        row_cast = call.input_cast(hidden_amax, down)
        operand, hidden, max_gain = call.kernels.activation.activate_cast(wide, unit.activation, row_cast)
        (out,), down_state = project(call, down, operand, hidden, down_amax, multiplier=unit.multiplier)
        if call.recomputes_mlp:
            wide, down_state = None, down_state._replace(lora_input=None)  # type: ignore[assignment]
        elif unit.saves_float8:
            given, own = saved_in_float8(call, given, own, first)
        ctx.save_for_backward(*given, *first, *down, *first_state, *own, *down_state, wide, max_gain, hidden_amax)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.unit = call._replace(streams={}), unit
        return given.x.view_as(given.x) if unit.norm else None, out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: torch.Tensor | None, grad_out: torch.Tensor | None) -> Any:
        call, unit, saved = ctx.call, ctx.unit, iter(ctx.saved_tensors)
        kinds = (Input, Projection, Projection, SavedState, SavedInput, SavedState)
        given, first, down, first_state, own, down_state = take(saved, *kinds)
        wide, max_gain, hidden_amax = saved
        input_wanted, first_wanted, down_wanted = take(iter(ctx.needs_input_grad[2:]), Input, Projection, Projection)
        if grad_out is None:  # Only the residual stream was used.
            return None, None, grad_stream, *[None] * (len(ctx.needs_input_grad) - 3)
        activation = call.kernels.activation
        with torch.cuda.device_of(grad_out), torch.autocast(grad_out.device.type, enabled=False):
            bound, *scratch = zero_amaxes(grad_out, 4)
            if wide is None:
                (wide,), _, _ = norm_gemm(call, unit.norm, given, first, scratch)
                if down.lora_a is not None:
                    _, hidden, _ = activation.activate_cast(wide, unit.activation, call.input_cast(scratch[2], down))
                    down_state = down_state._replace(lora_input=hidden)

            dy = projection.cast_gradient(call, [grad_out], down, down_wanted, unit.multiplier)
            grad_down, lora_term = projection.bias_lora_gradients(call, down, down_wanted, down_state, dy)
            grad_hidden = projection.input_gradient(call, down, down_state, dy, lora_term)
            copies = (first_wanted.trains, first_wanted.bias or first.lora_a is not None)
            hidden_cast = (call.backward[1].dtype, hidden_amax) if down_wanted.trains else None
            grad_wide, hidden_t = activation.activate_backward(
                grad_hidden, wide, unit.activation, max_gain, bound, call.backward[0].dtype, *copies, hidden_cast
            )
            del grad_hidden, wide
            if hidden_t:
                grad_down = projection.with_weight_gradients(grad_down, call, down, dy, hidden_t)
            del hidden_t, dy
            state, wanted = (given, first, first_state, own), (input_wanted, first_wanted)
            grad_input, grad_first = norm_gemm_backward(call, unit.norm, state, wanted, grad_wide, grad_stream)
        return None, None, *grad_input, *grad_first, *grad_down
