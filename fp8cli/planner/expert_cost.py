"""Estimates the time and memory of stacked experts: transformers' grouped implementation in bf16, ours in float8."""

from typing import NamedTuple

from fp8cli.kernels.moe.grouped import BAND
from fp8cli.model.layers import Layer
from fp8cli.planner.workload import Workload
from fp8cli.plans.recipes import LinearGemms


class GroupedRate(NamedTuple):
    """A grouped GEMM's rate. It is slow to finish a tile, so the rate depends on the contracted size."""

    efficiency: float  # the share of the datasheet's rate that a long contraction reaches
    half_rate_size: int


BF16_RATE, FLOAT8_RATE = GroupedRate(0.73, 250), GroupedRate(0.70, 700)
FUSED_RATE, FUSED_BANDWIDTH_SHARE = GroupedRate(0.72, 230), 0.83
EXPERT_ADAPTER_BYTES = 6.5  # for each value of a row that enters or leaves a projection
KERNEL_SECONDS, KERNELS = 4e-6, 60  # for sorting the tokens, and all else that is small
# Without a grouped GEMM, the host launches one for each expert, and the GPU waits.
LOOPED_SECONDS = {False: 20e-6, True: 45e-6}  # keyed by float8
# Keyed by --compile: the bytes moved per value of a row of the hidden size, and of an expert's intermediate size.
BF16_BYTES = {True: (19.0, 14.0), False: (40.0, 48.0)}
GATE_BYTES = 16.0  # in float8, for SwiGLU
OWN_GATE_BYTES = {True: 10.0, False: 155.0}  # A custom gate, such as gpt-oss's, adds this in either precision.


def seconds_of_experts(
    work: Workload, layer: Layer, gemms: LinearGemms, compiled: bool, is_grouped: bool, rates: tuple[float, ...]
) -> float:
    """Return the experts' GPU time. `rates` are the peak FLOP/s in bf16 and float8, and the bandwidth in bytes/s."""
    assert layer.stack
    *peaks, bandwidth = rates
    count, projections, has_own_gate, _ = layer.stack
    (width, _), (inner, _) = projections
    rows, passes, trains = _rows(work, layer), work.forward_passes(layer), work.trains(layer)
    tiled = _padded_rows(work, layer)
    seconds = KERNELS * KERNEL_SECONDS
    for inputs, outputs in projections:
        weights, repeats = count * inputs * outputs, (passes, 1, trains)
        for gemm, times, contracted in zip(gemms, repeats, (inputs, outputs, tiled / count), strict=True):
            rate = FLOAT8_RATE if gemm else BF16_RATE
            flops = 2 * tiled * inputs * outputs * (1 + rate.half_rate_size / contracted)
            each = max(flops / (peaks[bool(gemm)] * rate.efficiency), weights * (1 if gemm else 2) / bandwidth)
            seconds += times * (each + count * LOOPED_SECONDS[bool(gemm)] * (not is_grouped))

    share = (passes + 2) / 3
    seconds += share * rows * inner * OWN_GATE_BYTES[compiled] * has_own_gate / bandwidth
    if not any(gemms):
        return seconds + share * rows * (BF16_BYTES[compiled][0] * width + BF16_BYTES[compiled][1] * inner) / bandwidth
    # A cast reads twice, and writes each layout. A sum reads once.
    cast = 5 + trains
    traffic = tiled * sum(cast * (passes * inputs + outputs) for inputs, outputs in projections)
    traffic += tiled * (2 * width * (passes + 1) + share * GATE_BYTES * inner)
    traffic += layer.weights * (5 * passes + (passes if trains and not work.parallel_config.is_sharded else 5))
    return seconds + traffic / bandwidth


def seconds_of_fused_experts(work: Workload, layer: Layer, weight_casts: float, rates: tuple[float, ...]) -> float:
    """Return the fused experts' GPU time. `weight_casts` is the share of passes that cast the weights."""
    assert layer.stack
    (_, peak, bandwidth), (count, projections, _, _) = rates, layer.stack
    (width, gate_up), (inner, _) = projections
    tiled, passes, trains = _padded_rows(work, layer), work.forward_passes(layer), work.trains(layer)
    seconds = KERNELS * KERNEL_SECONDS
    for inputs, outputs in projections:
        for times, contracted in ((passes, inputs), (1, outputs), (trains, tiled / count)):
            flops = 2 * tiled * inputs * outputs * (1 + FUSED_RATE.half_rate_size / contracted)
            seconds += times * max(flops / (peak * FUSED_RATE.efficiency), count * inputs * outputs / bandwidth)
    # These are the sums and the gate, forward and backward, and then the operands of the weights' gradients.
    per_row: float = (passes + 1) * 2 * width + passes * (2 * gate_up + inner) + 3 * gate_up + 4 * inner
    per_row += trains * (2 * width + gate_up + inner)
    if work.rank(layer):
        per_row += EXPERT_ADAPTER_BYTES * (passes + 2) / 3 * (2 * width + gate_up + inner)
    saves_casts = _saves_casts(work, layer, work.parallel_config.is_sharded)
    casts = layer.weights * weight_casts * (4 * passes if saves_casts else 3 * passes + 3)
    stores = layer.weights * trains  # Half of a gradient's bytes, as writing it overlaps only in part with its GEMM.
    return seconds + (tiled * per_row + casts + stores) / (bandwidth * FUSED_BANDWIDTH_SHARE)


def saved_by_experts(work: Workload, layer: Layer, gemms: LinearGemms, is_sharded: bool) -> float:
    """Return the bytes that the experts save for the backward pass."""
    assert layer.stack
    (width, gate_up), (inner, _) = layer.stack.projections
    rows, trains, eager = _rows(work, layer), work.trains(layer), not work.options.compile
    if not any(gemms):
        return 2 * rows * (gate_up + width + (width + inner) * trains + inner * eager)
    if work.fuses_experts(gemms):
        has_adapters = bool(work.rank(layer))
        for_backward = layer.weights * _saves_casts(work, layer, is_sharded) + 2 * work.tokens * width
        return for_backward + (rows + layer.stack.experts * BAND) * (2 * gate_up + inner * has_adapters)
    for_grad_weight = (width + inner) * trains * (1 if gemms.grad_weight else 2)
    kept = layer.weights * bool(gemms.grad_input and trains and not is_sharded)
    for_gate = 8 * inner * eager * layer.stack.has_own_gate
    return kept + (rows + layer.stack.experts * BAND) * (2 * gate_up + for_grad_weight + for_gate)


def transient_in_experts(work: Workload, layer: Layer, gemms: LinearGemms) -> float:
    """Return the bytes that the experts' backward pass allocates: the gradients of the rows, and their casts."""
    assert layer.stack
    (width, gate_up), (inner, _) = layer.stack.projections
    if not any(gemms):
        return 2 * _rows(work, layer) * (width + inner + gate_up)
    if work.fuses_experts(gemms):  # The most is held while the up projection's grad_input is written.
        per_row = 2 * width + gate_up * (1 + work.trains(layer))
        recast = (
            layer.stack.experts * width * gate_up * (not _saves_casts(work, layer, work.parallel_config.is_sharded))
        )
        return recast + (_rows(work, layer) + layer.stack.experts * BAND) * per_row
    recast = layer.weights * (not work.trains(layer))
    return recast + (_rows(work, layer) + layer.stack.experts * BAND) * (2 * width + 2 * inner + 2 * gate_up)


def _saves_casts(work: Workload, layer: Layer, is_sharded: bool) -> bool:
    """Return whether fused experts hold their weights' casts from the forward pass to the backward."""
    return work.trains(layer) and not is_sharded and work.micro_batches == 1


def _padded_rows(work: Workload, layer: Layer) -> float:
    """Return the rows that the GEMMs process: each expert's are padded to whole bands, and to at least one."""
    assert layer.stack
    return max(_rows(work, layer) + layer.stack.experts * BAND / 2, layer.stack.experts * BAND)


def _rows(work: Workload, layer: Layer) -> float:
    assert layer.stack
    return work.tokens * layer.token_share * layer.stack.experts
