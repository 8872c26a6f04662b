"""Triton versions of the reference implementations in `cross_entropy`."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.layouts import padded
from fp8cli.kernels.loss import cross_entropy
from fp8cli.kernels.loss.cross_entropy import UNCHANGED, VOCABULARY_BLOCK, LogitTransform, blocks_shape, gradient_limit
from fp8cli.kernels.math_triton import LOG2_E, quick_tanh
from fp8cli.kernels.tiles_triton import Tiling, store_tile, tile_corner

FIXED_POINT = tl.constexpr(cross_entropy.FIXED_POINT)
MIN_EXPONENT, IGNORED = tl.constexpr(cross_entropy.MIN_EXPONENT), tl.constexpr(cross_entropy.IGNORED)
# Keyed by whether the transposed copy is written.
TILES = {True: Tiling(128, 64, stack=8, warps=4), False: Tiling(16, 256, stack=1, warps=4)}
SOFTCAP_TILE = Tiling(32, 64, stack=32, warps=4)  # A softcap takes more registers.


@triton.jit
def transformed(x: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the logits for the head's float32 output, and the softcap's slope."""
    if SOFTCAP is None:
        return x if SCALE == 1.0 else x * SCALE, 1.0
    else:
        capped = quick_tanh(x * (SCALE / SOFTCAP))
        return capped * SOFTCAP + x * 0.0, 1.0 - capped * capped


@triton.jit
def load_block(
    logits_ptr: tl.tensor, vocabulary: tl.tensor, row_stride: tl.tensor, readable: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's BLOCK outputs of the head in float32, their token, and which are in the vocabulary."""
    blocks = tl.cdiv(vocabulary, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    col = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits_ptr + row * row_stride + col, mask=col < readable, other=0.0)
    return x.to(tl.float32), row, col < vocabulary


@triton.jit
def block_sums_kernel(
    logits_ptr: tl.tensor,  # [tokens, vocabulary], with rows `row_stride` apart
    max_logits_ptr: tl.tensor,  # float32 [tokens, blocks]
    sums_ptr: tl.tensor,  # int64 [tokens, blocks]
    slope_sums_ptr: tl.tensor,  # float32 [tokens, blocks]; or None
    vocabulary: tl.tensor,
    row_stride: tl.tensor,
    readable: tl.tensor,  # from `readable_columns`
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find the largest logit and the sum of exponentials. A program handles BLOCK logits of one token."""
    x, _, is_logit = load_block(logits_ptr, vocabulary, row_stride, readable, BLOCK)
    x, slope = transformed(x, SCALE, SOFTCAP)
    x = tl.where(is_logit, x, -float("inf"))
    x = tl.where(x == x, x, float("inf"))
    max_logit = tl.max(x)
    exponentials = tl.exp2((x - max_logit) * LOG2_E)
    terms = (exponentials * FIXED_POINT).to(tl.int32)
    if slope_sums_ptr is not None:
        tl.store(slope_sums_ptr + tl.program_id(0), tl.sum(tl.where(is_logit, exponentials * slope, 0.0)))
    tl.store(max_logits_ptr + tl.program_id(0), max_logit)
    tl.store(sums_ptr + tl.program_id(0), tl.where(tl.abs(max_logit) < float("inf"), tl.sum(terms.to(tl.int64)), 1))


@triton.jit
def gradient_kernel(
    logits_ptr: tl.tensor,  # [tokens, vocabulary], with rows `row_stride` apart
    log_denominators_ptr: tl.tensor,  # float32 [tokens]
    labels_ptr: tl.tensor,  # [tokens]
    straight_ptr: tl.tensor,  # [tokens, padded_vocabulary]
    transposed_ptr: tl.tensor,  # [padded_vocabulary, padded_tokens], with rows `transposed_stride` apart
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    row_stride: tl.tensor,
    readable: tl.tensor,  # from `readable_columns`
    padded_tokens: tl.tensor,
    padded_vocabulary: tl.tensor,
    transposed_stride: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    LIMIT: tl.constexpr,
    IS_PADDED: tl.constexpr,  # `padded_vocabulary` exceeds `vocabulary`.
    STRAIGHT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """Write (softmax - one-hot) * LIMIT. A program handles a tile of HEIGHT tokens by WIDTH logits."""
    first_token, first_id = tile_corner(tokens, vocabulary, HEIGHT, WIDTH, STACK)
    row, col = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    token, vocab_id = first_token + tl.arange(0, HEIGHT), first_id + col
    corner = logits_ptr + first_token.to(tl.int64) * row_stride + first_id
    label = tl.load(labels_ptr + token, mask=token < tokens, other=IGNORED).to(tl.int32)[:, None]
    # With two copies to write, a test for each element would make this kernel bound by arithmetic. So a row without a
    # label is not read, and an infinite denominator makes its probabilities zero.
    has_label = label != IGNORED
    log_denominator = tl.load(log_denominators_ptr + token[:, None], mask=has_label, other=float("inf"))
    x = tl.load(corner + (row * row_stride + col), mask=has_label & (vocab_id < readable), other=0.0)
    x, slope = transformed(x.to(tl.float32), SCALE, SOFTCAP)

    exponent = (x - log_denominator) * LOG2_E
    probability = tl.exp2(exponent)
    if not straight_ptr.dtype.element_ty.is_fp8():  # Float8 rounds these to zero anyway.
        probability = tl.where(exponent < MIN_EXPONENT, 0.0, probability)
    data = tl.where(vocab_id == label, probability - 1.0, probability) * slope * LIMIT
    if IS_PADDED:
        data = tl.where(vocab_id < vocabulary, data, 0.0)
    if STRAIGHT:
        store_tile(straight_ptr, data, first_token, first_id, tokens, padded_vocabulary, padded_vocabulary)
    if TRANSPOSED:
        data = tl.trans(data)
        store_tile(transposed_ptr, data, first_id, first_token, padded_vocabulary, padded_tokens, transposed_stride)


def readable_columns(logits: torch.Tensor) -> int:
    """Return how many columns a kernel may load. With the padding included, loads are 16 bytes wide for any size."""
    tokens, vocabulary = logits.shape
    end = int(logits.storage_offset()) + (tokens - 1) * logits.stride(0) + padded(vocabulary)
    return padded(vocabulary) if end * logits.itemsize <= logits.untyped_storage().nbytes() else vocabulary


def block_sums(
    logits: torch.Tensor, transform: LogitTransform = UNCHANGED, slope_sums: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = blocks_shape(logits)
    max_logits, sums = logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)
    with torch.cuda.device_of(logits):
        block_sums_kernel[(max_logits.numel(),)](
            logits,
            max_logits,
            sums,
            slope_sums,
            logits.shape[1],
            logits.stride(0),
            readable_columns(logits),
            *transform,
            VOCABULARY_BLOCK,
            num_warps=4 if transform.softcap else 1,
        )
    return max_logits, sums


def write_gradient(
    logits: torch.Tensor,
    log_denominators: torch.Tensor,
    labels: torch.Tensor,
    straight: torch.Tensor | None,
    transposed: torch.Tensor | None,
    transform: LogitTransform = UNCHANGED,
) -> None:
    """Write the logits' gradient. `transposed` may be a range of columns of a wider matrix."""
    tokens, vocabulary = logits.shape
    out = straight if straight is not None else transposed
    assert out is not None
    tiling = SOFTCAP_TILE if transform.softcap else TILES[transposed is not None]
    pointers = (logits, log_denominators, labels, out, out if transposed is None else transposed)
    transposed_stride = 0 if transposed is None else transposed.stride(0)
    sizes = (
        tokens,
        vocabulary,
        logits.stride(0),
        readable_columns(logits),
        padded(tokens),
        padded(vocabulary),
        transposed_stride,
    )
    copies = (straight is not None, transposed is not None)
    constants = (*transform, gradient_limit(out.dtype), padded(vocabulary) > vocabulary, *copies)
    with torch.cuda.device_of(logits):
        gradient_kernel[tiling.grid(tokens, vocabulary)](*pointers, *sizes, *constants, **tiling.options)
