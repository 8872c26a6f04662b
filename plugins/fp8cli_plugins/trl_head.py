"""Runs TRL's chunked log-probabilities, which read the head's weight, through the float8 head. Imports torch."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

import fp8cli


class Arguments(NamedTuple):
    """The arguments of TRL's autograd function, over T tokens."""

    hidden: torch.Tensor  # [T, H]
    weight: torch.Tensor
    bias: torch.Tensor | None
    targets: torch.Tensor  # [T]
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: torch.Tensor | None
    score_ids: torch.Tensor | None
    vocab_size: int | None


@torch.compiler.disable
def log_probs(
    context: fp8cli.PluginContext, heads: Iterable[nn.Module], original: Callable[..., Any], function: Any, *args: Any
) -> Any:
    """Return what `function.apply(*args)` does."""
    own = functools.partial(original, function)
    # A reference model's scores come from TRL's code, and so do the policy's unless they need a gradient.
    converted = [head for head in heads if isinstance(head, fp8cli.Float8Layer)] if torch.is_grad_enabled() else []
    if not converted or not args[0].numel():
        return own(*args)
    head: Any = next((head for head in converted if head.weight is args[1]), None)
    if reason := _why_not(head, function, args):
        context.note(f"TRL computes the head in high precision: {reason}.")
        return own(*args)
    call = Arguments(*args)
    scale, softcap = (x and x / call.temperature for x in (call.logit_scale, call.final_logit_softcapping))
    wanted = set(call.outputs) - {"log_probs"}
    scores: Any = fp8cli.token_scores(
        head, call.hidden, call.targets, scale=scale or 0.0, softcap=softcap, with_metrics=bool(wanted)
    )
    return (
        scores.log_probs,
        _Entropy.apply(own, scores.entropy, *args) if "entropy" in wanted else None,
        scores.squared_probs.log() if "log_sum_sq_probs" in wanted else None,
        scores.mean_logit if "mean_logits" in wanted else None,
        scores.argmax == call.targets if "is_top1" in wanted else None,
        None,
    )


def _why_not(head: Any, function: Any, args: tuple[Any, ...]) -> str | None:
    code = function.forward.__code__
    if code.co_varnames[1 : code.co_argcount] != Arguments._fields or len(args) != len(Arguments._fields):
        return "this version of its function is not known"
    call = Arguments(*args)
    if head is None or hasattr(call.weight, "ds_id"):
        return "its weight is sharded"
    if call.support_ids is not None or call.score_ids is not None or call.vocab_size not in (None, len(call.weight)):
        return "it scores only a part of the vocabulary"
    if call.bias is not None:  # A reference model's scores come from TRL, which rounds the logits twice.
        return "it has a bias"
    if call.hidden.dtype != call.weight.dtype and not torch.is_autocast_enabled(call.hidden.device.type):
        return "it is asked for another dtype"
    return None


class _Entropy(torch.autograd.Function):
    """Most trainers only log the entropy. If a loss does use it, TRL's own function gives its gradient."""

    @staticmethod
    def forward(ctx: Any, own: Callable[..., Any], entropy: torch.Tensor, *args: Any) -> torch.Tensor:
        device = entropy.device.type
        ctx.autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.own, ctx.others = own, args[3:]
        ctx.save_for_backward(*args[:3])
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:5], strict=True)
        leaves = [None if x is None else x.detach().requires_grad_(is_wanted) for x, is_wanted in pairs]
        with torch.enable_grad(), ctx.autocast:
            entropy = ctx.own(*leaves, *ctx.others)[1]
        entropy.backward(gradient)
        return None, None, *(None if x is None else x.grad for x in leaves), *[None] * len(ctx.others)
