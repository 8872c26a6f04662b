"""Estimates the time of a training step from shapes and a card's datasheet.

The constants describe an H100 and are applied to every card; docs/performance.md says how far to trust them.
"""

import copy
import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from fp8cli.fusion.units.mlp import Mlp
from fp8cli.hardware.archs import named_card_memory
from fp8cli.hardware.scalings import MOST_GROUPS, multiple_of
from fp8cli.hardware.target import Target, host_memory
from fp8cli.kernels.layouts import padded
from fp8cli.model.layers import Layer
from fp8cli.planner import fast_path
from fp8cli.planner.adapters import DORA_OUTPUT_BYTES, DORA_WEIGHT_BYTES, UNFUSED_LOSS_BYTES
from fp8cli.planner.attention_cost import FORWARD_SHARE, attention_seconds
from fp8cli.planner.expert_cost import seconds_of_experts, seconds_of_fused_experts
from fp8cli.planner.fitting import SHARE_OF_LIMIT, Candidate, Limits, fit
from fp8cli.planner.memory import GIB, StepMemory, peak_bytes
from fp8cli.planner.runnable import runs_grouped
from fp8cli.planner.step_time import StepTime
from fp8cli.planner.strategy import USABLE_SHARE, footprint
from fp8cli.planner.workload import BF16, Batching, Block, Chosen, Workload, sharing_cast
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.plan import Feature, Prediction
from fp8cli.plans.recipes import GemmConfig, LinearGemms
from fp8cli.plans.savings import MemoryFit

CALIBRATED_CARDS = ("h100",)

# Shares of the datasheet's rates that real kernels reach.
BF16_EFFICIENCY = 0.70
FLOAT8_EFFICIENCY = 0.64
FUSED_EFFICIENCY = 0.68  # Fused blocks use fast accumulation in every GEMM.
BANDWIDTH_EFFICIENCY = 0.86
GEMM_LATENCY = 8e-6
CAST_LATENCY = 5e-6
# Each scaling's GEMM rate relative to tensorwise, forward and backward. MX is unmeasured, and assumed to be as fast.
RELATIVE_RATES = {"rowwise": (1.0, 0.94), "blockwise": (0.82, 0.89)}

# Keyed by --compile: the bytes that norms, activations and residuals move per element entering or leaving a linear.
ELEMENTWISE_BYTES = {True: 7.0, False: 26.0}
ADAPTER_BYTES, FUSED_ADAPTER_BYTES = 8.0, 5.0  # LoRA adds this many.
# The host's time to launch one layer's share of a step. A step takes the longer of the host's and the GPU's.
HOST_SECONDS = {True: 310e-6, False: 660e-6}
FLOAT8_HOST_SECONDS = {True: 490e-6, False: 710e-6}  # A float8 layer adds this.
FUSED_HOST_SECONDS = 110e-6  # for each kernel of a fused unit
EXPERTS_HOST_SECONDS = {False: 2e-3, True: 5e-3}  # keyed by float8
ADAPTER_HOST_FACTOR = 1.8
FUSED_LATENCY = 3e-6  # for each kernel of a fused unit
# The bytes that the model's own ops move in a fused block, forward and backward, per element that they write.
UNFUSED_BYTES = 14
# Another framework's loop waits for the GPU in every step, so the host cannot launch a forward pass ahead of it.
FRAMEWORK_HOST_FACTOR = {True: 1.0, False: 1.2}

# Bytes per parameter. AdamW reads four values and writes three, and the norm reads one; torch clips in a further pass.
# 8-bit AdamW moves less, but its arithmetic takes as long.
OPTIMIZER_BYTES = {"adamw": 16, "adamw-8bit": 16, "torch": 24}
ACCUMULATION_BYTES = 6

CONTEXT_GIB = 1.5  # A card's memory that torch's allocator cannot have.
HOST_SHARE = 0.8  # Offloading may pin this much of the host's memory.


def _why_no_exact_fusion(options: PlanOptions, in_framework: bool, chooses_savings: bool) -> str | None:
    """Return why the blocks stay unfused under --forward bf16, where a unit fuses only its backward pass."""
    if options.forward != "bf16":
        return None
    if in_framework and options.compile:
        return "an exact forward pass must round as the script's compiled code does"
    if options.recompute_mlp:
        return "--forward bf16 saves gate and up"
    return "fp8 train compiles them under --forward bf16" if chooses_savings else None


class CostModel:
    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        target: Target,
        options: PlanOptions,
        in_framework: bool = False,
        batching: Batching | None = None,
        chooses_savings: bool = False,
        why_no_fusion: str | None = None,
    ) -> None:
        """Set up the rates. `in_framework` means someone else's training loop, with its own loss and optimizer."""
        self.in_framework, self.arch, self.card = in_framework, target.arch, target.card
        self.target, self.chooses_savings = target, chooses_savings
        self._optimizer = "torch" if in_framework else options.optimizer
        why_no_fusion = why_no_fusion or _why_no_exact_fusion(options, in_framework, chooses_savings)
        self.work = work = Workload(model, layers, target.arch, options, batching or Batching(), why_no_fusion)
        self.options, card = options, target.card
        # A card that the table does not know borrows a relative's figures, and may have much less memory.
        own = target.gpu and target.gpu.arch == target.arch and target.gpu.memory_gib
        self.memory_gb = named_card_memory(options.arch) or own or card.memory_gb
        self.bf16_rate = card.bf16_tflops * 1e12 * BF16_EFFICIENCY
        self.float8_peak = (card.float8_tflops or card.bf16_tflops) * 1e12
        self.bandwidth = card.bandwidth_tbs * 1e12 * BANDWIDTH_EFFICIENCY
        self.attention_seconds = attention_seconds(work, card.bf16_tflops * 1e12, self.bandwidth)

    def layer_speedup(self, layer: Layer, gemms: LinearGemms, *, padding: bool = True) -> float:
        """Return the layer's speedup over bf16 in GPU time, casts included."""
        compiled = self.options.compile
        return self.layer_seconds(layer, BF16, compiled) / self.layer_seconds(layer, gemms, compiled, padding)

    def block_speedup(self, block: Block) -> float:
        """Return the fused block's speedup over unfused bf16 in GPU time."""
        compiled = self.options.compile
        apart = sum(self.layer_seconds(x, BF16, compiled) + self._elementwise(x, compiled) for x in block.layers)
        return apart / self._block_seconds(block, weight_casts=1.0)

    def why_compiler_is_faster(self, gemms: LinearGemms) -> str | None:
        """Return why a script that compiles should keep its blocks unfused, unless the user has decided."""
        if not (self.in_framework and self.options.compile and self.options.fuse is None) or self.target.emulated:
            return None
        blocks = self.work.fused({layer.name: BF16 if layer.obstacle else gemms for layer in self.work.layers})
        gpu = self.attention_seconds + sum(self._block_seconds(block, weight_casts=1.0) for block in blocks)
        if sum(map(self._launch_seconds, blocks)) <= gpu:
            return None
        return (
            f"at {self.work.tokens} tokens a batch the GPU would wait for the units' launches, so the script's "
            "compiler gets the blocks; --tokens or --fuse changes that"
        )

    def predict(self, chosen: Sequence[LinearGemms]) -> Prediction:
        """Predict a step's speed and memory. `chosen` has the GEMMs of each layer, in order."""
        work, compiled = self.work, self.options.compile
        gemms_of = {layer.name: gemms for layer, gemms in zip(work.layers, chosen, strict=True)}
        plain = dict.fromkeys(gemms_of, BF16)
        per_gpu = footprint(work, gemms_of, self.memory_gb)
        parallel_config = per_gpu.parallel_config
        time, memory = self._step_time(gemms_of, compiled, self._optimizer), StepMemory(work, gemms_of, parallel_config)
        memory_fit, (savings, caches_casts, peak) = self._fit(memory, time)
        per_gpu = per_gpu._replace(host_gib=round(per_gpu.host_gib + memory.host_bytes(savings) / GIB, 2))
        # A plan without float8 claims no gain from our optimizer or the CUDA graph.
        has_float8, why_no_graph = any(map(any, chosen)), fast_path.why_savings_forbid(work, savings)
        claimed = time.seconds(savings, caches_casts) if has_float8 else self._asked_seconds(plain, compiled, "torch")
        total = in_float8 = 0.0
        for layer, gemms in zip(work.layers, chosen, strict=True):
            for gemm in gemms if work.trains(layer) else gemms[:2]:
                total += layer.weights * layer.token_share
                in_float8 += layer.weights * layer.token_share if gemm else 0
        return Prediction(
            coverage=round(in_float8 / total, 4) if total else 0.0,
            speedup=round(self._asked_seconds(plain, True, "torch") / claimed, 3),
            float8_gain=self.float8_gain(chosen),
            memory_gib=round(peak / GIB, 2),
            bf16_memory_gib=round(peak_bytes(work, plain, parallel_config) / GIB, 2),
            fused_blocks=len(work.fused(gemms_of)),
            caches_casts=caches_casts,
            waits_for_host=time.host(savings) > time.gpu(savings, caches_casts),
            footprint=per_gpu,
            fused_units=dict(Counter(x.label for block in work.fused(gemms_of) for x in block.program.units)),
            unfused_blocks=dict(work.fusion(gemms_of).unfused),
            cuda_graph=Feature(False, why_no_graph) if why_no_graph else self._cuda_graph(gemms_of),
            packing=Feature(False, "the framework makes the batches") if self.in_framework else fast_path.packing(work),
            card_gb=round(self.memory_gb, 1),
            fit=memory_fit,
            seconds=time.seconds(savings, caches_casts),
            cast_cache_bytes=memory.cast_cache * caches_casts,
        )

    def float8_gain(self, chosen: Sequence[LinearGemms]) -> float:
        """Return the step's speedup over the same loop in bf16, each with only the savings that were asked for."""
        gemms_of = {layer.name: gemms for layer, gemms in zip(self.work.layers, chosen, strict=True)}
        settings, is_reused = (self.options.compile, self._optimizer), self.options.lora or self.work.micro_batches > 1
        may_cache = not (self.in_framework or self.options.saves_memory or self.work.parallel_config.is_sharded)
        seconds = self._asked_seconds(gemms_of, *settings, bool(is_reused and may_cache))
        return round(self._asked_seconds(dict.fromkeys(gemms_of, BF16), *settings) / seconds, 3)

    def _fit(self, memory: StepMemory, time: StepTime) -> tuple[MemoryFit, Candidate]:
        asked, ranks = self.work.asked_savings, memory.parallel_config
        if self.in_framework or not (self.chooses_savings or self.options.max_memory):
            return MemoryFit(asked), Candidate(asked, False, memory.peak(asked))
        card = self.memory_gb - CONTEXT_GIB if ranks.is_single else USABLE_SHARE / SHARE_OF_LIMIT * self.memory_gb
        host = math.inf if self.target.emulated else HOST_SHARE * host_memory() * ranks.machines / ranks.processes
        return fit(memory, Limits(min(card, self.options.max_memory or card) * GIB, host), time.seconds)

    def _with_options(self, **changes: bool) -> "CostModel":
        changed = copy.copy(self)
        changed.work = self.work.with_options(**changes)
        changed.options = changed.work.options
        return changed

    def _gemm_seconds(self, flops: float, rate: float, traffic: float) -> float:
        return GEMM_LATENCY + max(flops / rate, traffic / self.bandwidth)

    def layer_seconds(
        self, layer: Layer, gemms: LinearGemms, compiled: bool, padding: bool = True, weight_casts: float = 1.0
    ) -> float:
        work = self.work
        if layer.stack:
            is_grouped = layer.stack.experts <= MOST_GROUPS and runs_grouped(gemms, self.target)
            rates = self.card.bf16_tflops * 1e12, self.float8_peak, self.bandwidth
            if work.fuses_experts(gemms):
                return seconds_of_fused_experts(work, layer, weight_casts, rates)
            return seconds_of_experts(work, layer, gemms, compiled, is_grouped, rates)
        if layer.own:
            return self._own_experts_seconds(layer, gemms, compiled, padding)
        (inputs, outputs), passes = work.elements(layer), work.forward_passes(layer)
        flops = 2 * work.tokens * layer.token_share * layer.weights
        forward, grad_input, grad_weight = gemms if work.trains(layer) else gemms._replace(grad_weight=None)

        def gemm(float8: GemmConfig | None, read: float, written: float, is_backward: bool = True) -> float:
            if float8 is None:
                return self._gemm_seconds(flops, self.bf16_rate, 2 * (read + written))
            traffic, padded_flops, multiple = read + 2 * written, flops, multiple_of(self.arch, float8.scaling)
            if padding and (misfits := layer.misfits(multiple)):
                # Cutting the padding off copies the result, except in the fused loss.
                traffic += written * 4 * (layer.kind != "head" or self.in_framework)
                padded_flops *= math.prod(padded(size, multiple) / size for size in misfits.values())
            rate = self.float8_peak * FLOAT8_EFFICIENCY * RELATIVE_RATES.get(float8.scaling, (1, 1))[is_backward]
            return self._gemm_seconds(padded_flops, rate, traffic)

        def cast(elements: float, straight: GemmConfig | None, transposed: GemmConfig | None, is_weight: bool) -> float:
            scalings = [use.scaling for use in (straight, transposed) if use]
            # When compiled, row amaxes mostly come from the kernel that made the tensor.
            fused = compiled and not is_weight and not (transposed and transposed.scaling == "rowwise")
            kernels = {"amax" if scaling in ("tensorwise", "rowwise") else scaling for scaling in scalings}
            reads = len(kernels) + ("amax" in kernels) * (0.25 if fused else 1)
            return len(kernels) * CAST_LATENCY + elements * (2 * reads + len(scalings)) / self.bandwidth

        seconds = passes * gemm(forward, inputs + layer.weights, outputs, is_backward=False)
        seconds += gemm(grad_input, outputs + layer.weights, inputs)
        if work.trains(layer):
            seconds += gemm(grad_weight, inputs + outputs, layer.weights)
        seconds += passes * cast(inputs, forward, grad_weight, False) / sharing_cast(layer, gemms, compiled)
        seconds += passes * cast(layer.weights, forward, grad_input, True)
        # The fused loss writes its gradient in float8 to begin with, if that serves both backward GEMMs.
        if layer.kind != "head" or self.in_framework or gemms.grad_input != gemms.grad_weight:
            seconds += cast(outputs, grad_input, grad_weight, False)
        return seconds

    def _own_experts_seconds(self, layer: Layer, gemms: LinearGemms, compiled: bool, padding: bool) -> float:
        """Time each matrix of a model's own experts as a linear. In float8, the code around them is not compiled."""
        assert layer.own
        linears = (
            replace(layer, in_features=i, out_features=o, weights=i * o, own=None) for i, o in layer.own.projections
        )
        seconds = layer.own.experts * sum(self.layer_seconds(x, gemms, False, padding) for x in linears)
        return seconds + any(gemms) * (self._elementwise(layer, False) - self._elementwise(layer, compiled))

    def _elementwise(self, layer: Layer, compiled: bool) -> float:
        """Return the layer's share of the norms, activations and residuals. That of experts is in their own time."""
        if layer.stack:
            return 0.0
        inputs, outputs = self.work.elements(layer)
        each = ELEMENTWISE_BYTES[compiled] + ADAPTER_BYTES * bool(self.work.rank(layer))
        # The loss reads the logits twice and writes their gradient.
        traffic = 6 * outputs if layer.kind == "head" else (inputs + outputs) * each
        if self.work.rank(layer):
            traffic += UNFUSED_LOSS_BYTES * outputs * (layer.kind == "head")
            traffic += (DORA_WEIGHT_BYTES * layer.weights + DORA_OUTPUT_BYTES * outputs) * self.work.adapters.is_dora
        return (self.work.forward_passes(layer) + 2) / 3 * traffic / self.bandwidth

    def _block_seconds(self, block: Block, weight_casts: float) -> float:
        """Return a fused block's GPU time. `weight_casts` is the share of passes that cast the weights."""
        work, tokens, rate = self.work, self.work.tokens, self.float8_peak * FUSED_EFFICIENCY
        trains, passes = work.trains(block.layers[0]), work.forward_passes(block.layers[0])
        seconds, elements = 0.0, 0
        adapted_share = sum(bool(work.rank(layer)) for layer in block.layers) / len(block.layers)
        stops_short = self.options.recompute_mlp and block.ends_in_mlp  # Checkpointing then does not rerun the MLP.
        for unit in block.program.units:
            for index, group in enumerate(unit.gemms):
                inputs, outputs = group[0].in_features, sum(linear.out_features for linear in group)
                weights, again = inputs * outputs, self.options.recompute_mlp and isinstance(unit, Mlp) and index == 0
                forwards = 1 if stops_short and isinstance(unit, Mlp) else passes
                traffics = [weights + tokens * (inputs + 2 * outputs)] * (forwards + again)
                if not block.gemms.forward:  # The model's own bf16 GEMMs and elementwise kernels run.
                    own = sum(self._gemm_seconds(2 * tokens * weights, self.bf16_rate, 2 * x) for x in traffics)
                    elementwise = forwards * tokens * (inputs + outputs) * ELEMENTWISE_BYTES[False] / 3
                    seconds, traffics = seconds + own + elementwise / self.bandwidth, []
                traffics += [weights + tokens * (2 * inputs + outputs)]
                traffics += [2 * weights + tokens * (inputs + outputs)] * trains
                seconds += sum(self._gemm_seconds(2 * tokens * weights, rate, traffic) for traffic in traffics)
                elements += inputs + outputs

        costs, repeats = work.unit_costs(block), (passes + 2) / 3
        per_token = sum(passes * cost.forward + cost.backward for cost in costs)
        per_token += UNFUSED_BYTES * block.program.unfused_elements * repeats
        per_token += FUSED_ADAPTER_BYTES * elements * repeats * adapted_share
        casts = block.weights * (passes * (3 + 2 * block.reads_twice) + 3) * weight_casts
        seconds += FUSED_LATENCY * sum(cost.launches for cost in costs) * repeats
        return seconds + (tokens * per_token + casts) / self.bandwidth

    def _asked_seconds(self, chosen: Chosen, compiled: bool, optimizer: str, caches_casts: bool = False) -> float:
        return self._step_time(chosen, compiled, optimizer).seconds(self.work.asked_savings, caches_casts)

    def _step_time(self, chosen: Chosen, compiled: bool, optimizer: str) -> StepTime:
        """With torch's optimizer the loop is not ours, and has no CUDA graph."""

        @functools.cache
        def uniform(checkpointed: bool, recomputed: bool, caches_casts: bool) -> tuple[float, float]:
            cost = self._with_options(activation_checkpointing=checkpointed, recompute_mlp=recomputed)
            return cost._gpu_seconds(chosen, compiled, optimizer, caches_casts), cost._host_seconds(chosen, compiled)

        has_graph = optimizer != "torch" and self._cuda_graph(chosen).is_used
        return StepTime(self.work, uniform, has_graph, FORWARD_SHARE * self.attention_seconds, self.bandwidth)

    def _cuda_graph(self, chosen: Chosen) -> Feature:
        if self.in_framework:
            return Feature(False, "only fp8 train captures one")
        return fast_path.cuda_graph(self.work, chosen, self.target)

    def _gpu_seconds(self, chosen: Chosen, compiled: bool, optimizer: str, caches_casts: bool) -> float:
        work = self.work
        updating = OPTIMIZER_BYTES[optimizer] + ACCUMULATION_BYTES * (work.micro_batches - 1)
        attention = self.attention_seconds * (1 + FORWARD_SHARE * self.options.activation_checkpointing)
        gpu = GEMM_LATENCY + attention + work.trained * updating / work.micro_batches / self.bandwidth
        weight_casts = (0.0 if self.options.lora else 1 / work.micro_batches) if caches_casts else 1.0
        weight_casts /= 3 if self.options.lora_base == "fp8" else 1  # they are only transposed
        for block in work.fused(chosen):
            gpu += self._block_seconds(block, weight_casts)
        for layer in work.unfused(chosen):
            gpu += self.layer_seconds(layer, chosen[layer.name], compiled, weight_casts=weight_casts)
            gpu += self._elementwise(layer, compiled)
        return gpu

    def _launch_seconds(self, block: Block) -> float:
        """Return the host's time for a fused block. In a framework, a frozen block is taken to have adapters."""
        has_adapters = self.options.lora or (self.in_framework and not self.work.trains(block.layers[0]))
        launches = sum(cost.launches for cost in self.work.unit_costs(block)) + len(block.layers)
        return launches * FUSED_HOST_SECONDS * (ADAPTER_HOST_FACTOR if has_adapters else 1)

    def _host_seconds(self, chosen: Chosen, compiled: bool) -> float:
        work = self.work
        launching = [(block.layers[0], self._launch_seconds(block)) for block in work.fused(chosen)]
        for layer in work.unfused(chosen):
            is_float8 = any(chosen[layer.name])
            plain = HOST_SECONDS[compiled] + FLOAT8_HOST_SECONDS[compiled] * is_float8
            if layer.own and is_float8:
                plain = HOST_SECONDS[compiled] + FLOAT8_HOST_SECONDS[False] * layer.own.matmuls
            launching.append((layer, EXPERTS_HOST_SECONDS[is_float8] if layer.stack else plain))
        host = sum((work.forward_passes(layer) + 2) / 3 * seconds for layer, seconds in launching)
        return host * (FRAMEWORK_HOST_FACTOR[compiled] if self.in_framework else 1)
