"""Estimates the peak memory of a training step on one GPU, in bf16, without the allocator's slack."""

import functools

from fp8cli.attention.linear import has_fla
from fp8cli.fusion.units.mlp import Mlp
from fp8cli.kernels.loss.cross_entropy import tokens_per_chunk, tokens_per_gemm
from fp8cli.model.layers import Layer
from fp8cli.planner.adapters import DORA_SAVED_BYTES, UNFUSED_LOSS_HELD_BYTES
from fp8cli.planner.expert_cost import saved_by_experts, transient_in_experts
from fp8cli.planner.workload import Block, Chosen, Workload, sharing_cast
from fp8cli.plans.parallel import ParallelConfig
from fp8cli.plans.recipes import LinearGemms, why_gathered_plain
from fp8cli.plans.savings import Savings

GIB = 2**30
MOMENT_BYTES = {"adamw": 4.0, "adamw-8bit": 2.03}
# Keyed by --compile: the bytes that norms and activations save per element entering or leaving a linear.
SAVED_BYTES = {True: 0.0, False: 1.0}
DENSE_SCORE_BYTES = 4  # Eager attention saves its scores and their softmax.
ATTENTION_BACKWARD_BYTES = 14  # for each element of the queries: the gradients, and the kernel's workspace
PLAIN_RULE_BYTES = 56  # The plain-torch gated delta rule saves this much more for each element of its values.

_SINGLE = ParallelConfig(strategy="single")


class StepMemory:
    """The terms of a step's memory, from which the peak under any savings follows quickly. Blocks count as alike."""

    def __init__(self, work: Workload, chosen: Chosen, parallel_config: ParallelConfig = _SINGLE) -> None:
        self.work, self.chosen, self.parallel_config = work, chosen, parallel_config
        fused, unfused, is_sharded = work.fused(chosen), work.unfused(chosen), parallel_config.is_sharded
        self._heads, self._stream = [x for x in unfused if x.kind == "head"], 2 * work.tokens * work.width
        saved = sum(_layer_saves(work, x, chosen[x.name], is_sharded) for x in unfused if x.kind != "head")
        saved += DENSE_SCORE_BYTES * work.dense_scores
        if not has_fla():
            saved += PLAIN_RULE_BYTES * work.tokens * sum(x.heads * x.size for x in work.attention if x.is_linear)
        # The next two are indexed by whether the MLPs are recomputed.
        variants = [work.with_options(recompute_mlp=recomputes) for recomputes in (False, True)]
        self._saved = [saved + sum(_block_saves(variant, block) for block in fused) for variant in variants]
        self._in_mlp = [max((_transient(x, block, of_mlp=True) for block in fused), default=0.0) for x in variants]
        self._mlp_casts = max((_mlp_casts(work, block) for block in fused), default=0.0)

        queries = [work.tokens * x.heads * x.size for x in work.attention if not x.is_linear]
        transients = [_transient(work, block, of_mlp=False) for block in fused]
        transients += [transient_in_experts(work, x, chosen[x.name]) for x in unfused if x.stack]
        self._is_itemized = bool(transients)  # Otherwise one block's saved tensors stand in for its transient ones.
        transients += [ATTENTION_BACKWARD_BYTES * max(queries, default=0)] * self._is_itemized
        self._outside_mlp, self._attention_outputs = max(transients, default=saved / work.depth), 2 * sum(queries)

        self.has_fused_mlps = self._in_mlp[0] > 0
        self.can_keep_attention = bool(queries) and len(fused) == work.blocks and not work.why_no_cu_seqlens
        self.cast_cache = 0.0 if is_sharded else _cast_cache_bytes(work, chosen)
        on_each_gpu = 0 if parallel_config.cpu_offload else 1 / parallel_config.shards
        self.moments = MOMENT_BYTES[work.options.optimizer] * work.trained * on_each_gpu
        self._state = state_bytes(work, chosen) * on_each_gpu
        self.at_any_batch = self._state - self.moments + 2 * work.trained * on_each_gpu  # the weights and gradients
        self._head_gradient = sum(2 * layer.weights * work.trains(layer) for layer in self._heads)
        self._in_head = functools.cache(self._in_head_with)
        self._sent = max(gathered_bytes(work, chosen, parallel_config)[:-1], default=0) if is_sharded else 0

    def host_bytes(self, savings: Savings) -> float:
        offloaded = savings.offloads_activations * savings.checkpointed_blocks * self._checkpoint(savings)
        return savings.host_moments * self.moments + offloaded

    def peak(self, savings: Savings) -> float:
        """Return a step's peak memory, which comes at the start or at the end of the backward pass.

        Activations are freed as the gradients appear, unless earlier micro-batches have allocated those already.
        """
        work, config, (saved, in_block, in_first_block) = self.work, self.parallel_config, self._activations(savings)
        state, gradients = self._state - savings.host_moments * self.moments, 2 * work.trained
        in_head, head_gradient = saved + self._in_head(savings.loss_tile), self._head_gradient
        if config.is_sharded:
            return state + self._sharded_peak(in_head, head_gradient + in_block)
        at_start = max(in_head, head_gradient + in_block)
        # The embedding's gradient comes last. Under DDP it is a whole matrix, to add to any gradient that is there.
        is_added = work.is_tied or work.micro_batches > 1
        beside = head_gradient * is_added * (1 + work.is_tied) * (not config.is_single)
        at_end = gradients + max(beside, in_first_block - head_gradient * (not is_added))
        if work.micro_batches > 1:
            at_start += gradients
        buckets = gradients * (config.strategy == "ddp")
        return state + buckets + max(at_start, at_end + self._stream)

    def _checkpoint(self, savings: Savings) -> float:
        """Return the bytes that one checkpointed block saves."""
        with_attention = self._stream * self.work.depth + savings.keeps_attention * self._attention_outputs
        return with_attention / max(self.work.blocks, 1)

    def _activations(self, savings: Savings) -> tuple[float, float, float]:
        """Return the bytes that the forward pass saves, the most held in any block, and those held in the first."""
        work, checkpointed, recomputed = self.work, savings.checkpointed_blocks, savings.recomputed_mlps
        blocks = max(work.blocks, 1)
        counts = (blocks - max(checkpointed, recomputed), max(recomputed - checkpointed, 0))
        saved = (self._saved[0] * counts[0] + self._saved[1] * counts[1]) / blocks
        checkpoints = self._checkpoint(savings) * (1 if savings.offloads_activations else checkpointed)

        def transient(recomputes: bool) -> float:
            in_mlp = self._in_mlp[recomputes]
            if savings.mlp_tile:  # The tiles share the weights' casts, and write into a gradient for all the tokens.
                in_mlp = in_mlp * savings.mlp_tile / work.tokens + self._mlp_casts + 2 * self._stream
            return max(in_mlp, self._outside_mlp)

        in_first = transient(recomputed > 0)
        if checkpointed and self._is_itemized:
            in_first += self._saved[recomputed > 0] / work.depth
        # The backward pass has freed the tensors of the later blocks before it recomputes a checkpointed one.
        in_block = checkpoints + max(saved + transient(recomputed == blocks), in_first)
        return saved + checkpoints, in_block, in_first

    def _in_head_with(self, tile: int | None) -> float:
        return 3 * self._stream + sum(_head_holds(self.work, x, self.chosen[x.name], tile) for x in self._heads)

    def _sharded_peak(self, in_head: float, in_block: float) -> float:
        """Return the peak under FSDP2, less the state. `in_head` and `in_block` are the activations held in each."""
        work, config, sent = self.work, self.parallel_config, self._sent
        block, root = 2 * work.largest_unit, 2 * work.units[-1].parameters
        trains, share = not work.options.lora, 0 if config.cpu_offload else 1 / config.shards
        # In flight are a block, its all-gather buffer and the next one's, its gradient, and two reduce-scatter buffers.
        in_flight = block + sent * (1 + (sent < block)) + 3 * block * trains
        gradients = 2 * work.trained * share
        at_start = max(in_head + sent, in_block + in_flight) + gradients * (work.micro_batches > 1)
        at_end = gradients + max(in_flight + root / 2 * trains, (root * (1.5 if work.is_tied else 1) + block) * trains)
        return root + max(at_start, at_end)


def peak_bytes(work: Workload, chosen: Chosen, parallel_config: ParallelConfig = _SINGLE) -> float:
    """Return the peak with only the savings that the options ask for."""
    return StepMemory(work, chosen, parallel_config).peak(work.asked_savings)


def gathered_bytes(work: Workload, chosen: Chosen, parallel_config: ParallelConfig) -> list[int]:
    """Return the size of each FSDP2 unit's all-gather."""

    def bytes_saved(layer: Layer) -> int:
        return layer.weights * (parallel_config.float8_all_gather and not why_gathered_plain(chosen[layer.name]))

    return [2 * unit.parameters - sum(map(bytes_saved, unit.layers)) for unit in work.units]


def _cast_cache_bytes(work: Workload, chosen: Chosen) -> float:
    """Return the size that the weight-cast cache of `fp8 train` would have, or 0 if it would save nothing."""
    if work.options.lora_base == "fp8" or not (work.options.lora or work.micro_batches > 1):
        return 0.0
    size: float = sum(2 * block.weights for block in work.fused(chosen))
    for layer in work.unfused(chosen):
        is_eager = work.fuses_experts(chosen[layer.name]) if layer.stack else not work.options.compile
        # The cache knows a weight by its address, which only the first of a model's own experts shares with its stack.
        share = 1 / layer.own.experts if layer.own else is_eager or layer.kind == "head"
        size += layer.weights * sum(map(bool, chosen[layer.name][:2])) * share
    return size


def state_bytes(work: Workload, chosen: Chosen) -> float:
    """Return the size of the weights, adapters and optimizer moments."""
    stored = sum(layer.weights for layer in work.layers if work.is_stored(layer, chosen[layer.name]))
    for_each_trained = MOMENT_BYTES[work.options.optimizer] + 2 * bool(work.options.lora)
    return 2 * work.parameters - stored + for_each_trained * work.trained


def _block_saves(work: Workload, block: Block) -> float:
    elements = 2 * block.program.opaque_elements + block.program.unfused_elements
    return work.tokens * (sum(cost.saved for cost in work.unit_costs(block)) + elements)


def _transient(work: Workload, block: Block, of_mlp: bool) -> float:
    """Return the most that the backward pass of the block's MLP, or else of another of its units, allocates."""
    pairs = zip(block.program.units, work.unit_costs(block), strict=True)
    return work.tokens * max((cost.transient for unit, cost in pairs if isinstance(unit, Mlp) == of_mlp), default=0)


def _mlp_casts(work: Workload, block: Block) -> float:
    """Return the size of the casts of a tiled MLP's weights, and of one tile's gradients of them."""
    mlps = [unit for unit in block.program.units if isinstance(unit, Mlp)]
    weights = sum(x.in_features * x.out_features for unit in mlps for x in (*unit.first, unit.down))
    return weights * (1 + 2 / 3 * (work.options.lora_base != "fp8") + 2 * work.trains(block.layers[0]))


def _layer_saves(work: Workload, layer: Layer, gemms: LinearGemms, is_sharded: bool) -> float:
    if layer.stack:
        return saved_by_experts(work, layer, gemms, is_sharded)
    (inputs, outputs), compiled = work.elements(layer), work.options.compile and not (layer.own and any(gemms))
    saved = 2 * outputs + (inputs + outputs) * SAVED_BYTES[compiled]
    saved += DORA_SAVED_BYTES * outputs * (work.adapters.is_dora and bool(work.rank(layer)))
    recasts = is_sharded or (layer.own and not work.trains(layer))
    if gemms.grad_input and not (recasts or work.is_stored(layer, gemms)):
        saved += layer.weights
    if gemms.grad_weight and work.trains(layer):
        return saved + inputs / sharing_cast(layer, gemms, compiled)
    return saved + 2 * inputs / layer.sharing_input


def _head_holds(work: Workload, layer: Layer, gemms: LinearGemms, tile: int | None) -> float:
    """Return the head's peak: the logits' gradient, plus a chunk of logits, the weight's casts or its gradient."""
    if work.rank(layer):
        return (2 + UNFUSED_LOSS_HELD_BYTES) * work.tokens * layer.out_features
    tokens, trains = tile or work.tokens, work.trains(layer)
    logits, earlier_tiles = tokens * layer.out_features, 2 * layer.weights * trains * bool(tile)
    chunk = 2 * min(logits, tokens_per_chunk(layer.out_features) * layer.out_features)
    if not gemms.grad_input:
        return earlier_tiles + 2 * logits + max(chunk, 2 * layer.weights * trains)
    span = tokens_per_gemm(tokens, layer.out_features, layer.in_features)
    beside = max(chunk, layer.weights) if span == tokens else chunk + layer.weights
    forward = logits * (span / tokens + trains) + (chunk + 2 * layer.weights if gemms.forward else beside)
    return earlier_tiles + max(forward, (logits + 2 * layer.weights) * trains)
