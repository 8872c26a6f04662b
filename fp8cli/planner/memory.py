"""Estimates the peak memory of a training step on one GPU, in bf16, without the allocator's slack."""

from fp8cli.attention.linear import has_fla
from fp8cli.kernels.loss.cross_entropy import tokens_per_chunk, tokens_per_gemm
from fp8cli.model.layers import Layer
from fp8cli.planner.expert_cost import saved_by_experts, transient_in_experts
from fp8cli.planner.workload import Block, Chosen, Workload, sharing_cast
from fp8cli.plans.parallel import ParallelConfig
from fp8cli.plans.recipes import LinearGemms, why_gathered_plain

GIB = 2**30
MOMENT_BYTES = {"adamw": 4.0, "adamw-8bit": 2.03}
# Keyed by --compile: the bytes that norms and activations save per element entering or leaving a linear.
SAVED_BYTES = {True: 0.0, False: 1.0}
DENSE_SCORE_BYTES = 4  # Eager attention saves its scores and their softmax.
PLAIN_RULE_BYTES = 56  # The plain-torch gated delta rule saves this much more for each element of its values.
# The weight-cast cache is used if it takes no more than this share of the free memory.
SHARE_FOR_CASTS = 1 / 3

_SINGLE = ParallelConfig(strategy="single")


def peak_bytes(work: Workload, chosen: Chosen, parallel_config: ParallelConfig = _SINGLE) -> float:
    """Return a step's peak memory, which comes at the start or at the end of the backward pass.

    Activations are freed as the gradients appear, unless earlier micro-batches have allocated those already.
    """
    options, fused, unfused = work.options, work.fused(chosen), work.unfused(chosen)
    heads = [layer for layer in unfused if layer.kind == "head"]
    saved = sum(_block_saves(work, block) for block in fused)
    saved += sum(_layer_saves(work, x, chosen[x.name], parallel_config.is_sharded) for x in unfused if x.kind != "head")
    saved += DENSE_SCORE_BYTES * work.dense_scores
    if not has_fla():
        saved += PLAIN_RULE_BYTES * work.tokens * sum(x.heads * x.size for x in work.attention if x.is_linear)
    stream = 2 * work.tokens * work.width
    # One block's backward pass allocates this, besides its saved tensors.
    transient = max((_block_transient(work, block) for block in fused), default=saved / work.depth)
    if stacks := [transient_in_experts(work, layer, chosen[layer.name]) for layer in unfused if layer.stack]:
        transient = max(stacks)
    if options.activation_checkpointing:
        saved, transient = stream * work.depth, transient + saved / work.depth * bool(fused or stacks)

    gradients = 2 * work.trained
    head_gradient = sum(2 * layer.weights * work.trains(layer) for layer in heads)
    in_head = 3 * stream + sum(_head_holds(work, layer, chosen[layer.name]) for layer in heads)
    if parallel_config.is_sharded:
        return _sharded_peak(work, chosen, parallel_config, saved + in_head, saved + head_gradient + transient)
    at_start = saved + max(in_head, head_gradient + transient)
    # The embedding's gradient comes last. Under DDP it is a whole matrix, to add to any gradient that is there.
    is_added = work.is_tied or work.micro_batches > 1
    beside = head_gradient * is_added * (1 + work.is_tied) * (not parallel_config.is_single)
    at_end = gradients + max(beside, transient - head_gradient * (not is_added))
    if work.micro_batches > 1:
        at_start += gradients
    buckets = gradients * (parallel_config.strategy == "ddp")
    return state_bytes(work, chosen) + buckets + max(at_start, at_end + stream)


def gathered_bytes(work: Workload, chosen: Chosen, parallel_config: ParallelConfig) -> list[int]:
    """Return the size of each FSDP2 unit's all-gather."""

    def bytes_saved(layer: Layer) -> int:
        return layer.weights * (parallel_config.float8_all_gather and not why_gathered_plain(chosen[layer.name]))

    return [2 * unit.parameters - sum(map(bytes_saved, unit.layers)) for unit in work.units]


def _sharded_peak(
    work: Workload, chosen: Chosen, parallel_config: ParallelConfig, in_head: float, in_block: float
) -> float:
    """Return the peak under FSDP2. `in_head` and `in_block` are the activations held in each, without weights."""
    *blocks, root = (2 * unit.parameters for unit in work.units)
    block, sent = max(blocks, default=0), max(gathered_bytes(work, chosen, parallel_config)[:-1], default=0)
    trains, share = not work.options.lora, 0 if parallel_config.cpu_offload else 1 / parallel_config.shards
    # In flight are a block, its all-gather buffer and the next one's, its gradient, and two reduce-scatter buffers.
    in_flight = block + sent * (1 + (sent < block)) + 3 * block * trains
    gradients = 2 * work.trained * share
    at_start = max(in_head + sent, in_block + in_flight) + gradients * (work.micro_batches > 1)
    at_end = gradients + max(in_flight + root / 2 * trains, (root * (1.5 if work.is_tied else 1) + block) * trains)
    return state_bytes(work, chosen) * share + root + max(at_start, at_end)


def cast_cache_bytes(
    work: Workload, chosen: Chosen, card_gb: float, parallel_config: ParallelConfig = _SINGLE
) -> float:
    """Return the size of the weight-cast cache of `fp8 train`, or 0 if it will have none."""
    if work.options.saves_memory or parallel_config.is_sharded or not (work.options.lora or work.micro_batches > 1):
        return 0.0
    eager = [x for x in work.unfused(chosen) if x.kind == "head" or not (work.options.compile or x.stack)]
    size = sum(2 * block.weights for block in work.fused(chosen))
    size += sum(layer.weights * sum(map(bool, chosen[layer.name][:2])) for layer in eager)
    return size if size <= SHARE_FOR_CASTS * (card_gb * GIB - peak_bytes(work, chosen, parallel_config)) else 0.0


def state_bytes(work: Workload, chosen: Chosen) -> float:
    """Return the size of the weights, adapters and optimizer moments."""
    stored = sum(layer.weights for layer in work.layers if work.is_stored(layer, chosen[layer.name]))
    for_each_trained = MOMENT_BYTES[work.options.optimizer] + 2 * bool(work.options.lora)
    return 2 * work.parameters - stored + for_each_trained * work.trained


def _block_saves(work: Workload, block: Block) -> float:
    elements = 2 * block.program.opaque_elements + block.program.unfused_elements
    return work.tokens * (sum(cost.saved for cost in work.unit_costs(block)) + elements)


def _block_transient(work: Workload, block: Block) -> float:
    return work.tokens * max(cost.transient for cost in work.unit_costs(block))


def _layer_saves(work: Workload, layer: Layer, gemms: LinearGemms, is_sharded: bool) -> float:
    if layer.stack:
        return saved_by_experts(work, layer, gemms, is_sharded)
    (inputs, outputs), compiled = work.elements(layer), work.options.compile
    saved = 2 * outputs + (inputs + outputs) * SAVED_BYTES[compiled]
    if gemms.grad_input and not (is_sharded or work.is_stored(layer, gemms)):
        saved += layer.weights
    if gemms.grad_weight and work.trains(layer):
        return saved + inputs / sharing_cast(layer, gemms, compiled)
    return saved + 2 * inputs / layer.sharing_input


def _head_holds(work: Workload, layer: Layer, gemms: LinearGemms) -> float:
    """Return the head's peak: the logits' gradient, plus a chunk of logits, the weight's casts or its gradient."""
    logits, trains = work.elements(layer)[1], work.trains(layer)
    chunk = 2 * min(logits, tokens_per_chunk(layer.out_features) * layer.out_features)
    if not gemms.grad_input:
        return 2 * logits + max(chunk, 2 * layer.weights * trains)
    span = tokens_per_gemm(work.tokens, layer.out_features, layer.in_features)
    beside = max(chunk, layer.weights) if span == work.tokens else chunk + layer.weights
    forward = logits * (span / work.tokens + trains) + (chunk + 2 * layer.weights if gemms.forward else beside)
    return max(forward, (logits + 2 * layer.weights) * trains)
