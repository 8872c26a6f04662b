"""Both projections of gated experts as one autograd function, from tokens x [T, H] to [T, H], over P sorted rows.

Tokens are cast once, not once for each of their experts, and the GEMMs gather them as they load. Of the rows, only gate
and up are saved. Tokens and their gradients are scaled by row, and weights by expert, in e4m3. The operands of the
weights' gradients have one scale each: a finer one would take another pass to measure.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from fp8cli.compat.torch_ops import define_op
from fp8cli.float8 import known_norms
from fp8cli.float8.experts.weights import StackedProjection
from fp8cli.float8.observers import notify_observers
from fp8cli.float8.operands import require_arch
from fp8cli.float8.scaled_mm import FAST_ACCUMULATION_LIMIT
from fp8cli.float8.spec import Spec, is_emulated
from fp8cli.float8.weight_cache import cached_cast
from fp8cli.hardware.archs import arch_named
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.layouts import Layouts, Operand
from fp8cli.kernels.lora import low_rank
from fp8cli.kernels.moe import gating, gemm, grouped, stacks
from fp8cli.kernels.moe.gating import amax_of_rows
from fp8cli.kernels.moe.grouped import Groups
from fp8cli.model.activations import Gate


class _Inputs(NamedTuple):
    """The function's inputs, or their gradients, or their `needs_input_grad` flags."""

    x: Any
    row_weights: Any  # float32 [P]: the routing weights
    up: StackedProjection
    down: StackedProjection  # Its bias is left to the caller.

    @classmethod
    def of(cls, values: Sequence[Any]) -> "_Inputs":
        count = len(StackedProjection._fields)
        return cls(*values[:2], StackedProjection(*values[2 : 2 + count]), StackedProjection(*values[2 + count :]))  # type: ignore[call-arg]

    def flat(self) -> list[Any]:
        return [*self[:2], *self.up, *self.down]


class _SavedProjection(NamedTuple):
    stack: Any  # float8 [E, I, O], if the weight's cast is saved
    scales: Any  # its scales [E]
    lora_hidden: Any  # [P, rank]


class _Saved(NamedTuple):
    wide: torch.Tensor  # gate and up [P, 2I]
    max_gain: torch.Tensor  # [P]
    x_amax: torch.Tensor
    hidden_amax: torch.Tensor
    hidden: Any  # float8 [P, I], for the down projection's adapters
    hidden_scale: Any
    up: _SavedProjection
    down: _SavedProjection

    @classmethod
    def of(cls, values: Sequence[Any]) -> "_Saved":
        count = len(_SavedProjection._fields)
        own, up, down = values[: -2 * count], values[-2 * count : -count], values[-count:]
        return cls(*own, _SavedProjection(*up), _SavedProjection(*down))  # type: ignore[call-arg]

    def flat(self) -> list[Any]:
        return [*self[:-2], *self.up, *self.down]


class _Pass:
    """The kernels and the settings of one call."""

    def __init__(
        self, x: torch.Tensor, groups: Groups, is_transposed: bool, saves_casts: bool, arch: str, emulated: bool
    ) -> None:
        if not emulated:
            require_arch(x, arch)
        self.groups, self.is_transposed, self.saves_casts = groups, is_transposed, saves_casts
        self.e4m3, self.e5m2 = (getattr(torch, name) for name in arch_named(arch).dtypes or ())
        modules: Sequence[ModuleType] = (gemm, gating, grouped, stacks, low_rank)
        self.gemm, self.gating, self.grouped, self.stacks, self.lora = (kernels_for(m, x, emulated) for m in modules)

    def stack(self, layer: StackedProjection, is_backward: bool) -> Operand:
        """Return the weight as the operand of the forward GEMM, [E, O, I], or of the grad_input GEMM, [E, I, O]."""
        transposes = is_backward != self.is_transposed

        def cast() -> Operand:
            if layer.frozen_scale is None:
                *copies, scales = self.stacks.cast(layer.weight, self.e4m3, Layouts(not transposes, transposes))
                return copies[transposes], scales
            data = layer.weight.view(self.e4m3)
            return self.stacks.transposed(data) if transposes else data, layer.frozen_scale.repeat(len(data))

        return cached_cast(layer.weight, ("experts", transposes), cast)

    def project(self, layer: StackedProjection, x8: Operand, gathers: bool) -> tuple[torch.Tensor, _SavedProjection]:
        """Return the output's rows, and what to save."""
        if self.saves_casts:
            *copies, scales = self.stacks.cast(layer.weight, self.e4m3, Layouts(True, True))
            stack = (copies[self.is_transposed], scales)
            saved = _SavedProjection(copies[not self.is_transposed], scales, None)
        else:
            stack, saved = self.stack(layer, is_backward=False), _SavedProjection(None, None, None)
        out = self.gemm.rows_gemm(x8, stack, self.groups, gathers, layer.bias)
        if layer.lora_a is not None:
            saved = saved._replace(lora_hidden=self.lora.shrink(x8, layer.lora_a, self.groups, gathers))
            self.lora.expand(out, saved.lora_hidden, layer.lora_b, self.groups)
        return out, saved

    def project_backward(
        self, layer: StackedProjection, saved: _SavedProjection, dy8: Operand, gathers: bool, x8: Any
    ) -> tuple[torch.Tensor, StackedProjection]:
        """Return the rows of grad_input, and the adapters' gradients. Either dy8 `gathers`, or else x8 does."""
        stack = saved[:2] if self.saves_casts else self.stack(layer, is_backward=True)
        grad_input = self.gemm.rows_gemm(dy8, stack, self.groups, gathers)
        if layer.lora_a is None:
            return grad_input, StackedProjection(None)
        grad_hidden = self.lora.shrink(dy8, layer.lora_b, self.groups, gathers)
        self.lora.expand(grad_input, grad_hidden, layer.lora_a, self.groups)
        grad_a = self.lora.outer(grad_hidden, x8, self.groups, not gathers)
        grad_b = self.lora.outer(saved.lora_hidden, dy8, self.groups, gathers)
        return grad_input, StackedProjection(None, lora_a=grad_a, lora_b=grad_b)

    def weight_gradient(self, layer: StackedProjection, dy8_t: Operand, x8_t: Operand) -> torch.Tensor:
        is_fast = len(self.groups.tokens) // len(layer.weight) <= FAST_ACCUMULATION_LIMIT
        operands = (x8_t, dy8_t) if self.is_transposed else (dy8_t, x8_t)
        out, norm = self.gemm.weights_gemm(*operands, self.groups, is_fast, known_norms.is_recording())
        gradient = out.to(layer.weight.dtype)
        if norm is not None:
            known_norms.record(layer.weight, gradient, norm)
        return gradient


def _forward(run: _Pass, inputs: _Inputs, gate: Gate) -> tuple[torch.Tensor, _Saved]:
    x, row_weights, up, down = inputs
    notify_observers(up.weight, x)
    x8 = run.gating.cast_by_row(x, run.e4m3)
    wide, saved_up = run.project(up, x8, gathers=True)
    hidden8, max_gain = run.gating.gate_cast(wide, row_weights, run.groups, gate, run.e4m3)
    rows, saved_down = run.project(down, hidden8, gathers=False)
    for_adapters: tuple[Any, Any] = (None, None) if down.lora_a is None else hidden8
    saved = _Saved(wide, max_gain, amax_of_rows(x8), amax_of_rows(hidden8), *for_adapters, saved_up, saved_down)
    return run.grouped.summed(rows, run.groups.slots, x.shape[1], x.dtype), saved


def _backward(run: _Pass, inputs: _Inputs, gate: Gate, saved: _Saved, dy: torch.Tensor, wanted: _Inputs) -> _Inputs:
    (x, row_weights, up, down), groups = inputs, run.groups
    dy8, hidden8 = run.gating.cast_by_row(dy, run.e4m3), (saved.hidden, saved.hidden_scale)
    grad_hidden, grad_down = run.project_backward(down, saved.down, dy8, True, hidden8)
    transposed = (run.e5m2, saved.hidden_amax) if wanted.up.weight or wanted.down.weight else None
    grad_wide, grad_wide_t, hidden_t, grad_row_weights = run.gating.gate_backward(
        grad_hidden, saved.wide, row_weights, groups, gate, saved.max_gain, run.e4m3, transposed
    )
    del grad_hidden
    if wanted.down.weight:
        dy8_t = run.gating.gathered_transposed(dy, groups, run.e5m2, amax_of_rows(dy8))
        grad_down = grad_down._replace(weight=run.weight_gradient(down, dy8_t, hidden_t))
        del dy8_t
    del hidden_t
    x8 = None if up.lora_a is None else run.gating.cast_by_row(x, run.e4m3)
    rows, grad_up = run.project_backward(up, saved.up, grad_wide, False, x8)
    grad_x = run.grouped.summed(rows, groups.slots, x.shape[1], x.dtype)
    del rows
    if wanted.up.weight:
        x8_t = run.gating.gathered_transposed(x, groups, run.e4m3, saved.x_amax)
        grad_up = grad_up._replace(weight=run.weight_gradient(up, grad_wide_t, x8_t))
    if wanted.up.bias:
        ones = x.new_ones((len(row_weights), 1), dtype=torch.bfloat16)
        grad_up = grad_up._replace(bias=run.lora.outer(ones, grad_wide, groups).flatten(1).to(up.bias.dtype))
    return _Inputs(grad_x, grad_row_weights, grad_up, grad_down)


def fused_experts(
    x: torch.Tensor,
    row_weights: torch.Tensor,
    layers: Sequence[StackedProjection],
    groups: Groups,
    gate: Gate,
    spec: Spec,
    is_transposed: bool,
    saves_casts: bool = False,
) -> torch.Tensor:
    """Return the weighted sum of each token's experts, without the down projection's bias.

    If it `saves_casts`, one read of a weight gives both passes' operands, and the second is held until backward.
    """
    inputs = _Inputs(x, row_weights.float(), layers[0], layers[1]._replace(bias=None))
    gate_settings = (gate.function, gate.is_interleaved, list(gate[2:]))
    settings = (*gate_settings, is_transposed, saves_casts, spec.arch, is_emulated(x, spec))
    return _FusedExperts.apply(settings, *groups, *(x if x is None else x.contiguous() for x in inputs.flat()))


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, *tensors: Any) -> torch.Tensor:
        out, *saved = torch.ops.fp8cli.experts(_packed(tensors), *settings)
        ctx.save_for_backward(*tensors, *saved)
        ctx.settings, ctx.wanted = settings, [x is not None and x.requires_grad for x in tensors[_GROUPS:]]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        results = torch.ops.fp8cli.experts_backward(_packed([dy, *ctx.saved_tensors]), ctx.wanted, *ctx.settings)
        return *[None] * (1 + _GROUPS), *(x if wants else None for x, wants in zip(results, ctx.wanted, strict=True))


# The two passes are ops, which the compiler leaves whole. An op's lists cannot hold None, so empty tensors stand in.
_GROUPS = len(Groups._fields)
_INPUTS = _GROUPS + 2 + 2 * len(StackedProjection._fields)
_SETTINGS = (
    "str function, bool is_interleaved, float[] constants, "
    "bool is_transposed, bool saves_casts, str arch, bool emulated"
)


def _packed(tensors: Sequence[Any]) -> list[torch.Tensor]:
    return [tensors[0].new_empty(0) if x is None else x for x in tensors]


def _unpacked(tensors: Sequence[torch.Tensor], settings: Sequence[Any]) -> tuple[_Pass, _Inputs, Gate, list[Any]]:
    values: list[Any] = [x.contiguous() if x.numel() else None for x in tensors]
    inputs, gate = _Inputs.of(values[_GROUPS:_INPUTS]), Gate(*settings[:2], *settings[2])
    return _Pass(inputs.x, Groups(*values[:_GROUPS]), *settings[3:]), inputs, gate, values[_INPUTS:]


def _forward_op(tensors: Sequence[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    with torch.cuda.device_of(tensors[0]), torch.autocast(tensors[0].device.type, enabled=False):
        out, saved = _forward(*_unpacked(tensors, settings)[:3])
    return _packed([out, *saved.flat()])


def _backward_op(tensors: Sequence[torch.Tensor], wanted: Sequence[bool], *settings: Any) -> list[torch.Tensor]:
    dy, (run, inputs, gate, saved) = tensors[0].contiguous(), _unpacked(tensors[1:], settings)
    with torch.cuda.device_of(dy), torch.autocast(dy.device.type, enabled=False):
        gradients = _backward(run, inputs, gate, _Saved.of(saved), dy, _Inputs.of(wanted)).flat()
    return [x if wants else dy.new_empty(0) for x, wants in zip(gradients, wanted, strict=True)]


def _empty_forward(tensors: Sequence[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    x, row_weights, up, down = _Inputs.of(tensors[_GROUPS:])
    is_transposed, saves_casts, arch = settings[3:6]
    rows, inner = row_weights.shape[0], down.weight.shape[1 if is_transposed else 2]
    e4m3, floats = getattr(torch, (arch_named(arch).dtypes or "")[0]), row_weights.new_empty

    def saved_by(layer: StackedProjection) -> _SavedProjection:
        shape = (layer.weight if is_transposed else layer.weight.mT).shape
        stack, scales = (x.new_empty(shape, dtype=e4m3), floats(shape[0])) if saves_casts else (None, None)
        lora_hidden = layer.lora_a.new_empty((rows, layer.lora_a.shape[1])) if layer.lora_a.ndim > 1 else None
        return _SavedProjection(stack, scales, lora_hidden)

    hidden, scale = (x.new_empty((rows, inner), dtype=e4m3), floats(rows, 1)) if down.lora_a.ndim > 1 else (None, None)
    wide = x.new_empty((rows, 2 * inner), dtype=torch.bfloat16)
    saved = _Saved(wide, floats(rows), floats(()), floats(()), hidden, scale, saved_by(up), saved_by(down))
    return _packed([x.new_empty(x.shape), *saved.flat()])


def _empty_backward(tensors: Sequence[torch.Tensor], wanted: Sequence[bool], *_settings: Any) -> list[torch.Tensor]:
    inputs = zip(tensors[1 + _GROUPS : 1 + _INPUTS], wanted, strict=True)
    return [x.new_empty(x.shape) if wants else tensors[0].new_empty(0) for x, wants in inputs]


define_op(f"experts(Tensor[] tensors, {_SETTINGS}) -> Tensor[]", _forward_op, _empty_forward)
define_op(f"experts_backward(Tensor[] tensors, bool[] wanted, {_SETTINGS}) -> Tensor[]", _backward_op, _empty_backward)
