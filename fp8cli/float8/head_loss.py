"""The LM head and its cross-entropy as one autograd function, over T tokens, width H and vocabulary V.

Logits exist for one chunk of tokens at a time, and the forward pass writes their gradient. With tensorwise e5m2 it is
written directly in the layouts of the backward GEMMs. It needs no amax, as softmax minus one-hot lies in [-1, 1].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fp8cli.float8 import linear_gemms
from fp8cli.float8.amax_history import remember
from fp8cli.float8.linear import Float8Linear
from fp8cli.float8.linear_gemms import LinearCall, SavedTensors, cast_for_forward, cast_weight, describe_call
from fp8cli.float8.operands import Operand, cast_operands, mean_row, rows_of
from fp8cli.float8.scaled_mm import scaled_gemm
from fp8cli.float8.spec import Spec, is_emulated
from fp8cli.float8.tiled_loss import TiledLoss
from fp8cli.hardware.archs import MULTIPLE
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.layouts import padded
from fp8cli.kernels.loss import cross_entropy
from fp8cli.kernels.loss.cross_entropy import (
    CHUNK_MULTIPLE,
    IGNORED,
    UNCHANGED,
    LogitTransform,
    blocks_shape,
    gradient_limit,
    log_denominator,
    tokens_per_chunk,
    tokens_per_gemm,
)
from fp8cli.model.token_rows import token_rows_of

_MAX_LABELLED_SHARE = 0.97  # Above this share of labelled tokens, gathering them saves nothing.

_NO_FLOAT8 = Spec("", emulated=False)


# This gets each chunk's output of the head [t, V], largest logits [t, blocks] and log-denominators [t].
Measure = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


class _HeadSettings(NamedTuple):
    call: LinearCall
    history: torch.Tensor | None
    wants_grad_bias: bool
    transform: LogitTransform
    is_per_token: bool = False  # The losses are returned one by one, and not as their sum.
    measure: Measure | None = None


def can_fuse(head: nn.Module | None) -> bool:
    """Return whether `head_loss` can replace this head, which must be a linear with a known forward."""
    return type(head) is Float8Linear or (type(head) is nn.Linear and "forward" not in vars(head))


def _constant_scale_dtype(spec: Spec) -> torch.dtype | None:
    """Return the logit gradient's dtype if a constant scale will do: tensorwise e5m2 in both backward GEMMs."""
    if spec.grad_input is None or spec.grad_input != spec.grad_weight:
        return None
    granularity, dtype, _ = spec.grad_input[0]
    return dtype if granularity == "tensor" and dtype in (torch.float8_e5m2, torch.float8_e5m2fnuz) else None


def head_loss(
    head: nn.Linear,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    labelled: int | None = None,
    transform: LogitTransform = UNCHANGED,
    tile: int | None = None,
) -> torch.Tensor:
    """Return the summed float32 cross-entropy of `transform(head(hidden))` [..., V] against `targets` [...].

    Given `labelled`, the number of targets that are not ignored, it skips most of the others without a GPU sync. With
    `tile`, the gradient of the logits exists for only that many tokens at a time.
    """
    x, targets, settings = hidden.flatten(0, -2), targets.flatten(), _settings(head, hidden, transform)
    if labelled and (count := padded(labelled, CHUNK_MULTIPLE)) <= _MAX_LABELLED_SHARE * len(targets):
        kept = (targets == IGNORED).argsort(stable=True)[:count]
        x, targets = x.index_select(0, kept), targets[kept]

    trained_tokens, deltas = token_rows_of(head) or (None, None)

    def loss_of(x: torch.Tensor, weight: torch.Tensor, bias: Any, deltas: Any, targets: torch.Tensor) -> torch.Tensor:
        extra = None if deltas is None else F.linear(x, deltas.to(x.dtype))
        return _HeadLoss.apply(x, weight, bias, extra, trained_tokens, targets, settings)

    if tile and tile < len(x) and (settings.call.wants_grad_input or settings.call.wants_grad_weight):
        return TiledLoss.apply(loss_of, tile, targets, x, head.weight, head.bias, deltas)
    return loss_of(x, head.weight, head.bias, deltas, targets)


def token_losses(
    head: nn.Linear, x: torch.Tensor, targets: torch.Tensor, transform: LogitTransform, measure: Measure | None
) -> torch.Tensor:
    """Return the cross-entropy [T] of each token of x [T, H], which the caller may weight in any way."""
    settings = _settings(head, x, transform)._replace(is_per_token=True, measure=measure)
    return _HeadLoss.apply(x, head.weight, head.bias, None, None, targets, settings)


def _settings(head: nn.Linear, x: torch.Tensor, transform: LogitTransform) -> _HeadSettings:
    spec, history = _NO_FLOAT8, None
    if isinstance(head, Float8Linear):
        spec, history = head.float8, head._float8_history_for(x)
    wants_grad_bias = head.bias is not None and head.bias.requires_grad and torch.is_grad_enabled()
    call = describe_call(x, head.weight, spec, weight_is_transposed=False)
    return _HeadSettings(call, history, wants_grad_bias, transform)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,  # [T, H]
        weight: torch.Tensor,  # [V, H]
        bias: torch.Tensor | None,
        extra: torch.Tensor | None,  # [T, K], added to the logits of the K `trained_tokens`
        trained_tokens: torch.Tensor | None,
        targets: torch.Tensor,  # [T]
        settings: _HeadSettings,
    ) -> torch.Tensor:
        call, history, wants_grad_bias, transform, is_per_token, measure = settings
        tokens, vocabulary = x.shape[0], weight.shape[0]
        dtype = _constant_scale_dtype(call.spec)
        # A float8 gradient of the logits becomes grad_input [T, H] at once, for this many tokens at a time.
        span = tokens_per_gemm(tokens, *weight.shape) if dtype else tokens
        # If only one last GEMM reads the weight in float8, cast it after the logits have been freed.
        casts_late = bool(dtype) and call.wants_grad_input and call.spec.forward is None and span == tokens
        forward_call = call._replace(wants_grad_input=False) if casts_late else call
        # A token's own weight in the loss arrives in the backward pass, and joins its row of x before that is cast.
        keeps_x = bool(dtype) and is_per_token and call.wants_grad_weight
        forward_call = forward_call._replace(wants_grad_weight=False) if keeps_x else forward_call
        x8, w8, saved = cast_for_forward(x, weight, forward_call, history)
        saved = saved._replace(x=x) if keeps_x else saved
        logits_of = _chunked_logits(x, weight, bias, x8, w8, call)
        kernels = kernels_for(cross_entropy, x, is_emulated(x, call.spec))

        # Allocate the gradient of the logits: straight [span, Vp], and in float8 also transposed [Vp, Tp].
        straight = transposed = None
        wants_sum_over_tokens = call.wants_grad_weight or wants_grad_bias
        if dtype:
            if call.wants_grad_input:
                straight = x.new_empty((span, padded(vocabulary)), dtype=dtype)
            if wants_sum_over_tokens:
                transposed = x.new_empty((padded(vocabulary), padded(tokens)), dtype=dtype)
        elif call.wants_grad_input or wants_sum_over_tokens:
            straight = x.new_empty((tokens, padded(vocabulary)), dtype=call.out_dtype)

        chunk, losses = tokens_per_chunk(vocabulary), []
        grad_inputs: list[Any] = []
        grad_extras, gradient_sums = [], []
        # The part of grad_input that centering takes out is zero, unless the logits are capped.
        restores_center = dtype and transform.softcap and call.wants_grad_input and call.spec.centers_weight
        for start in range(0, tokens, chunk):
            rows, end = slice(start, start + chunk), min(start + chunk, tokens)  # `rows` keeps the casts' padding.
            filled = (end - 1) % span + 1  # the rows of `straight` that are in use after this chunk
            logits, labels = logits_of(rows)[:, :vocabulary], targets[rows]
            if extra is not None and trained_tokens is not None:
                logits[:, trained_tokens] += extra[rows].to(logits.dtype)
            slope_sums = logits.new_empty(blocks_shape(logits), dtype=torch.float32) if restores_center else None
            max_logits, sums = kernels.block_sums(logits, transform, slope_sums)
            log_denominators = log_denominator(max_logits, sums)
            of_labels = transform(logits.gather(1, labels.clamp(min=0)[:, None])[:, 0])
            losses.append(log_denominators - of_labels)
            if measure:
                measure(logits, max_logits, log_denominators)
            if slope_sums is not None:
                mean_slope = (slope_sums * (max_logits - log_denominators[:, None]).exp()).sum(1)
                gradient_sums.append((mean_slope - transform.slope(of_labels)).masked_fill(labels == IGNORED, 0.0))
            if trained_tokens is not None:
                grad_extras.append(_gradient_of_columns(logits, trained_tokens, log_denominators, labels, transform))
            if straight is not None or transposed is not None:
                kernels.write_gradient(
                    logits,
                    log_denominators,
                    labels,
                    None if straight is None else straight[start % span : filled],
                    None if transposed is None else transposed[:, rows],
                    transform,
                )
            del logits  # Free this chunk before the next is allocated.
            if end == tokens:
                del logits_of, x8, w8
            if dtype and straight is not None and (filled == span or end == tokens):
                if casts_late:
                    _, w8_t, _ = cast_weight(weight, call, None, call.formats(1)[1], None)
                    assert w8_t
                    saved = saved._replace(w8_t=w8_t[0], w_scale=w8_t[1])
                dy8 = straight[:filled], straight.new_full((), 1 / gradient_limit(dtype), dtype=torch.float32)
                grad_inputs.append(linear_gemms.float8_backward(saved, call, filled, dy8, None)[0])
        if grad_inputs:  # The backward pass only scales this.
            straight, saved = torch.cat(grad_inputs), saved._replace(w8_t=None, w_scale=None)
            if gradient_sums:
                straight.addcmul_(torch.cat(gradient_sums)[:, None], mean_row(weight))
        ctx.save_for_backward(straight, transposed, torch.cat(grad_extras) if grad_extras else None, *saved)
        ctx.call, ctx.history, ctx.tokens, ctx.wants_grad_bias = call, history, tokens, wants_grad_bias
        ctx.logit_scale = transform.scale
        each = torch.cat(losses).masked_fill(targets == IGNORED, 0.0)
        return each if is_per_token else each.sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        straight, transposed, grad_extra, *tensors = ctx.saved_tensors
        call, saved, grad_loss = ctx.call, SavedTensors(*tensors), grad_loss * ctx.logit_scale
        spec, vocabulary, grad_bias = call.spec, saved.weight.shape[0], None
        others = None if grad_extra is None else grad_extra * grad_loss, *[None] * 3
        dtype = _constant_scale_dtype(spec)
        by_token = None
        if grad_loss.ndim:
            by_token, grad_loss = grad_loss[:, None], grad_loss.new_ones(())
            straight = None if straight is None else torch.mul(straight, by_token, out=torch.empty_like(straight))
        if dtype is None:
            # Multiply the smaller tensors by `grad_loss`, never the gradient of the logits, which is the largest.
            dy = straight[:, :vocabulary]
            if saved.x is not None:
                saved = saved._replace(x=saved.x * grad_loss)
            grad_input, grad_weight = linear_gemms.backward(saved, call, dy, ctx.history)
            if grad_input is not None:
                grad_input *= grad_loss
            if grad_weight is not None and saved.x is None:
                grad_weight *= grad_loss
            if ctx.wants_grad_bias:
                grad_bias = dy.sum(0, dtype=torch.float32) * grad_loss
            return grad_input, grad_weight, grad_bias, *others

        remember(ctx.history, (saved.x_amax, saved.w_amax, None))
        scale = grad_loss / gradient_limit(dtype)
        dy8_t = (transposed, scale) if call.wants_grad_weight else None
        grad_input = straight * grad_loss if call.wants_grad_input else None
        if by_token is not None and call.wants_grad_weight:
            _, x8_t, _ = cast_operands(saved.x * by_token, spec, None, spec.grad_weight[1], owner=saved.weight)
            assert x8_t
            saved = saved._replace(x8_t=x8_t[0], x_scale=x8_t[1])
        _, grad_weight = linear_gemms.float8_backward(saved, call, ctx.tokens, None, dy8_t)
        if ctx.wants_grad_bias:
            # Sum over tokens by a GEMM with ones, because torch cannot sum float8.
            factors = saved.weight.new_ones(ctx.tokens, 1) if by_token is None else by_token
            _, ones, _ = cast_operands(factors, spec, None, spec.grad_weight[1])
            assert ones is not None
            sums = scaled_gemm((transposed, scale), ones, spec.grad_weight, spec, vocabulary, torch.float32)
            grad_bias = sums[:, 0]
        return grad_input, grad_weight, grad_bias, *others


def _gradient_of_columns(
    logits: torch.Tensor,  # [t, V]
    columns: torch.Tensor,  # [K]
    log_denominators: torch.Tensor,
    labels: torch.Tensor,
    transform: LogitTransform,
) -> torch.Tensor:
    """Return softmax minus one-hot [t, K] in float32. As in the kernels, it has a softcap's slope, but no scale."""
    own = transform(logits[:, columns])
    gradient = (own - log_denominators[:, None]).exp() - (labels[:, None] == columns).float()
    if transform.softcap:
        gradient *= transform.slope(own)
    return gradient.masked_fill((labels == IGNORED)[:, None], 0.0)


def _chunked_logits(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    x8: Operand | None,
    w8: Operand | None,
    call: LinearCall,
) -> Callable[[slice], torch.Tensor]:
    """Return a function from a slice of t tokens to their logits [t, Vp]."""
    spec, dtype = call.spec, call.out_dtype
    if x8 is not None and w8 is not None and (formats := spec.forward):
        return lambda rows: scaled_gemm(
            rows_of(x8, formats[0], rows), w8, formats, spec, len(x[rows]), dtype, bias, spec.fast_accumulation
        )
    x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    # Pad the vocabulary, or the bf16 GEMM and the kernels that read its output would take their slow paths.
    if extra := padded(len(weight)) - len(weight):
        if bias is None:
            return lambda rows: _padded_logits(x[rows], weight, extra)
        weight, bias = F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra))
    return lambda rows: F.linear(x[rows], weight, bias)


def _padded_logits(x: torch.Tensor, weight: torch.Tensor, extra: int) -> torch.Tensor:
    """Return x @ weight.T with `extra` more columns. Only the weight's last rows are copied to pad them."""
    logits = x.new_empty((len(x), len(weight) + extra))
    torch.mm(x, weight[: extra - MULTIPLE].t(), out=logits[:, :-MULTIPLE])
    torch.mm(x, F.pad(weight[extra - MULTIPLE :], (0, 0, 0, extra)).t(), out=logits[:, -MULTIPLE:])
    return logits
