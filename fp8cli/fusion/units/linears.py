"""Up to three linears that read one tensor, such as q, k and v, with one cast of it and any norm before them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.autograd.function import once_differentiable

from fp8cli.fusion.gathering import gather
from fp8cli.fusion.graph import Graph
from fp8cli.fusion.projection import Projection, SavedState, UnitCall, cast_gradient, zero_amaxes
from fp8cli.fusion.structure import LinearInfo, Modules
from fp8cli.fusion.tracing import Op
from fp8cli.fusion.units.base import Cost, Kernel, Training, Unit
from fp8cli.fusion.units.exact import ExactOutputs, can_repeat, notify_of_gemms, own_projections
from fp8cli.fusion.units.norm_gemm import (
    Input,
    SavedInput,
    SaveFirst,
    as_kernel,
    claim_with_any_norm,
    norm_gemm,
    norm_gemm_backward,
    norm_gemm_cost,
    norm_parameters,
    restored,
    save,
    saved_in_float8,
    take,
)
from fp8cli.hardware.archs import MULTIPLE

_MOST_LINEARS = 3


@dataclass(frozen=True)
class Linears(Unit):
    label = "linears"

    linears: tuple[LinearInfo, ...]
    sections: tuple[int, ...]  # the widths of the outputs; a merged qkv linear has three
    # Outputs that only other units read are views of one GEMM's output. Each other one gets a GEMM of its own in the
    # forward pass: as a view, a value that attention saves would keep the query and key alive too.
    is_apart: tuple[bool, ...] = ()
    multiplier: float = 1.0  # of the output, as in Granite's branches
    saves_float8: bool = False  # The input is the residual stream itself, which nothing else saves.

    @classmethod
    def find(cls, graph: Graph) -> None:
        groups = defaultdict(list)
        for op in graph.calls(LinearInfo):
            groups[op.inputs[0], op.function.has_bias].append(op)
        for (x, _), ops in groups.items():
            # Of more than three, the narrowest are gates with a value for each head. They are left to the plan.
            widths = sorted((op.function.out_features for op in ops), reverse=True)
            ops = [op for op in ops if op.function.out_features > max(widths[_MOST_LINEARS:], default=0)]
            if not cls._claim(graph, x, ops):
                for op in ops if len(ops) > 1 else ():
                    cls._claim(graph, x, [op])

    @classmethod
    def _claim(cls, graph: Graph, x: int, ops: list[Op]) -> bool:
        for outputs, multiplier in _endings(graph, ops):
            sections = tuple(graph.tensor(number).shape[-1] for number in outputs)
            if len(outputs) > 1 and graph.mutated & set(outputs):  # Autograd forbids writing to these views.
                continue
            unit = cls(None, tuple(op.function for op in ops), sections, multiplier=multiplier)
            if claim_with_any_norm(graph, unit, x, outputs):
                return True
        return False

    @property
    def gemms(self) -> Sequence[Sequence[LinearInfo]]:
        return (self.linears,)

    def for_readers(self, is_read_by_model: tuple[bool, ...]) -> Self:
        return replace(self, is_apart=is_read_by_model)

    @functools.cached_property
    def runs(self) -> list[list[int]]:
        """The widths of the sections that each forward GEMM writes."""
        pairs = itertools.zip_longest(self.sections, self.is_apart)
        groups = itertools.groupby(enumerate(pairs), lambda item: item[0] if item[1][1] else None)
        return [[width for _, (width, _) in group] for _, group in groups]

    def split(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Cut the forward GEMMs' outputs into the sections."""
        pairs = zip(outputs, self.runs, strict=True)
        return [x for out, widths in pairs for x in (out.split_with_sizes(widths, -1) if len(widths) > 1 else [out])]

    def formula(self, modules: Modules, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        x = self.normed(modules, inputs[0])
        joined = torch.cat([modules[linear.name](x) for linear in self.linears], -1) * self.multiplier
        return self.split([out.contiguous() for out in joined.split(list(map(sum, self.runs)), -1)])

    def bind(self, call: UnitCall, modules: Modules) -> Kernel:
        parameters = (*norm_parameters(call, modules, self.norm), *gather(call, modules, self.linears))
        function = functools.partial(_run_exactly, modules) if call.is_exact else _LinearsFunction.apply
        return as_kernel(function, call, self, parameters)

    def can_be_exact(self, ops: Sequence[Op]) -> bool:
        return can_repeat(ops)

    def cost(self, training: Training) -> Cost:
        cost = norm_gemm_cost(bool(self.norm), self.saves_float8, self.linears[0].in_features, training)
        outputs = sum(self.sections)
        # The output's gradient is cast, and measured first unless it comes from a norm or a rotary embedding.
        measured = sum(itertools.compress(self.sections, self.is_apart))
        backward = cost.backward + (3 + training.trains_weights) * outputs + 2 * measured
        return cost._replace(backward=backward, transient=cost.transient + 4 * outputs)


def _endings(graph: Graph, ops: list[Op]) -> Iterator[tuple[list[int], float]]:
    """Yield the outputs that a unit of these linears could have, the latest first, with their multiplier."""
    whole, slices = [op.outputs[0] for op in ops], [number for op in ops for number in _slices(graph, op)]
    if slices != whole:
        yield slices, 1.0
    if len(ops) == 1:
        yield from (([number], multiplier) for number, multiplier in graph.endings(whole[0]))
    elif ops:
        yield whole, 1.0


def _slices(graph: Graph, op: Op) -> list[int]:
    """Return the ranges of columns into which the model cuts a linear's output, in order, or else that output."""
    (whole,) = op.outputs
    parts = [number for user in graph.users[whole] for number in user.outputs]
    tensors = {number: graph.tensor(number) for number in parts}
    widths = [x.shape[-1] for x in tensors.values() if x.shape[:-1] == graph.tensor(whole).shape[:-1]]
    is_cut = len(widths) == len(parts) and sum(widths) == op.function.out_features
    if len(parts) > 1 and is_cut and all(width and width % MULTIPLE == 0 for width in widths):
        return sorted(parts, key=lambda number: int(tensors[number].storage_offset()))
    return [whole]


class _LinearsFunction(torch.autograd.Function):
    """From x [T, I] to x itself, if there is a norm (see `UnitCall.streams`), and the sections [T, width]."""

    @staticmethod
    def forward(ctx: Any, call: UnitCall, unit: Linears, *tensors: Any) -> Any:
        given, layer = take(iter(tensors), Input, Projection)
        widths = list(map(sum, unit.runs))
        outputs, state, own = norm_gemm(call, unit.norm, given, layer, zero_amaxes(given.x, 2), widths, unit.multiplier)
        if unit.saves_float8:
            given, own = saved_in_float8(call, given, own, layer)
        save(ctx, *given, *layer, *state, *own)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.unit, ctx.tokens = call._replace(streams={}), unit, len(outputs[0])
        return given.x.view_as(given.x) if unit.norm else None, *unit.split(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: torch.Tensor | None, *gradients: torch.Tensor | None) -> Any:
        call, unit = ctx.call, ctx.unit
        saved: Any = take(restored(ctx), Input, Projection, SavedState, SavedInput)
        wanted: Any = take(iter(ctx.needs_input_grad[2:]), Input, Projection)
        with torch.cuda.device_of(call.like), torch.autocast(call.like.device.type, enabled=False):
            return None, None, *_backward(call, unit, saved, wanted, grad_stream, gradients, ctx.tokens)


def _backward(
    call: UnitCall, unit: Linears, saved: Any, wanted: Any, grad_stream: Any, gradients: Sequence[Any], tokens: int
) -> list[Any]:
    parts = [
        call.like.new_zeros((tokens, width), dtype=call.dtype) if part is None else part
        for part, width in zip(gradients, unit.sections, strict=True)
    ]
    dy = cast_gradient(call, parts, saved[1], wanted[1], saved[2], unit.multiplier)
    grad_input, grad_layer = norm_gemm_backward(call, unit.norm, saved, wanted, dy, grad_stream)
    return [*grad_input, *grad_layer]


def _run_exactly(modules: Modules, call: UnitCall, unit: Linears, *values: Any) -> Any:
    """Return what `_LinearsFunction` does, from the model's own modules. `exact` explains why."""

    def outputs() -> list[torch.Tensor]:
        sections, widths = list[torch.Tensor](), list(unit.sections)
        for out in own_projections(unit, modules, values[0]):
            count = list(itertools.accumulate(widths)).index(out.shape[1]) + 1
            out = out if unit.multiplier == 1 else out * unit.multiplier
            sections += out.split_with_sizes(widths[:count], -1) if count > 1 else [out]
            del widths[:count]
        return sections

    return ExactOutputs.apply(call, unit, outputs, _exact_backward, SaveFirst.apply(*values), *values)


def _exact_backward(
    call: UnitCall, unit: Linears, saved: Iterator[Any], needs: Sequence[bool], grad_stream: Any, gradients: Any
) -> list[Any]:
    """Measure what a fused forward pass would have recorded, and then run the usual backward pass."""
    (given, layer), wanted = take(saved, Input, Projection), take(iter(needs), Input, Projection)
    _, state, own = norm_gemm(call, unit.norm, given, layer, zero_amaxes(given.x, 2))
    notify_of_gemms(layer, wanted[1], any(wanted[0]), given.x)
    return _backward(call, unit, (given, layer, state, own), wanted, grad_stream, gradients, len(given.x))
