"""A block before its attention, and after it. T tokens, H the model's width, I the MLP's.

Norms and SwiGLU write float8 directly. No float8 copy is saved: the backward pass makes each transposed operand
from what it needs anyway, which is the norms' inputs, attention's output, gate and up.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fp8cli.fusion.projection import (
    BlockCall,
    Projection,
    Trace,
    announce,
    cast_gradient,
    input_gradient,
    project,
    project_backward,
    side_gradients,
    with_weight_gradients,
    zero_amaxes,
)
from fp8cli.kernels.fused.rotary import Rotation

_FIELDS = len(Projection._fields)


def _take(values: Iterator[Any], kind: Any) -> Any:
    return kind(*itertools.islice(values, len(kind._fields)))


def _projections(values: tuple[Any, ...], count: int) -> list[Projection]:
    """Those at the end of a function's arguments."""
    last = iter(values[-count * _FIELDS :])
    return [_take(last, Projection) for _ in range(count)]


class BeforeAttention(torch.autograd.Function):
    """x [T, H] to query, key and value. x comes out again, so that one kernel can add up its two gradients."""

    @staticmethod
    def forward(ctx: Any, call: BlockCall, x: torch.Tensor, norm_weight: torch.Tensor, *rest: Any) -> Any:
        rotation, qkv_layer = Rotation(*rest[:-_FIELDS]), Projection(*rest[-_FIELDS:])
        announce(call, x)
        x_amax, weight_amax = zero_amaxes(x, 2)
        how = call.input_cast(x_amax, qkv_layer)
        normed = call.kernels.norm.norm_cast(x, None, norm_weight, call.epsilons[0], how)
        qkv, trace = project(call, qkv_layer, normed.operand, normed.plain, weight_amax)
        unnormed = None if rotation.query_norm is None else qkv
        ctx.save_for_backward(*rotation, *qkv_layer, *trace, x, norm_weight, normed.inverse_rms, x_amax, unnormed)
        ctx.call = call
        return x.view_as(x), *call.kernels.rotary.rotate(qkv, rotation, call.heads)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_residual: torch.Tensor, *grad_heads: torch.Tensor) -> Any:
        call, saved = ctx.call, iter(ctx.saved_tensors)
        rotation, layer, trace = (_take(saved, kind) for kind in (Rotation, Projection, Trace))
        x, norm_weight, inverse_rms, x_amax, unnormed = saved
        kernels, (wanted,) = call.kernels, _projections(ctx.needs_input_grad, 1)
        with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
            amax, unused = zero_amaxes(x, 2)
            gradients = [gradient.contiguous() for gradient in grad_heads]
            grad_qkv, grad_norms = kernels.rotary.rotate_backward(gradients, unnormed, rotation, call.heads, amax)
            grad_normed, grad_layer = project_backward(
                *(call, layer, wanted, trace, cast_gradient(call, grad_qkv, amax, wanted)),
                lambda: kernels.stacked.cast_transposed(
                    [x], call.backward[1].dtype, x_amax, (inverse_rms, norm_weight)
                ),
                wants_grad_input=any(ctx.needs_input_grad[1:3]),  # not the first block, under LoRA
            )
            grad_x = grad_norm = None
            if grad_normed is not None:
                inputs = (grad_normed, grad_residual.contiguous(), x, inverse_rms, norm_weight)
                grad_x, grad_norm = kernels.norm.norm_backward(*inputs, unused, ctx.needs_input_grad[2])
        return None, grad_x, grad_norm, None, None, *((None, None) if grad_norms is None else grad_norms), *grad_layer


class AfterAttention(torch.autograd.Function):
    """From attention's output and the residual x to the block's output."""

    @staticmethod
    def forward(
        ctx: Any, call: BlockCall, attended: torch.Tensor, x: torch.Tensor, norm_weight: torch.Tensor, *rest: Any
    ) -> torch.Tensor:
        kernels, (out_layer, in_layer, down_layer) = call.kernels, _projections(rest, 3)
        attended_amax, x_amax, hidden_amax, *weight_amaxes = zero_amaxes(x, 6)
        how = call.input_cast(attended_amax, out_layer)._replace(plain_dtype=None)
        operand = kernels.stacked.cast_straight([attended], how)
        branch, out_trace = project(call, out_layer, operand, attended, weight_amaxes[0])

        normed = kernels.norm.norm_cast(x, branch, norm_weight, call.epsilons[1], call.input_cast(x_amax, in_layer))
        gate_up, in_trace = project(call, in_layer, normed.operand, normed.plain, weight_amaxes[1])
        operand, hidden, reach = kernels.swiglu.swiglu_cast(gate_up, call.input_cast(hidden_amax, down_layer))
        branch, down_trace = project(call, down_layer, operand, hidden, weight_amaxes[2])

        if call.recomputes_mlp:
            down_trace = down_trace._replace(lora_input=None)
        ctx.save_for_backward(
            *(*rest, *out_trace, *in_trace, *down_trace),
            *(attended, attended_amax, normed.total, norm_weight, normed.inverse_rms, x_amax),
            *(None if call.recomputes_mlp else gate_up, reach, hidden_amax),
        )
        ctx.call = call
        return normed.total + branch

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> Any:
        call, saved = ctx.call, iter(ctx.saved_tensors)
        out_layer, in_layer, down_layer = (_take(saved, Projection) for _ in range(3))
        out_trace, in_trace, down_trace = (_take(saved, Trace) for _ in range(3))
        attended, attended_amax, x, norm_weight, inverse_rms, x_amax, gate_up, reach, hidden_amax = saved
        out_wanted, in_wanted, down_wanted = _projections(ctx.needs_input_grad, 3)
        kernels, gradient_dtype, dtype = call.kernels, call.backward[0].dtype, call.backward[1].dtype
        with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
            grad_out = grad_out.contiguous()
            bound, grad_x_amax, *spare = zero_amaxes(x, 5)
            if gate_up is None:
                normed = kernels.norm.norm_cast(
                    x, None, norm_weight, call.epsilons[1], call.input_cast(spare[0], in_layer)
                )
                gate_up, _ = project(call, in_layer, normed.operand, normed.plain, spare[1])
                if down_layer.lora_a is not None:
                    _, hidden, _ = kernels.swiglu.swiglu_cast(gate_up, call.input_cast(spare[2], down_layer))
                    down_trace = down_trace._replace(lora_input=hidden)

            dy = cast_gradient(call, grad_out, None, down_wanted)
            grad_down, added = side_gradients(call, down_layer, down_wanted, down_trace, dy)
            grad_hidden = input_gradient(call, down_layer, down_trace, dy, added)
            wants_plain = in_wanted.bias or in_layer.lora_a is not None
            again = (dtype, hidden_amax) if down_wanted.trains else None
            grad_gate_up, hidden_t = kernels.swiglu.swiglu_backward(
                grad_hidden, gate_up, reach, bound, gradient_dtype, in_wanted.trains, wants_plain, again
            )
            del grad_hidden, gate_up
            if hidden_t:
                grad_down = with_weight_gradients(grad_down, call, down_layer, dy, hidden_t)
            del hidden_t, dy
            grad_normed, grad_in = project_backward(
                *(call, in_layer, in_wanted, in_trace, grad_gate_up),
                lambda: kernels.stacked.cast_transposed([x], dtype, x_amax, (inverse_rms, norm_weight)),
            )
            del grad_gate_up
            grad_x, grad_norm = kernels.norm.norm_backward(
                grad_normed, grad_out, x, inverse_rms, norm_weight, grad_x_amax, ctx.needs_input_grad[3]
            )
            grad_attended, grad_out_layer = project_backward(
                *(call, out_layer, out_wanted, out_trace, cast_gradient(call, grad_x, grad_x_amax, out_wanted)),
                lambda: kernels.stacked.cast_transposed([attended], dtype, attended_amax),
            )
        return None, grad_attended, grad_x, grad_norm, *grad_out_layer, *grad_in, *grad_down
