"""Triton versions of the functions in `rotary`. All tensors must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.fused.rotary import Heads, Rotation
from fp8cli.kernels.tiles_triton import magnitude_bits, update_amax

# In the helpers, the heads of one token are held as two halves, each [COUNT, SIZE / 2] rounded up to powers of two.


@triton.constexpr_function
def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _offsets(COUNT: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    head, col = tl.arange(0, _power_of_two(COUNT))[:, None], tl.arange(0, _power_of_two(SIZE // 2))[None, :]
    return head * SIZE + col, (head < COUNT) & (col < SIZE // 2)


@triton.jit
def _read(ptr: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    start, inside = _offsets(COUNT, SIZE)
    first = tl.load(ptr + start, mask=inside, other=0.0)
    second = tl.load(ptr + start + SIZE // 2, mask=inside, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _write(ptr: tl.tensor, first: tl.tensor, second: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Store both halves, and return the bits of their amax."""
    start, inside = _offsets(COUNT, SIZE)
    first, second = first.to(ptr.dtype.element_ty), second.to(ptr.dtype.element_ty)
    tl.store(ptr + start, first, mask=inside)
    tl.store(ptr + start + SIZE // 2, second, mask=inside)
    return tl.max(tl.where(inside, tl.maximum(magnitude_bits(first), magnitude_bits(second)), 0))


@triton.jit
def _normalize(a: tl.tensor, b: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
    return a * inverse_rms, b * inverse_rms, inverse_rms


@triton.jit
def _rotate(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    a, b = _read(x_ptr, COUNT, SIZE)
    if norm_ptr is not None:
        weight = _read(norm_ptr, 1, SIZE)
        a, b, _ = _normalize(a, b, eps, SIZE)
        a, b = a * weight[0], b * weight[1]
    _write(out_ptr, a * cos[0] - b * sin[0], b * cos[1] + a * sin[1], COUNT, SIZE)


@triton.jit
def _unrotate(
    gradient_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Backpropagate through `_rotate`, and return the bits of the amax of the gradient that it writes."""
    first, second = _read(gradient_ptr, COUNT, SIZE)
    a, b = first * cos[0] + second * sin[1], second * cos[1] - first * sin[0]
    if norm_ptr is not None:
        weight, x = _read(norm_ptr, 1, SIZE), _read(x_ptr, COUNT, SIZE)
        unit_a, unit_b, inverse_rms = _normalize(x[0], x[1], eps, SIZE)
        _write(partial_ptr, tl.sum(a * unit_a, 0, keep_dims=True), tl.sum(b * unit_b, 0, keep_dims=True), 1, SIZE)
        a, b = a * weight[0], b * weight[1]
        projection = tl.sum(a * unit_a + b * unit_b, 1, keep_dims=True) / SIZE
        a, b = (a - unit_a * projection) * inverse_rms, (b - unit_b * projection) * inverse_rms
    return _write(out_ptr, a, b, COUNT, SIZE)


@triton.jit(do_not_specialize=["positions"])
def rotary_kernel(
    qkv_ptr: tl.tensor,  # [tokens, (Q + 2 * K) * SIZE]
    query_ptr: tl.tensor,  # [tokens, Q, SIZE], an output
    key_ptr: tl.tensor,  # [tokens, K, SIZE], an output, as is the value
    value_ptr: tl.tensor,
    cos_ptr: tl.tensor,  # [positions, SIZE], as is sin; token t uses row t % positions
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,  # both [SIZE], or None
    key_norm_ptr: tl.tensor,
    positions: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    SIZE: tl.constexpr,
    eps: tl.tensor,
) -> None:
    """Split qkv, and normalize and rotate the query and key. A program handles all heads of one token."""
    token, angle = tl.program_id(0).to(tl.int64), tl.program_id(0) % positions * SIZE
    cos, sin = _read(cos_ptr + angle, 1, SIZE), _read(sin_ptr + angle, 1, SIZE)
    row_ptr = qkv_ptr + token * ((Q + 2 * K) * SIZE)
    value = _read(row_ptr + (Q + K) * SIZE, K, SIZE)
    _rotate(row_ptr, query_ptr + token * (Q * SIZE), query_norm_ptr, cos, sin, eps, Q, SIZE)
    _rotate(row_ptr + Q * SIZE, key_ptr + token * (K * SIZE), key_norm_ptr, cos, sin, eps, K, SIZE)
    _write(value_ptr + token * (K * SIZE), value[0], value[1], K, SIZE)


@triton.jit(do_not_specialize=["positions"])
def rotary_backward_kernel(
    query_ptr: tl.tensor,  # the gradient of the query, and likewise key and value
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    qkv_ptr: tl.tensor,  # the forward input, read only with norms
    out_ptr: tl.tensor,  # receives the gradient of qkv
    partials_ptr: tl.tensor,  # float32 [tokens, 2, SIZE], for each token's share of the norm weights' gradients
    amax_ptr: tl.tensor,  # float32 [], receives the amax of out
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    positions: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    SIZE: tl.constexpr,
    eps: tl.tensor,
) -> None:
    """Backpropagate through `rotary_kernel`, whose shapes apply. A program handles all heads of one token."""
    token, angle = tl.program_id(0).to(tl.int64), tl.program_id(0) % positions * SIZE
    cos, sin = _read(cos_ptr + angle, 1, SIZE), _read(sin_ptr + angle, 1, SIZE)
    start, partial_ptr = token * ((Q + 2 * K) * SIZE), partials_ptr + token * (2 * SIZE)
    value = _read(value_ptr + token * (K * SIZE), K, SIZE)
    query_ptr, key_ptr = query_ptr + token * (Q * SIZE), key_ptr + token * (K * SIZE)
    query = _unrotate(query_ptr, qkv_ptr + start, out_ptr + start, query_norm_ptr, partial_ptr, cos, sin, eps, Q, SIZE)
    start += Q * SIZE
    key = _unrotate(key_ptr, qkv_ptr + start, out_ptr + start, key_norm_ptr, partial_ptr + SIZE, cos, sin, eps, K, SIZE)
    value_amax = _write(out_ptr + start + K * SIZE, value[0], value[1], K, SIZE)
    update_amax(amax_ptr, tl.maximum(value_amax, tl.maximum(query, key)))


def _warps(heads: Heads) -> int:
    return min(triton.next_power_of_2(-(-heads.queries * heads.size // 2048)), 8)


def rotate(qkv: torch.Tensor, rotation: Rotation, heads: Heads) -> list[torch.Tensor]:
    tokens, positions = qkv.shape[0], rotation.cos.shape[0]
    results = [qkv.new_empty((tokens, count, heads.size)) for count in (heads.queries, heads.keys, heads.keys)]
    rotary_kernel[(tokens,)](qkv, *results, *rotation, positions, *heads, num_warps=_warps(heads))
    return results


def rotate_backward(
    gradients: list[torch.Tensor], qkv: torch.Tensor | None, rotation: Rotation, heads: Heads, amax: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    tokens, positions = gradients[0].shape[0], rotation.cos.shape[0]
    out = gradients[0].new_empty((tokens, (heads.queries + 2 * heads.keys) * heads.size))
    # Without norms the kernel uses neither pointer, so any tensor will do.
    source, partials = (out, out) if qkv is None else (qkv, amax.new_empty((tokens, 2, heads.size)))
    rotary_backward_kernel[(tokens,)](
        *gradients, source, out, partials, amax, *rotation, positions, *heads, num_warps=_warps(heads)
    )
    return out, None if qkv is None else partials.sum(0)
