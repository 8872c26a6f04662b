"""The head and its cross-entropy as one autograd function.

Logits exist a chunk of tokens at a time. Their gradient is written at once. For tensorwise e5m2 it goes straight into
the layouts that the backward products read, and needs no maximum, as softmax minus one-hot lies in [-1, 1].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fp8cli.float8.amax_history import remember
from fp8cli.float8.linear import Float8Linear
from fp8cli.float8.linear_gemms import LinearCall, Saved, backward, cast_for_forward, describe_call, float8_backward
from fp8cli.float8.operands import Operand, cast_operands, rows_of
from fp8cli.float8.scaled_mm import scaled_gemm
from fp8cli.float8.spec import Spec, is_emulated
from fp8cli.kernels.dispatch import uses_triton
from fp8cli.kernels.layouts import padded
from fp8cli.kernels.loss import cross_entropy
from fp8cli.kernels.loss.cross_entropy import CHUNK_ELEMENTS, IGNORED, gradient_limit, log_denominator

_CHUNK_MULTIPLE = 128
_MOST_KEPT = 0.97  # of the tokens: above that, gathering them saves nothing

_NO_FLOAT8 = Spec("", emulated=False)


def can_fuse(head: nn.Module | None) -> bool:
    return type(head) is Float8Linear or (type(head) is nn.Linear and "forward" not in vars(head))


def _constant_scale_dtype(spec: Spec) -> torch.dtype | None:
    """A constant scale needs e5m2's range, and one gradient must serve both backward products."""
    if spec.grad_input is None or spec.grad_input != spec.grad_weight:
        return None
    granularity, dtype, _ = spec.grad_input[0]
    return dtype if granularity == "tensor" and dtype in (torch.float8_e5m2, torch.float8_e5m2fnuz) else None


def head_loss(
    head: nn.Linear, hidden: torch.Tensor, targets: torch.Tensor, labelled: int | None = None
) -> torch.Tensor:
    """The summed cross-entropy of `head(hidden)` [..., V] against `targets` [...], in float32.

    Told how many targets are not ignored, it leaves most of the others out, with no wait for the GPU.
    """
    spec, history = _NO_FLOAT8, None
    if isinstance(head, Float8Linear):
        spec, history = head.float8, head._float8_history_beside(hidden)
    call = describe_call(hidden, head.weight, spec, weight_is_transposed=False)
    wants_grad_bias = head.bias is not None and head.bias.requires_grad and torch.is_grad_enabled()
    x, targets = hidden.flatten(0, -2), targets.flatten()
    if labelled and (count := padded(labelled, _CHUNK_MULTIPLE)) <= _MOST_KEPT * len(targets):
        kept = (targets == IGNORED).argsort(stable=True)[:count]
        x, targets = x.index_select(0, kept), targets[kept]
    return _HeadLoss.apply(x, head.weight, head.bias, targets, history, call, wants_grad_bias)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        history: torch.Tensor | None,
        call: LinearCall,
        wants_grad_bias: bool,
    ) -> torch.Tensor:
        tokens, vocabulary = x.shape[0], weight.shape[0]
        dtype = _constant_scale_dtype(call.spec)
        # Where nothing else reads the weight in float8, its cast waits until the logits are gone.
        casts_late = bool(dtype) and call.wants_grad_input and call.spec.forward is None
        x8, w8, saved = cast_for_forward(
            x, weight, call._replace(wants_grad_input=False) if casts_late else call, history
        )
        logits_of = _chunked_logits(x, weight, bias, x8, w8, call)
        block_sums, write_gradient = _kernels(x, call.spec)

        # The gradient of the logits: [T, Vp], and for float8 also [Vp, Tp].
        straight = transposed = None
        wants_sum_over_tokens = call.wants_grad_weight or wants_grad_bias
        if dtype:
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
        del logits_of, x8, w8
        if dtype and straight is not None:
            # The input's gradient is far smaller than what makes it, so it is made now, and scaled later.
            if casts_late:
                _, w8_t, _ = cast_operands(weight, call.spec, None, call.formats(1)[1], owner=weight, is_weight=True)
                assert w8_t
                saved = saved._replace(w8_t=w8_t[0], w_scale=w8_t[1])
            scale = straight.new_full((), 1 / gradient_limit(dtype), dtype=torch.float32)
            straight, _ = float8_backward(saved, call, tokens, (straight, scale), None)
            saved = saved._replace(w8_t=None, w_scale=None)
        ctx.save_for_backward(straight, transposed, *saved)
        ctx.call, ctx.history, ctx.tokens, ctx.wants_grad_bias = call, history, tokens, wants_grad_bias
        return torch.cat(losses).masked_fill(targets == IGNORED, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        straight, transposed, *tensors = ctx.saved_tensors
        call, saved = ctx.call, Saved(*tensors)
        spec, vocabulary, grad_bias = call.spec, saved.weight.shape[0], None
        dtype = _constant_scale_dtype(spec)
        if dtype is None:
            # `upstream` scales the smallest tensors that it can: the gradient of the logits is the largest.
            dy = straight[:, :vocabulary]
            if saved.x is not None:
                saved = saved._replace(x=saved.x * upstream)
            grad_input, grad_weight = backward(saved, call, dy, ctx.history)
            if grad_input is not None:
                grad_input *= upstream
            if grad_weight is not None and saved.x is None:
                grad_weight *= upstream
            if ctx.wants_grad_bias:
                grad_bias = dy.sum(0, dtype=torch.float32) * upstream
            return grad_input, grad_weight, grad_bias, None, None, None, None

        remember(ctx.history, (saved.x_seen, saved.w_seen, None))
        scale = upstream / gradient_limit(dtype)
        dy8_t = (transposed, scale) if call.wants_grad_weight else None
        grad_input = straight * upstream if call.wants_grad_input else None
        _, grad_weight = float8_backward(saved, call, ctx.tokens, None, dy8_t)
        if ctx.wants_grad_bias:
            # The sum over tokens, as a product with ones: torch cannot add up float8.
            _, ones, _ = cast_operands(saved.weight.new_ones(ctx.tokens, 1), spec, None, spec.grad_weight[1])
            assert ones is not None
            sums = scaled_gemm((transposed, scale), ones, spec.grad_weight, spec, vocabulary, torch.float32)
            grad_bias = sums[:, 0]
        return grad_input, grad_weight, grad_bias, None, None, None, None


def _chunked_logits(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    x8: Operand | None,
    w8: Operand | None,
    call: LinearCall,
) -> Callable[[slice], torch.Tensor]:
    """A function from a range of tokens to their logits [t, Vp]."""
    spec, dtype = call.spec, call.out_dtype
    if x8 is not None and w8 is not None and (formats := spec.forward):
        return lambda rows: scaled_gemm(
            rows_of(x8, formats[0], rows), w8, formats, spec, len(x[rows]), dtype, bias, spec.fast_accumulation
        )
    x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    # An odd vocabulary would put the bf16 product, and the kernels that read it, on their slow paths.
    if extra := padded(weight.shape[0]) - weight.shape[0]:
        weight, bias = F.pad(weight, (0, 0, 0, extra)), None if bias is None else F.pad(bias, (0, extra))
    return lambda rows: F.linear(x[rows], weight, bias)


def _kernels(x: torch.Tensor, spec: Spec) -> tuple[Callable[..., Any], Callable[..., None]]:
    if uses_triton(x) and not is_emulated(x, spec):
        from fp8cli.kernels.loss import cross_entropy_triton

        return cross_entropy_triton.block_sums, cross_entropy_triton.write_gradient
    return cross_entropy.block_sums_reference, cross_entropy.write_gradient_reference
