"""The rotary embedding of the queries or of the keys, whole or partial, with any RMSNorm before it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fp8cli.fusion.gathering import gather_norm, require
from fp8cli.fusion.graph import Graph
from fp8cli.fusion.projection import UnitCall, note_amax, zero_amaxes
from fp8cli.fusion.structure import Modules, NormInfo
from fp8cli.fusion.tracing import Op
from fp8cli.fusion.units.base import Cost, Kernel, Training, Unit
from fp8cli.kernels.fused import rotary
from fp8cli.kernels.fused.normalizing import Norm
from fp8cli.kernels.fused.rotary import Rotation


@dataclass(frozen=True)
class Rotary(Unit):
    """From x, cos and sin to the rotated x. The tables broadcast over the heads, and perhaps over the batch."""

    label = "rotary embedding"

    heads: int
    size: int
    is_interleaved: bool
    # A tensor with heads is [B, heads, S, D] if its flag is set, and else [B, S, heads, D]. x may be [B, S, heads * D].
    takes_heads_first: bool
    gives_heads_first: bool
    has_half_tables: bool = False  # The tables hold one angle for each pair, and not one for each feature.

    @classmethod
    def find(cls, graph: Graph) -> None:
        for op in graph.ops:
            terms = [_times_table(graph, number) for number in op.inputs if graph.is_free(op)]
            if len(terms) == 2 and terms[0] and terms[1] and (layout := _layout(graph, op.outputs[0])):
                (rotated, cos), (_, sin) = terms[0], terms[1]
                # A partial rotation ends where the model joins the other features on again.
                joined = [n for x in graph.users[op.outputs[0]] if x.function is torch.cat for n in x.outputs]
                tries = itertools.product([*joined, *op.outputs], cls._candidates(graph, rotated, *layout))
                any(graph.claim(unit, [x, cos, sin], [output]) for output, (x, unit) in tries)
            elif (halves := _rotated_halves(graph, op)) and (layout := _layout(graph, op.outputs[0])):
                units = (
                    (x, replace(unit, has_half_tables=True)) for x, unit in cls._candidates(graph, halves[0], *layout)
                )
                any(graph.claim(unit, [x, *halves[1:]], op.outputs) for x, unit in units)
            elif pairs := _rotated_pairs(graph, op):
                for output in _reshaped(graph, op.outputs[0])[::-1]:
                    layout = _layout(graph, output)
                    starts = cls._candidates(graph, pairs[0], *layout) if layout else ()
                    any(graph.claim(replace(u, has_half_tables=True), [x, *pairs[1:]], [output]) for x, u in starts)

    @classmethod
    def _candidates(cls, graph: Graph, rotated: int, heads: int, heads_first: bool) -> Iterator[tuple[int, "Rotary"]]:
        """Yield each tensor before the rotation at which a unit could start, the earliest first, with its units."""
        norm: NormInfo | None = None
        starts = []
        for number in graph.lineage(rotated):
            layout, shape = _layout(graph, number), graph.tensor(number).shape
            if layout and layout[0] == heads:
                starts.append((number, norm, shape[-1], layout[1]))
            elif norm and len(shape) == 3 and shape[-1] == norm.width and norm.width % heads == 0:
                starts.append((number, norm, norm.width // heads, False))
            if norm:
                break
            if op := graph.norm_before(number):
                norm = op.function
        for (number, info, size, is_first), is_interleaved in itertools.product(starts[::-1], (False, True)):
            if info is None or not (info.is_centered or "bias" in info.parameters):
                yield number, cls(info, heads, size, is_interleaved, is_first, heads_first)

    def _flattened(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, Rotation]:
        """Return x as [T, heads, D], and the tables as [T, R] or [S, R]."""
        x = x.transpose(1, 2) if self.takes_heads_first else x
        if self.has_half_tables:
            join = torch.stack if self.is_interleaved else torch.cat
            cos, sin = (join([table, table], -1).flatten(table.ndim - 1) for table in (cos, sin))
        rows = [(count, x.shape[1]) for count in (1, x.shape[0])]
        shapes = [(b, 1, s) if self.gives_heads_first else (b, s, 1) for b, s in rows]
        fits = cos.shape == sin.shape and cos.shape[:-1] in shapes and cos.shape[-1] % 2 == 0
        require(fits and cos.shape[-1] <= self.size and x.shape[2:].numel() == self.heads * self.size, _UNUSUAL)
        tables = (table.reshape(-1, table.shape[-1]).contiguous() for table in (cos, sin))
        spans_heads = self.norm is not None and self.norm.width != self.size
        return x.reshape(-1, self.heads, self.size), Rotation(*tables, self.is_interleaved, spans_heads)  # type: ignore

    def _unflattened(self, out: torch.Tensor, x: torch.Tensor) -> Sequence[torch.Tensor]:
        out = out.view(len(x), -1, self.heads, self.size)
        return [out.transpose(1, 2) if self.gives_heads_first else out]

    def formula(self, modules: Modules, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._unflattened(
            rotary.rotate(*self._flattened(*inputs[:3]), self.norm and self.norm.of(modules)), inputs[0]
        )

    def bind(self, call: UnitCall, modules: Modules) -> Kernel:
        norm = self.norm and gather_norm(call, modules, self.norm)

        def kernel(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *_same_tables: Any) -> Sequence[torch.Tensor]:
            is_plain = all(
                type(tensor) is torch.Tensor and tensor.device == call.like.device for tensor in (x, cos, sin)
            )
            require(is_plain and x.stride(-1) == 1 and not (cos.requires_grad or sin.requires_grad), _UNUSUAL)
            flat, rotation = self._flattened(x, cos, sin)
            return self._unflattened(
                _RotaryFunction.apply(flat, norm and norm.weight, call.kernels.rotary, rotation, norm), x
            )

        return kernel

    def cost(self, training: Training) -> Cost:
        elements, has_norm = self.heads * self.size, self.norm is not None
        return Cost(
            4 * elements, (4 + 2 * has_norm) * elements, 2 * has_norm * elements, 2 * elements, 3 + 2 * has_norm
        )


_MOVES = (torch.Tensor.transpose, torch.Tensor.permute, torch.Tensor.unsqueeze)
_UNUSUAL = "its rotary embedding's input is unusual"


def _times_table(graph: Graph, number: int) -> tuple[int, int] | None:
    """Return the two inputs of the op that made a tensor, if the first has a gradient and the second has none."""
    op: Op | None = graph.producer.get(number)
    if op is None or len(op.inputs) != 2:
        return None
    table, x = sorted(op.inputs, key=lambda own: graph.tensor(own).requires_grad)
    is_table = graph.tensor(table).ndim == 4 and not graph.tensor(table).requires_grad
    return (x, table) if is_table and graph.tensor(x).requires_grad else None


def _rotated_halves(graph: Graph, op: Op) -> tuple[int, int, int] | None:
    """Return x, cos and sin, if the op joins two rotated halves of x, of which the first is a * cos - b * sin."""
    first = graph.producer.get(op.inputs[0]) if op.function is torch.cat and graph.is_free(op) else None
    terms = [_times_table(graph, number) for number in first.inputs] if first else []
    if len(terms) != 2 or not (terms[0] and terms[1]) or not (split := graph.producer.get(terms[0][0])):
        return None
    return (split.inputs[0], terms[0][1], terms[1][1]) if split.inputs else None


def _rotated_pairs(graph: Graph, op: Op) -> list[int] | None:
    """Return x and the tables, cos and sin first, if the op stacks a * cos - b * sin with b * cos + a * sin."""
    sums = [graph.producer.get(number) for number in op.inputs if op.function is torch.stack and graph.is_free(op)]
    terms = [term for each in sums if each for number in each.inputs if (term := _times_table(graph, number))]
    # A model may slice its tables anew for each term, which makes four tensors of them.
    return [terms[0][0], *dict.fromkeys(table for _, table in terms)] if len(terms) == 4 else None


def _reshaped(graph: Graph, number: int) -> list[int]:
    """Return the views of a tensor that follow it one after another, such as a flattening and a cast."""
    users = graph.users[number]
    if len(users) != 1 or len(users[0].outputs) != 1 or not graph.is_view(users[0]) or users[0].function in _MOVES:
        return []
    return [*users[0].outputs, *_reshaped(graph, users[0].outputs[0])]


def _layout(graph: Graph, number: int) -> tuple[int, bool] | None:
    """Return the number of heads of [B, heads, S, D] or [B, S, heads, D], and whether they come first."""
    shape = graph.shape(number) or ()
    kinds = [dimension[1:] for dimension in shape]
    batch, length, fixed = (True, False), (False, True), (False, False)
    if kinds == [batch, fixed, length, fixed]:
        return shape[1][0], True
    return (shape[2][0], False) if kinds == [batch, length, fixed, fixed] else None


class _RotaryFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor | None, kernels: Any, rotation: Rotation, norm: Norm | None
    ) -> torch.Tensor:
        ctx.save_for_backward(None if norm is None else x, weight, *rotation[:2])
        ctx.kernels, ctx.flags, ctx.norm = kernels, rotation[2:], norm and norm._replace(weight=None)
        return kernels.rotate(x, rotation, norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        x, weight, cos, sin = ctx.saved_tensors
        rotation, norm = Rotation(cos, sin, *ctx.flags), ctx.norm and ctx.norm._replace(weight=weight)
        with torch.cuda.device_of(gradient):
            (amax,) = zero_amaxes(gradient, 1)
            grad_x, grad_weight = ctx.kernels.rotate_backward(gradient.contiguous(), x, rotation, norm, amax)
        note_amax(grad_x, amax)
        return grad_x, grad_weight, None, None, None
