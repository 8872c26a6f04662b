"""The two autograd functions of a fused block, before and after attention. T is tokens, H the width, I the MLP's.

The norm and SwiGLU kernels write float8 directly. No float8 copy is saved: the backward pass casts each transposed
operand from tensors that it needs anyway, which are the norms' inputs, the attention output, and gate and up.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fp8cli.float8.observers import notify_observers
from fp8cli.fusion import projection as gemms
from fp8cli.fusion.projection import BlockCall, Projection, SavedState, project, project_backward, zero_amaxes
from fp8cli.kernels.fused.rotary import Rotation

_FIELDS = len(Projection._fields)


def _take(values: Iterator[Any], kind: Any) -> Any:
    return kind(*itertools.islice(values, len(kind._fields)))


def _projections(values: tuple[Any, ...], count: int) -> list[Projection]:
    """Rebuild the last `count` Projection tuples from an autograd function's flattened arguments."""
    last = iter(values[-count * _FIELDS :])
    return [_take(last, Projection) for _ in range(count)]


class BeforeAttention(torch.autograd.Function):
    """Norm, qkv GEMM and rotation of x [T, H]. It also returns x, so that one kernel adds up both its gradients."""

    @staticmethod
    def forward(ctx: Any, call: BlockCall, x: torch.Tensor, norm_weight: torch.Tensor, *rest: Any) -> Any:
        rotation, qkv_layer = Rotation(*rest[:-_FIELDS]), Projection(*rest[-_FIELDS:])
        for weight in call.observed:
            notify_observers(weight, x)
        x_amax, weight_amax = zero_amaxes(x, 2)
        row_cast = call.input_cast(x_amax, qkv_layer)
        normed = call.kernels.norm.norm_cast(x, None, norm_weight, call.epsilons[0], row_cast)
        qkv, state = project(call, qkv_layer, normed.operand, normed.plain, weight_amax)
        unnormed = None if rotation.query_norm is None else qkv
        ctx.save_for_backward(*rotation, *qkv_layer, *state, x, norm_weight, normed.inverse_rms, x_amax, unnormed)
        ctx.call = call
        return x.view_as(x), *call.kernels.rotary.rotate(qkv, rotation, call.heads)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_residual: torch.Tensor, *grad_heads: torch.Tensor) -> Any:
        call, saved = ctx.call, iter(ctx.saved_tensors)
        rotation, layer, state = (_take(saved, kind) for kind in (Rotation, Projection, SavedState))
        x, norm_weight, inverse_rms, x_amax, unnormed = saved
        kernels, dtype, (wanted,) = call.kernels, call.backward[1].dtype, _projections(ctx.needs_input_grad, 1)
        with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
            amax, unused = zero_amaxes(x, 2)
            gradients = [gradient.contiguous() for gradient in grad_heads]
            grad_qkv, grad_norms = kernels.rotary.rotate_backward(gradients, unnormed, rotation, call.heads, amax)
            grad_normed, grad_layer = project_backward(
                *(call, layer, wanted, state, gemms.cast_gradient(call, grad_qkv, amax, wanted)),
                lambda: kernels.stacked.cast_transposed([x], dtype, x_amax, (inverse_rms, norm_weight)),
                wants_grad_input=any(ctx.needs_input_grad[1:3]),  # False in the first block under LoRA.
            )
            grad_x = grad_norm = None
            if grad_normed is not None:
                inputs = (grad_normed, grad_residual.contiguous(), x, inverse_rms, norm_weight)
                grad_x, grad_norm = kernels.norm.norm_backward(*inputs, unused, ctx.needs_input_grad[2])
        return None, grad_x, grad_norm, None, None, *((None, None) if grad_norms is None else grad_norms), *grad_layer


class AfterAttention(torch.autograd.Function):
    """Output projection, residual add, norm and MLP: from `attended` [T, heads * D] and x [T, H] to [T, H]."""

    @staticmethod
    def forward(
        ctx: Any, call: BlockCall, attended: torch.Tensor, x: torch.Tensor, norm_weight: torch.Tensor, *rest: Any
    ) -> torch.Tensor:
        kernels, (out_layer, in_layer, down_layer) = call.kernels, _projections(rest, 3)
        attended_amax, x_amax, hidden_amax, *weight_amaxes = zero_amaxes(x, 6)
        row_cast = call.input_cast(attended_amax, out_layer)._replace(plain_dtype=None)
        operand = kernels.stacked.cast_straight([attended], row_cast)
        branch, out_state = project(call, out_layer, operand, attended, weight_amaxes[0])

        normed = kernels.norm.norm_cast(x, branch, norm_weight, call.epsilons[1], call.input_cast(x_amax, in_layer))
        gate_up, in_state = project(call, in_layer, normed.operand, normed.plain, weight_amaxes[1])
        operand, hidden, max_gain = kernels.swiglu.swiglu_cast(gate_up, call.input_cast(hidden_amax, down_layer))
        branch, down_state = project(call, down_layer, operand, hidden, weight_amaxes[2])

        if call.recomputes_mlp:
            down_state = down_state._replace(lora_input=None)
        ctx.save_for_backward(
            *(*rest, *out_state, *in_state, *down_state),
            *(attended, attended_amax, normed.total, norm_weight, normed.inverse_rms, x_amax),
            *(None if call.recomputes_mlp else gate_up, max_gain, hidden_amax),
        )
        ctx.call = call
        return normed.total + branch

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> Any:
        call, saved = ctx.call, iter(ctx.saved_tensors)
        out_layer, in_layer, down_layer = (_take(saved, Projection) for _ in range(3))
        out_state, in_state, down_state = (_take(saved, SavedState) for _ in range(3))
        attended, attended_amax, x, norm_weight, inverse_rms, x_amax, gate_up, max_gain, hidden_amax = saved
        out_wanted, in_wanted, down_wanted = _projections(ctx.needs_input_grad, 3)
        kernels, gradient_dtype, dtype = call.kernels, call.backward[0].dtype, call.backward[1].dtype
        with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
            grad_out = grad_out.contiguous()
            bound, grad_x_amax, *scratch = zero_amaxes(x, 5)
            if gate_up is None:  # Recompute gate and up [T, 2I].
                row_cast = call.input_cast(scratch[0], in_layer)
                normed = kernels.norm.norm_cast(x, None, norm_weight, call.epsilons[1], row_cast)
                gate_up, _ = project(call, in_layer, normed.operand, normed.plain, scratch[1])
                if down_layer.lora_a is not None:
                    _, hidden, _ = kernels.swiglu.swiglu_cast(gate_up, call.input_cast(scratch[2], down_layer))
                    down_state = down_state._replace(lora_input=hidden)

            dy = gemms.cast_gradient(call, grad_out, None, down_wanted)
            grad_down, lora_term = gemms.bias_lora_gradients(call, down_layer, down_wanted, down_state, dy)
            grad_hidden = gemms.input_gradient(call, down_layer, down_state, dy, lora_term)
            wants_plain = in_wanted.bias or in_layer.lora_a is not None
            hidden_cast = (dtype, hidden_amax) if down_wanted.trains else None
            grad_gate_up, hidden_t = kernels.swiglu.swiglu_backward(
                grad_hidden, gate_up, max_gain, bound, gradient_dtype, in_wanted.trains, wants_plain, hidden_cast
            )
            del grad_hidden, gate_up
            if hidden_t:
                grad_down = gemms.with_weight_gradients(grad_down, call, down_layer, dy, hidden_t)
            del hidden_t, dy
            grad_normed, grad_in = project_backward(
                *(call, in_layer, in_wanted, in_state, grad_gate_up),
                lambda: kernels.stacked.cast_transposed([x], dtype, x_amax, (inverse_rms, norm_weight)),
            )
            del grad_gate_up
            grad_x, grad_norm = kernels.norm.norm_backward(
                grad_normed, grad_out, x, inverse_rms, norm_weight, grad_x_amax, ctx.needs_input_grad[3]
            )
            grad_attended, grad_out_layer = project_backward(
                *(call, out_layer, out_wanted, out_state, gemms.cast_gradient(call, grad_x, grad_x_amax, out_wanted)),
                lambda: kernels.stacked.cast_transposed([attended], dtype, attended_amax),
            )
        return None, grad_attended, grad_x, grad_norm, *grad_out_layer, *grad_in, *grad_down
