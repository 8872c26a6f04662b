"""Checks that a module computes the formula that fusion implements, in float32 on the CPU, with random weights.

Names prove nothing. Granite scales its residuals, Gemma adds one to its norm weights, OLMo clips, Helium rotates
neighbouring pairs, and SmolLM3 leaves some layers unrotated, all in blocks whose submodules have Llama's names.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fp8cli.errors import first_line
from fp8cli.float8.probe import isolated_torch_state
from fp8cli.fusion.cloning import clone_with_random_weights, dummy_attention, random_like
from fp8cli.fusion.structure import CACHE_NAMES, CallConvention, Parts, epsilon_of, is_llama_like, is_norm, parts_of
from fp8cli.kernels.fused.rotary import rotate_half

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_RANK, _TOKENS = 4, 3
# Each pair scales the input and the linears' outputs: small enough for epsilon to matter, ordinary, and past any clip.
_MAGNITUDES = ((1e-3, 1e-1), (1.0, 1.0), (1.0, 1e3))
_TOLERANCE = 1e-4


class _LowRankLinear(nn.Module):
    def __init__(self, size: float, like: nn.Linear, seed: int) -> None:
        super().__init__()
        self.size = size
        self.down, self.up = _factors(like.in_features, like.out_features, seed)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.down @ self.up * self.size


@functools.lru_cache(maxsize=16)
def _factors(inputs: int, outputs: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    return _random(inputs, _RANK, seed=seed) / inputs**0.5, _random(_RANK, outputs, seed=seed + 10) / _RANK**0.5


def _random(*shape: int, seed: int) -> torch.Tensor:
    return random_like(shape, _CPU, torch.float32, seed)


class _DummyCache:
    def update(self, key: torch.Tensor, value: torch.Tensor, layer: int, kwargs: Any = None) -> tuple[Any, Any]:
        self.got_kwargs = kwargs is not None
        return key * (2 + layer), -value


def rms_normed(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight, epsilon_of(norm))


def _formula(parts: Parts, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Compute a Llama block on x [B, S, H] in plain torch, with the dummy attention and KV cache."""
    q, k, v, o, gate, up, down = parts.linears
    attention, normed = parts.attention, rms_normed(parts.norms[0], x)
    query, key, value = (
        rms_normed(norm, linear(normed).unflatten(-1, (-1, attention.head_dim))).transpose(1, 2)
        for linear, norm in zip((q, k, v), (*parts.norms[2:], None), strict=True)
    )
    query, key = (heads * cos[:, None] + rotate_half(heads) * sin[:, None] for heads in (query, key))
    key, value = _DummyCache().update(key, value, attention.layer_idx)
    x = x + o(dummy_attention(attention, query, key, value, None)[0].flatten(2))
    normed = rms_normed(parts.norms[1], x)
    return x + down(F.silu(gate(normed)) * up(normed))


def _agree(actual: Any, expected: torch.Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def _run_check(check: Callable[[], Any], module: nn.Module) -> Any:
    try:
        with isolated_torch_state(_CPU), torch.no_grad(), torch.random.fork_rng(devices=[]):
            return check()
    except Exception as error:
        log.debug("%s cannot be fused: %s", type(module).__name__, first_line(error))
        return None


def call_convention_of(block: nn.Module) -> CallConvention | None:
    """Return how the block calls attention and its KV cache, or None if the block cannot be fused."""
    return _run_check(lambda: _call_convention_of(block), block) if is_llama_like(block) else None


def _call_convention_of(block: nn.Module) -> CallConvention | None:
    passed = {
        "attention_mask": torch.zeros(1, 1, _TOKENS, _TOKENS, device=_CPU),
        "position_ids": torch.arange(_TOKENS, device=_CPU)[None] * 10**6,
        "use_cache": True,
        "cu_seq_lens_q": object(),
    }
    for input_size, output_size in _MAGNITUDES:
        clone = clone_with_random_weights(block, functools.partial(_LowRankLinear, output_size), _CPU, torch.float32)
        parts = parts_of(clone)
        assert parts
        x = _random(1, _TOKENS, len(parts.norms[0].weight), seed=20) * input_size
        angles = tuple(_random(2, 1, _TOKENS, parts.attention.head_dim, seed=21))
        cache = _DummyCache()
        cache_name = next(x for x in CACHE_NAMES if x in inspect.signature(clone.forward).parameters)
        actual = clone.forward(x.clone(), position_embeddings=angles, **{cache_name: cache}, **passed)
        received = parts.attention.received
        if not _agree(actual, _formula(parts, x, *angles)):
            return None
    assert parts
    usual = {"dropout": parts.attention.attention_dropout, "scaling": parts.attention.scaling}
    if any(received.pop(name) is not value for name, value in (passed | usual).items()):
        return None
    is_constant = all(isinstance(value, int | float | None) for value in received.values())
    return CallConvention(received, cache_name, cache.got_kwargs) if is_constant else None


def is_rms_norm(module: nn.Module) -> bool:
    """Return whether the module computes a plain RMSNorm, by running a clone of it."""

    def check() -> bool:
        clone: Any = clone_with_random_weights(module, lambda linear, _: linear, _CPU, torch.float32)
        inputs = [_random(1, _TOKENS, len(clone.weight), seed=20) * size for size in (1e-3, 1e3)]
        return all(_agree(clone(x), rms_normed(clone, x)) for x in inputs)

    return is_norm(module) and bool(_run_check(check, module))
