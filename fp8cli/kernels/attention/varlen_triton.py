"""Flash attention in Triton, for what torch's and cuDNN's kernels lack: softcapping, and heads of up to 512.

The grid covers the flat tokens, so it does not depend on the samples. A program writes OUT of a head's D columns: the
accumulators of a wide head do not fit in registers, and so its scores are computed once for each part.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp8cli.kernels.attention.varlen import Scoring, first_keys
from fp8cli.kernels.layouts import ceil_div, next_power_of_2
from fp8cli.kernels.math_triton import LOG2_E, quick_tanh


class Blocking(NamedTuple):
    queries: int
    keys: int
    out: int
    warps: int
    stages: int


# For the output, the query's gradient, and the key's and value's, by head size. Each fits in 99 KiB of shared memory.
BLOCKINGS = {
    128: (Blocking(128, 32, 128, 8, 2), Blocking(64, 32, 128, 4, 2), Blocking(32, 64, 128, 4, 2)),
    256: (Blocking(64, 32, 256, 4, 1), Blocking(32, 32, 256, 4, 1), Blocking(32, 32, 256, 8, 1)),
    512: (Blocking(32, 16, 512, 8, 1), Blocking(16, 16, 512, 4, 1), Blocking(16, 16, 512, 8, 1)),
}
# These need the 227 KiB of Hopper and of data-center Blackwell.
LARGE_BLOCKINGS = BLOCKINGS | {
    256: (Blocking(128, 64, 256, 8, 2), Blocking(128, 32, 256, 8, 2), Blocking(64, 32, 256, 8, 2)),
    512: (Blocking(128, 32, 256, 8, 2), Blocking(64, 32, 512, 8, 1), Blocking(64, 16, 512, 8, 1)),
}


@triton.jit
def _offsets(
    token: tl.tensor, head: tl.tensor, col: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of these tokens and columns of one head in a [tokens, HEADS, D] tensor, and their mask."""
    offsets = (token.to(tl.int64)[:, None] * HEADS + head) * D + col[None, :]
    return offsets, (token < tokens)[:, None] & (col < D)[None, :]


@triton.jit
def _read(
    ptr: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    col: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    offsets, inside = _offsets(token, head, col, tokens, HEADS, D)
    return tl.load(ptr + offsets, mask=inside, other=0.0)


@triton.jit
def _scores(dots: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores in base 2, and the slope of the scores in base e with respect to the dot products."""
    if SOFTCAP is None:
        return dots * (SCALE * LOG2_E), SCALE
    else:
        capped = quick_tanh(dots * (SCALE / SOFTCAP))
        return capped * (SOFTCAP * LOG2_E), (1.0 - capped * capped) * SCALE


@triton.jit(do_not_specialize=["tokens"])
def attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    first_keys_ptr: tl.tensor,  # int32 [tokens]
    out_ptr: tl.tensor,  # [tokens, H, D]
    lse_ptr: tl.tensor,  # float32 [H, tokens], receives the log-sum-exp of the scores, in base 2
    tokens: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WIDE: tl.constexpr,  # D, rounded up to a power of two
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    """Attend with an online softmax. A program handles QUERIES tokens of one head."""
    start, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1)
    query, col, out_col = start + tl.arange(0, QUERIES), tl.arange(0, WIDE), tl.program_id(2) * OUT + tl.arange(0, OUT)
    q = _read(q_ptr, query, head, col, tokens, H, D)
    first = tl.load(first_keys_ptr + query, mask=query < tokens, other=0)
    # The running maximum starts finite, as a block of keys may hold none that a query sees.
    peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    out = tl.zeros((QUERIES, OUT), tl.float32)
    for key_start in range(tl.load(first_keys_ptr + start), tl.minimum(start + QUERIES, tokens), KEYS):
        key = key_start + tl.arange(0, KEYS)
        k = _read(k_ptr, key, head // (H // G), col, tokens, G, D)
        scores, _ = _scores(tl.dot(q, tl.trans(k)), SCALE, SOFTCAP)
        scores = tl.where((key[None, :] >= first[:, None]) & (key[None, :] <= query[:, None]), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = _read(v_ptr, key, head // (H // G), out_col, tokens, G, D)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None])
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
    offsets, inside = _offsets(query, head, out_col, tokens, H, D)
    tl.store(out_ptr + offsets, (out / total[:, None]).to(out_ptr.dtype.element_ty), mask=inside)
    tl.store(lse_ptr + head * tokens + query, peak + tl.log2(total), mask=query < tokens)


@triton.jit(do_not_specialize=["tokens"])
def query_gradient_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    first_keys_ptr: tl.tensor,
    dy_ptr: tl.tensor,  # [tokens, H, D], the output's gradient
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,  # float32 [H, tokens], receives the dot product of the output and its gradient
    out_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    """Write the query's gradient. The shapes and the grid are those of `attention_kernel`."""
    start, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1)
    query, col, out_col = start + tl.arange(0, QUERIES), tl.arange(0, WIDE), tl.program_id(2) * OUT + tl.arange(0, OUT)
    delta = tl.zeros((QUERIES,), tl.float32)
    for part in range(0, D, 64):
        out = _read(out_ptr, query, head, part + tl.arange(0, 64), tokens, H, D).to(tl.float32)
        delta += tl.sum(out * _read(dy_ptr, query, head, part + tl.arange(0, 64), tokens, H, D).to(tl.float32), 1)
    tl.store(delta_ptr + head * tokens + query, delta, mask=query < tokens)
    q, dy = _read(q_ptr, query, head, col, tokens, H, D), _read(dy_ptr, query, head, col, tokens, H, D)
    first = tl.load(first_keys_ptr + query, mask=query < tokens, other=0)
    lse = tl.load(lse_ptr + head * tokens + query, mask=query < tokens, other=float("inf"))
    dq = tl.zeros((QUERIES, OUT), tl.float32)
    for key_start in range(tl.load(first_keys_ptr + start), tl.minimum(start + QUERIES, tokens), KEYS):
        key = key_start + tl.arange(0, KEYS)
        k = _read(k_ptr, key, head // (H // G), col, tokens, G, D)
        v = _read(v_ptr, key, head // (H // G), col, tokens, G, D)
        scores, slope = _scores(tl.dot(q, tl.trans(k)), SCALE, SOFTCAP)
        is_seen = (key[None, :] >= first[:, None]) & (key[None, :] <= query[:, None])
        weights = tl.where(is_seen, tl.exp2(scores - lse[:, None]), 0.0)
        grad_dots = weights * (tl.dot(dy, tl.trans(v)) - delta[:, None]) * slope
        k_part = k if OUT == WIDE else _read(k_ptr, key, head // (H // G), out_col, tokens, G, D)
        dq = tl.dot(grad_dots.to(k.dtype), k_part, dq)
    offsets, inside = _offsets(query, head, out_col, tokens, H, D)
    tl.store(dq_ptr + offsets, dq.to(dq_ptr.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def key_value_gradient_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    first_keys_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    query_ends_ptr: tl.tensor,  # int32 [tokens]: for each key, the token after the last one that sees it
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    """Write the key's and the value's gradients. A program handles KEYS tokens of one key head."""
    start, group = tl.program_id(0) * KEYS, tl.program_id(1)
    key, col, out_col = start + tl.arange(0, KEYS), tl.arange(0, WIDE), tl.program_id(2) * OUT + tl.arange(0, OUT)
    k, v = _read(k_ptr, key, group, col, tokens, G, D), _read(v_ptr, key, group, col, tokens, G, D)
    blocks = tl.cdiv(tl.load(query_ends_ptr + tl.minimum(start + KEYS, tokens) - 1) - start, QUERIES)
    dk, dv = tl.zeros((KEYS, OUT), tl.float32), tl.zeros((KEYS, OUT), tl.float32)
    for index in range(blocks * (H // G)):
        head, query = group * (H // G) + index // blocks, start + index % blocks * QUERIES + tl.arange(0, QUERIES)
        q, dy = _read(q_ptr, query, head, col, tokens, H, D), _read(dy_ptr, query, head, col, tokens, H, D)
        first = tl.load(first_keys_ptr + query, mask=query < tokens, other=0)
        lse = tl.load(lse_ptr + head * tokens + query, mask=query < tokens, other=float("inf"))
        delta = tl.load(delta_ptr + head * tokens + query, mask=query < tokens, other=0.0)
        scores, slope = _scores(tl.dot(k, tl.trans(q)), SCALE, SOFTCAP)  # [KEYS, QUERIES]
        is_seen = (key[:, None] >= first[None, :]) & (key[:, None] <= query[None, :])
        weights = tl.where(is_seen, tl.exp2(scores - lse[None, :]), 0.0)
        grad_dots = weights * (tl.dot(v, tl.trans(dy)) - delta[None, :]) * slope
        dy_part = dy if OUT == WIDE else _read(dy_ptr, query, head, out_col, tokens, H, D)
        q_part = q if OUT == WIDE else _read(q_ptr, query, head, out_col, tokens, H, D)
        dv, dk = tl.dot(weights.to(dy.dtype), dy_part, dv), tl.dot(grad_dots.to(q.dtype), q_part, dk)
    offsets, inside = _offsets(key, group, out_col, tokens, G, D)
    tl.store(dk_ptr + offsets, dk.to(dk_ptr.dtype.element_ty), mask=inside)
    tl.store(dv_ptr + offsets, dv.to(dv_ptr.dtype.element_ty), mask=inside)


def _launch(kernel: triton.JITFunction, index: int, scoring: Scoring, *tensors: torch.Tensor) -> None:
    """Launch one of the three kernels, whose blocking is at `index`. The tensors begin with query and key."""
    (tokens, heads, size), groups = tensors[0].shape, tensors[1].shape[1]
    is_large = tensors[0].is_cuda and not torch.version.hip and torch.cuda.get_device_capability()[0] in (9, 10)
    wide = max(next_power_of_2(size), 16)
    queries, keys, out, warps, stages = (LARGE_BLOCKINGS if is_large else BLOCKINGS)[max(wide, 128)][index]
    out = min(out, wide)
    grid = (ceil_div(tokens, keys), groups) if index == 2 else (ceil_div(tokens, queries), heads)
    constants = (heads, groups, size, scoring.scale, scoring.softcap, wide, queries, keys, out)
    kernel[(*grid, ceil_div(size, out))](*tensors, tokens, *constants, num_warps=warps, num_stages=stages)


def forward(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, cu_seqlens: torch.Tensor, scoring: Scoring
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output, and the log-sum-exp that `backward` needs. All tensors must be contiguous."""
    out, lse = torch.empty_like(query), query.new_empty(query.shape[0] * query.shape[1], dtype=torch.float32)
    _launch(
        attention_kernel, 0, scoring, query, key, value, first_keys(cu_seqlens, len(query), scoring.window), out, lse
    )
    return out, lse


def backward(
    gradient: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor,
    scoring: Scoring,
) -> list[torch.Tensor]:
    """Return the gradients of query, key and value."""
    first = first_keys(cu_seqlens, len(query), scoring.window)
    token = torch.arange(len(query), device=query.device, dtype=torch.int32)
    query_ends = torch.searchsorted(first, token, right=True, out_int32=True)
    dq, dk, dv = (torch.empty_like(x) for x in (query, key, value))
    shared = (query, key, value, first, gradient, lse, torch.empty_like(lse))
    _launch(query_gradient_kernel, 1, scoring, *shared, out, dq)
    _launch(key_value_gradient_kernel, 2, scoring, *shared, query_ends, dk, dv)
    return [dq, dk, dv]
