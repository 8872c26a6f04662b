"""The head and its cross-entropy as one autograd function.

Logits exist a chunk of tokens at a time. Their gradient is written at once, straight into the float8 layouts that
the backward products read; it needs no maximum, as softmax minus one-hot lies in [-1, 1].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fp8cli.float8.linear import Float8Linear
from fp8cli.float8.operands import Operand, Spec, cast_operands, is_emulated
from fp8cli.float8.products import Call, backward_products, cast_for_forward, describe_call, scaled_product
from fp8cli.kernels import cross_entropy
from fp8cli.kernels.cast import padded
from fp8cli.kernels.cross_entropy import IGNORED, gradient_limit, log_denominator
from fp8cli.kernels.dispatch import uses_triton

CHUNK_ELEMENTS = 2**28  # of logits: 512 MiB in bf16
_CHUNK_MULTIPLE = 128

_NO_FLOAT8 = Spec("", False, False, None, None, None)


def can_fuse(head: nn.Module | None) -> bool:
    """A constant scale needs e5m2's range, and one gradient must serve both backward products."""
    if type(head) is not Float8Linear:
        return type(head) is nn.Linear and "forward" not in vars(head)
    gradients = {pair and pair[0] for pair in (head.float8.grad_input, head.float8.grad_weight)}
    return gradients in ({None}, {torch.float8_e5m2}, {torch.float8_e5m2fnuz})


def head_loss(head: nn.Linear, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The summed cross-entropy of `head(hidden)` [..., V] against `targets` [...], in float32."""
    spec = head.float8 if isinstance(head, Float8Linear) else _NO_FLOAT8
    call = describe_call(hidden, head.weight, spec, weight_is_transposed=False)
    wants_grad_bias = head.bias is not None and head.bias.requires_grad and torch.is_grad_enabled()
    return _HeadLoss.apply(hidden.flatten(0, -2), head.weight, head.bias, targets.flatten(), call, wants_grad_bias)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        call: Call,
        wants_grad_bias: bool,
    ) -> torch.Tensor:
        tokens, vocabulary = x.shape[0], weight.shape[0]
        x8, w8, saved = cast_for_forward(x, weight, call)
        logits_of = _chunked_logits(x, weight, bias, x8, w8, call)
        block_sums, write_gradient = _kernels(x, call.spec)

        # The gradient of the logits: [T, Vp], and for float8 also [Vp, Tp].
        straight = transposed = None
        wants_sum_over_tokens = call.wants_grad_weight or wants_grad_bias
        if call.spec.grad_input:
            dtype = call.spec.grad_input[0]
            if call.wants_grad_input:
                straight = x.new_empty((tokens, padded(vocabulary)), dtype=dtype)
            if wants_sum_over_tokens:
                transposed = x.new_empty((padded(vocabulary), padded(tokens)), dtype=dtype)
        elif call.wants_grad_input or wants_sum_over_tokens:
            straight = x.new_empty((tokens, padded(vocabulary)), dtype=call.out_dtype)

        chunk = max(CHUNK_ELEMENTS // vocabulary // _CHUNK_MULTIPLE, 1) * _CHUNK_MULTIPLE
        losses = []
        for start in range(0, tokens, chunk):
            rows = slice(start, start + chunk)
            logits, labels = logits_of(rows)[:, :vocabulary], targets[rows]
            log_denominators = log_denominator(*block_sums(logits))
            losses.append(log_denominators - logits.gather(1, labels.clamp(min=0)[:, None])[:, 0])
            if straight is not None or transposed is not None:
                write_gradient(
                    logits,
                    log_denominators,
                    labels,
                    None if straight is None else straight[rows],
                    None if transposed is None else transposed[:, rows],
                )
            del logits  # before the next chunk is allocated
        ctx.save_for_backward(straight, transposed, *saved)
        ctx.call, ctx.tokens, ctx.wants_grad_bias = call, tokens, wants_grad_bias
        return torch.cat(losses).masked_fill(targets == IGNORED, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        straight, transposed, *saved = ctx.saved_tensors
        call, weight = ctx.call, saved[0]
        vocabulary, grad_bias = weight.shape[0], None
        if not call.spec.grad_input:
            # `upstream` scales the results, which are far smaller than the gradient of the logits.
            dy = straight[:, :vocabulary]
            if saved[1] is not None:
                saved[1] = saved[1] * upstream
            grad_input, grad_weight = backward_products(tuple(saved), call, dy, None, None)
            if ctx.wants_grad_bias:
                grad_bias = dy.sum(0, dtype=torch.float32) * upstream
            return None if grad_input is None else grad_input * upstream, grad_weight, grad_bias, None, None, None

        scale = upstream / gradient_limit(call.spec.grad_input[0])
        dy8 = (straight, scale) if call.wants_grad_input else None
        dy8_t = (transposed, scale) if call.wants_grad_weight else None
        grad_input, grad_weight = backward_products(tuple(saved), call, None, dy8, dy8_t)
        if ctx.wants_grad_bias:
            # The sum over tokens, as a product with ones: torch cannot add up float8.
            _, ones = cast_operands(weight.new_ones(ctx.tokens, 1), call.spec, None, call.spec.grad_weight[1])
            assert ones is not None
            grad_bias = scaled_product((transposed, scale), ones, call.spec, torch.float32)[:vocabulary, 0]
        return grad_input, grad_weight, grad_bias, None, None, None


def _chunked_logits(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, x8: Operand | None, w8: Operand | None, call: Call
) -> Callable[[slice], torch.Tensor]:
    """A function from a range of tokens to their logits [t, Vp]."""
    spec, dtype = call.spec, call.out_dtype
    if x8 is not None and w8 is not None:
        return lambda rows: scaled_product((x8[0][rows], x8[1]), w8, spec, dtype, bias, spec.fast_accumulation)
    x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    # An odd vocabulary would put the bf16 product, and the kernels that read it, on their slow paths.
    if extra := padded(weight.shape[0]) - weight.shape[0]:
        weight, bias = F.pad(weight, (0, 0, 0, extra)), None if bias is None else F.pad(bias, (0, extra))
    return lambda rows: F.linear(x[rows], weight, bias)


def _kernels(x: torch.Tensor, spec: Spec) -> tuple[Callable[..., Any], Callable[..., None]]:
    if uses_triton(x) and not is_emulated(x, spec):
        from fp8cli.kernels import cross_entropy_triton

        return cross_entropy_triton.block_sums, cross_entropy_triton.write_gradient
    return cross_entropy.block_sums_twin, cross_entropy.write_gradient_twin
