"""The three products of a linear layer, each in float8 or not as its spec says.

T tokens, I in_features, O out_features; a `p` marks a size padded with zeros to the multiple. Scaled-mm wants the
contracted dimension contiguous in both operands, so every tensor is needed once straight and once transposed:

    forward      X  [T, Ip] . W  [Op, Ip]
    grad_input   dY [T, Op] . Wt [Ip, Op]
    grad_weight  dYt [O, Tp] . Xt [Ip, Tp]      dY comes first in both, as only the first may be e5m2 everywhere
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8cli.float8.emulation import emulated_scaled_mm, emulated_scaled_mm_op
from fp8cli.float8.operands import Operand, Spec, cast_operands, is_emulated


class Call(NamedTuple):
    """What one call of a layer involves, beyond its tensors."""

    spec: Spec
    weight_is_transposed: bool  # stored [I, O], as Conv1D's is
    input_dtype: torch.dtype
    out_dtype: torch.dtype
    wants_grad_input: bool
    wants_grad_weight: bool

    def dtypes(self, operand: int) -> tuple[torch.dtype | None, torch.dtype | None, torch.dtype | None]:
        """That operand's dtype in each of the three products; None where it is bf16 or will not run."""
        spec = self.spec
        return (
            spec.forward[operand] if spec.forward else None,
            spec.grad_input[operand] if spec.grad_input and self.wants_grad_input else None,
            spec.grad_weight[operand] if spec.grad_weight and self.wants_grad_weight else None,
        )


def describe_call(x: torch.Tensor, weight: torch.Tensor, spec: Spec, weight_is_transposed: bool) -> Call:
    device, out_dtype = x.device.type, x.dtype
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        out_dtype = torch.get_autocast_dtype(device)
    elif x.dtype != weight.dtype:
        raise RuntimeError(f"input and weight must have the same dtype, but got {x.dtype} and {weight.dtype}")
    # Padding would hide a small mismatch.
    if x.shape[-1] != weight.shape[0 if weight_is_transposed else 1]:
        raise RuntimeError(f"input {tuple(x.shape)} and weight {tuple(weight.shape)} cannot be multiplied")
    wanted = torch.is_grad_enabled()
    return Call(
        spec, weight_is_transposed, x.dtype, out_dtype, wanted and x.requires_grad, wanted and weight.requires_grad
    )


def scaled_product(
    a: Operand,
    b: Operand,
    spec: Spec,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    fast_accumulation: bool = False,
) -> torch.Tensor:
    """a [M, Kp] . b [Np, Kp] + bias -> [M, Np]."""
    (a_data, a_scale), (b_data, b_scale) = a, b
    if bias is not None:
        bias = bias.to(out_dtype)
        if bias.shape[0] != b_data.shape[0]:
            bias = F.pad(bias, (0, b_data.shape[0] - bias.shape[0]))
    # Scaled-mm has no float64 output, and takes a bias only with a 16-bit one.
    is_narrow = out_dtype in (torch.bfloat16, torch.float16)
    fused_bias, dtype = (bias, out_dtype) if is_narrow else (None, torch.float32)
    if is_emulated(a_data, spec):
        emulate = emulated_scaled_mm_op if torch.compiler.is_compiling() or a_data.is_meta else emulated_scaled_mm
        out = emulate(a_data, b_data.t(), a_scale, b_scale, fused_bias, dtype, spec.arch)
    else:
        out = torch._scaled_mm(
            a_data, b_data.t(), a_scale, b_scale, bias=fused_bias, out_dtype=dtype, use_fast_accum=fast_accumulation
        )
    # Never a .to() that changes nothing. Compiled by torch 2.11, an autograd function whose output is an alias of
    # one of its intermediates gets a zero gradient, with no error.
    if out.dtype != out_dtype:
        out = out.to(out_dtype)
    return out if is_narrow or bias is None else out + bias


def without_padding(out: torch.Tensor, columns: int) -> torch.Tensor:
    return out if out.shape[1] == columns else out[:, :columns].clone(memory_format=torch.contiguous_format)


def cast_for_forward(
    x: torch.Tensor, weight: torch.Tensor, call: Call
) -> tuple[Operand | None, Operand | None, list[torch.Tensor | None]]:
    """The forward product's two operands, and the tensors that `backward_products` needs saved."""
    x_forward, _, _ = call.dtypes(0)
    w_forward, w_backward, x_backward = call.dtypes(1)
    x8, x8_t = cast_operands(x, call.spec, x_forward, x_backward)
    if call.weight_is_transposed:
        w8_t, w8 = cast_operands(weight, call.spec, w_backward, w_forward, owner=weight, is_weight=True)
    else:
        w8, w8_t = cast_operands(weight, call.spec, w_forward, w_backward, owner=weight, is_weight=True)
    plain_x = x if call.wants_grad_weight and x8_t is None else None
    return x8, w8, [weight, plain_x, *(w8_t or (None, None)), *(x8_t or (None, None))]


def backward_products(
    saved: tuple[torch.Tensor, ...],
    call: Call,
    dy: torch.Tensor | None,
    dy8: Operand | None,
    dy8_t: Operand | None,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """(grad_input, grad_weight). A product runs in float8 when its layout of dY is given, and else from `dy`."""
    weight, x, w8_t, w_scale, x8_t, x_scale = saved
    matrix = weight.t() if call.weight_is_transposed else weight
    out_features, in_features = matrix.shape
    grad_input = grad_weight = None
    if dy8 is not None:
        grad_input = without_padding(scaled_product(dy8, (w8_t, w_scale), call.spec, call.input_dtype), in_features)
    elif call.wants_grad_input and dy is not None:
        grad_input = (dy @ matrix.to(dy.dtype)).to(call.input_dtype)
    if dy8_t is not None:
        first = (dy8_t[0][:out_features], dy8_t[1])
        grad_weight = without_padding(scaled_product(first, (x8_t, x_scale), call.spec, weight.dtype), in_features)
    elif call.wants_grad_weight and dy is not None:
        grad_weight = (dy.t() @ x.to(dy.dtype)).to(weight.dtype)
    if grad_weight is not None and call.weight_is_transposed:
        grad_weight = grad_weight.t()
    return grad_input, grad_weight
