"""Estimates the time of a step's attention, forward and backward, with one sample in each row."""

from fp8cli.attention.backends import WIDEST_FLASH_HEAD
from fp8cli.attention.linear import has_fla
from fp8cli.planner.workload import Workload

# Shares of the datasheet's bf16 rate: for heads under 128, for those up to 256, and for wider ones in our own kernel.
SMALL_HEAD_EFFICIENCY, EFFICIENCY, WIDE_HEAD_EFFICIENCY = 0.29, 0.35, 0.08
LONG_ROW_GAIN, HALF_RATE_KEYS = 1.625, 640  # Those hold up to 1024 keys for each token, and rise by this much beyond.
# Linear attention takes as long as moving this many bytes for each element of its values. The key is whether
# flash-linear-attention is installed. The convolution and the gated norm are included.
LINEAR_BYTES = {True: 330, False: 4500}
FORWARD_SHARE = 1 / 3.5  # of attention's time
DENSE_SCORE_BYTES = 75  # Eager attention adds this much for each score.


def attention_seconds(work: Workload, bf16_peak: float, bandwidth: float) -> float:
    seconds = work.dense_scores * DENSE_SCORE_BYTES / bandwidth
    for heads, size, window, is_linear in work.attention:
        if is_linear:
            seconds += work.tokens * heads * size * LINEAR_BYTES[has_fla()] / bandwidth
            continue
        span = min(window or work.seq_len, work.seq_len)
        keys = span * (1 - span / (2 * work.seq_len))  # the mean number that a token sees
        efficiency = SMALL_HEAD_EFFICIENCY if size < 128 else EFFICIENCY
        efficiency = WIDE_HEAD_EFFICIENCY if size > WIDEST_FLASH_HEAD else efficiency
        efficiency *= max(LONG_ROW_GAIN * keys / (keys + HALF_RATE_KEYS), 1)
        # The forward pass is two GEMMs, and the backward pass 2.5 times as much.
        seconds += 3.5 * 4 * work.tokens * keys * heads * size / (bf16_peak * efficiency)
    return seconds
