"""The gated delta rule of hybrid models, and the convolution before it, on packed rows.

transformers' layers call both as functions of their modeling file, which `use_packed_functions` replaces. The rule's
state is reset by a decay of zero at each sample's first token. The kernels then need no list of chunks from the host,
so that a CUDA graph can hold them, and transformers' plain-torch version packs too.
"""

import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8cli.compat.linear_attention import CONVOLUTION, DELTA_RULE, delta_rule_namespaces, fla_delta_rule, reference_of
from fp8cli.compat.torch_ops import default_torch_state
from fp8cli.errors import first_line
from fp8cli.kernels.attention import conv
from fp8cli.kernels.attention.varlen import positions_in_samples
from fp8cli.kernels.dispatch import kernels_for

log = logging.getLogger(__name__)

INSTALL_FLA = "install the extra fp8cli[fla]: pip install flash-linear-attention"
# The decay is given as its logarithm, and exp(-128) is 0 in float32. -inf would make the kernels' sums NaN.
_LOG_OF_ZERO = -128.0
_MAX_RELATIVE_ERROR = 0.05  # bf16 rounding leaves about 0.01.


def has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def use_packed_functions(model: nn.Module) -> None:
    """Replace both functions for the model's linear-attention layers, and so for all others of their classes."""
    ours: dict[str, Callable[..., Any]] = {DELTA_RULE: _delta_rule, CONVOLUTION: _convolution}
    for namespace in delta_rule_namespaces(model):
        for name, function in ours.items():
            reference = reference_of(namespace[name])
            # A compiler would unroll the plain-torch rule's loops for minutes.
            namespace[name] = torch.compiler.disable(functools.partial(function, reference))
            namespace[name].__wrapped__ = reference


def _convolution(
    reference: Callable[..., torch.Tensor],
    x: torch.Tensor,  # [B, C, S]
    weight: torch.Tensor,  # [C, taps]
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    if activation not in ("silu", "swish") or options.get("dilation", 1) != 1:
        return reference(x, weight, bias, activation, **options)
    batch, channels, length = x.shape
    if cu_seq_lens_q is None:
        positions = torch.arange(length, device=x.device, dtype=torch.int32).repeat(batch)
    else:
        positions = positions_in_samples(cu_seq_lens_q, batch * length)
    out = kernels_for(conv, x).convolve(x.mT.reshape(-1, channels), weight, bias, positions)
    return out.view(batch, length, channels).mT


def _delta_rule(
    reference: Callable[..., Any],
    query: torch.Tensor,  # [B, S, heads, K], as is key
    key: torch.Tensor,
    value: torch.Tensor,  # [B, S, heads, V]
    g: torch.Tensor,  # [B, S, heads], the logarithm of the state's decay
    beta: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    **options: Any,
) -> Any:
    if cu_seqlens is not None:
        is_first = positions_in_samples(cu_seqlens, g.shape[0] * g.shape[1]) == 0
        g = g.masked_fill(is_first.view(*g.shape[:2], 1), _LOG_OF_ZERO)
    known = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
    options = {name: options[name] for name in known if name in options}
    sizes = (*key.shape[2:], *value.shape[2:])
    uses_fla = query.is_cuda and query.itemsize == 2 and _fla_agrees(reference, *sizes, query.dtype)
    return (fla_delta_rule() if uses_fla else reference)(query, key, value, g=g, beta=beta, **options)


@functools.cache
def _fla_agrees(
    reference: Callable[..., Any], key_heads: int, key_size: int, heads: int, size: int, dtype: torch.dtype
) -> bool:
    """Compare flash-linear-attention's output and gradients with those of transformers' plain-torch rule."""
    device = torch.device("cuda", torch.cuda.current_device())
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(1, 200, *shape, generator=generator, device=device, dtype=dtype)

    def results(rule: Callable[..., Any]) -> list[torch.Tensor]:
        out, _ = rule(*inputs[:3], g=inputs[3], beta=inputs[4], use_qk_l2norm_in_kernel=True)
        return [x.float() for x in (out, *torch.autograd.grad(out, inputs, dy))]

    reason: str | None = INSTALL_FLA
    try:
        with default_torch_state(device):
            g = -random(heads).float().abs() / 16
            g[:, [0, 70, 71, 128]] = _LOG_OF_ZERO
            tensors = random(key_heads, key_size), random(key_heads, key_size), random(heads, size)
            inputs, dy = [x.requires_grad_() for x in (*tensors, g, random(heads).sigmoid())], random(heads, size)
            if has_fla():
                pairs = zip(results(fla_delta_rule()), results(reference), strict=True)
                error = torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max().item()
                reason = None if error <= _MAX_RELATIVE_ERROR else f"flash-linear-attention is off by {error:.0%}"
    except Exception as failure:
        log.debug("flash-linear-attention failed", exc_info=True)
        reason = f"flash-linear-attention fails ({first_line(failure)})"
    if reason:
        log.warning("Linear attention runs eagerly in plain torch, which is several times slower: %s.", reason)
    return reason is None
