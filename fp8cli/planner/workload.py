"""Describes a model's layers and the step that runs on them, for the estimates of time and memory."""

import copy
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from transformers import GenerationMixin

from fp8cli.attention.support import attention_layers, has_dense_scores
from fp8cli.compat.modules import name_under_peft, tensors_of
from fp8cli.fusion.fuse import NO_FUSED_RECIPE, fusable
from fp8cli.fusion.gathering import CannotFuseError
from fp8cli.fusion.match import traced_blocks
from fp8cli.fusion.program import Program
from fp8cli.fusion.units.base import Cost, Training
from fp8cli.fusion.units.mlp import Mlp
from fp8cli.hardware.archs import Arch
from fp8cli.model.blocks import blocks_of, fsdp_units, tied_parameters
from fp8cli.model.dimensions import config_value, default_sequence
from fp8cli.model.layers import Layer
from fp8cli.model.names import without_wrappers
from fp8cli.planner.adapters import adapters_of, default_adapters
from fp8cli.planner.varlen import why_no_cu_seqlens
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.parallel import ParallelConfig
from fp8cli.plans.recipes import LinearGemms, fused_expert_gemms, fused_gemms
from fp8cli.plans.savings import Savings

BF16 = LinearGemms()
Chosen = Mapping[str, LinearGemms]  # the GEMMs that a plan gives to each layer, by name


class Batching(NamedTuple):
    """What is known of the training loop, beyond the options."""

    seq_len: int | None = None
    micro_batches: int = 1
    can_capture: bool = True  # Only `fp8 train` captures a CUDA graph.
    parallel_config: ParallelConfig = ParallelConfig()
    is_causal: bool | None = None  # None leaves it to the model's class.
    adapted: nn.Module | None = None  # a copy of the model with its adapters, if they are not the default ones


class GatheredUnit(NamedTuple):
    """The parameters that FSDP2 all-gathers together."""

    parameters: int
    layers: tuple[Layer, ...]  # those whose weight is not tied


class Block(NamedTuple):
    """A block that runs fused, and the layers inside its units."""

    program: Program
    layers: tuple[Layer, ...]
    gemms: LinearGemms

    @property
    def weights(self) -> int:
        return sum(layer.weights for layer in self.layers)

    @property
    def ends_in_mlp(self) -> bool:
        """Whether nothing after the block's MLP saves a tensor. A norm on its output would."""
        outputs = {number for x in self.program.matches if isinstance(x.unit, Mlp) for number in x.outputs}
        return bool(outputs) and not any(x.unit.norm and outputs & set(x.inputs) for x in self.program.matches)

    @property
    def reads_twice(self) -> bool:
        """Whether the forward casts have one scale for a whole tensor, which takes a pass to measure it."""
        return self.gemms.forward is not None and self.gemms.forward.scaling == "tensorwise"


class Matching(NamedTuple):
    blocks: list[Block]
    unfused: Counter[str]  # how many blocks are not fused, for each reason


class Workload:
    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        arch: Arch,
        options: PlanOptions,
        batching: Batching,
        why_no_fusion: str | None = None,
    ) -> None:
        self.model, self.layers, self.options, self.tokens = model, layers, options, options.tokens
        self.seq_len = min(self.tokens, batching.seq_len or default_sequence(model))
        self.micro_batches, self.parallel_config = batching.micro_batches, batching.parallel_config
        self.can_capture = batching.can_capture
        self.is_causal = _is_causal(model) if batching.is_causal is None else batching.is_causal
        self.units = _units(model, layers)
        self.largest_unit = max((unit.parameters for unit in self.units[:-1]), default=0)
        self.parameters = sum(p.numel() for p in model.parameters())
        adapted = batching.adapted
        self.adapters = default_adapters(layers, options) if adapted is None else adapters_of(adapted, layers)
        self.trained = self.adapters.parameters or sum(p.numel() for p in model.parameters() if p.requires_grad)
        self._as_trained = model if adapted is None else adapted
        self.is_tied = len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
        self.depth = config_value(model, "num_hidden_layers") or 1
        self.blocks = sum(1 for _ in blocks_of(model))
        self.head_weights = sum(layer.weights for layer in layers if layer.kind == "head")
        self.width = config_value(model, "hidden_size") or 0
        self.attention = attention_layers(model)
        self.dense_scores = self.tokens * self.seq_len * sum(x.heads for x in self.attention) * has_dense_scores(model)
        self.fused_gemms = fused_gemms(arch, options.forward)
        self._fused_expert_gemms = fused_expert_gemms(arch)
        self._why_no_fusion = "--no-fuse" if options.fuse is False else why_no_fusion
        if not self.fused_gemms:
            self._why_no_fusion = f"{arch.name} has no fused kernels"
        by_name = {without_wrappers(layer.name): layer for layer in layers}
        named = ((module, without_wrappers(name)) for name, module in model.named_modules())
        self._layer_of = {module: by_name[name] for module, name in named if name in by_name}
        if adapted is not None:
            self._layer_of = {adapted.get_submodule(name_under_peft(adapted, x.name)): x for x in layers}
        # These are computed at most once, for this workload and all of its variants.
        self._traced = functools.cache(functools.partial(traced_blocks, self._as_trained))
        self._why_no_cu_seqlens = functools.cache(functools.partial(why_no_cu_seqlens, model))
        self._fusions: dict[tuple[LinearGemms, ...], Matching] = {}

    def with_options(self, **changes: Any) -> "Workload":
        """Return the workload with other memory options. It shares the traces and the matches."""
        changed = copy.copy(self)
        changed.options = replace(self.options, **changes)
        return changed

    @property
    def asked_savings(self) -> Savings:
        checkpointed, recomputed = self.options.activation_checkpointing, self.options.recompute_mlp
        return Savings(checkpointed_blocks=self.blocks * checkpointed, recomputed_mlps=self.blocks * recomputed)

    def trains(self, layer: Layer) -> bool:
        return layer.name in self.adapters.trained_layers if self.options.lora else layer.trainable

    def rank(self, layer: Layer) -> int:
        """Return the rank of the layer's adapter, or 0."""
        return self.adapters.ranks.get(layer.name, 0)

    def forward_passes(self, layer: Layer) -> int:
        return 2 if self.options.activation_checkpointing and layer.kind != "head" else 1

    def elements(self, layer: Layer) -> tuple[float, float]:
        """Return the number of elements in the layer's input and output, summed over any stacked experts."""
        rows = self.tokens * layer.token_share * layer.weights / max(layer.in_features * layer.out_features, 1)
        return rows * layer.in_features, rows * layer.out_features

    @property
    def why_no_cu_seqlens(self) -> str | None:
        return self._why_no_cu_seqlens()

    @functools.cached_property
    def has_dropout(self) -> bool:
        settings = (item for module in self.model.modules() for item in vars(module).items())
        has_setting = any("dropout" in name and type(value) is float and value for name, value in settings)
        return has_setting or any(isinstance(module, nn.Dropout) and module.p for module in self._as_trained.modules())

    def fusion(self, chosen: Chosen) -> Matching:
        """Return the blocks that run fused when the layers have these GEMMs."""
        key = tuple(chosen.values())
        if key not in self._fusions:
            reason = self._why_no_fusion or (None if self.fused_gemms & set(key) else NO_FUSED_RECIPE)
            self._fusions[key] = Matching([], +Counter({reason: self.blocks})) if reason else self._match(chosen)
        return self._fusions[key]

    def _match(self, chosen: Chosen) -> Matching:
        fusion, planned = Matching([], Counter()), {module: chosen[x.name] for module, x in self._layer_of.items()}
        for traced in self._traced():
            try:
                _, program, gemms = fusable(traced, planned, self.fused_gemms)
            except CannotFuseError as reason:
                fusion.unfused[str(reason)] += 1
                continue
            layers = tuple(self._layer_of[traced.linears[linear.name]] for linear in program.linears)
            fusion.blocks.append(Block(program, layers, gemms))
        return fusion

    def fused(self, chosen: Chosen) -> list[Block]:
        return self.fusion(chosen).blocks

    def unit_costs(self, block: Block) -> list[Cost]:
        training = Training(
            self.trains(block.layers[0]),
            max(map(self.rank, block.layers)),
            block.reads_twice,
            self.options.recompute_mlp,
        )
        return [unit.cost(training) for unit in block.program.units]

    def unfused(self, chosen: Chosen) -> list[Layer]:
        inside = {layer.name for block in self.fused(chosen) for layer in block.layers}
        return [layer for layer in self.layers if layer.name not in inside]

    def fuses_experts(self, gemms: LinearGemms) -> bool:
        return gemms == self._fused_expert_gemms

    def is_stored(self, layer: Layer, gemms: LinearGemms) -> bool:
        can_be_stored = layer.kind != "head" and not layer.own  # The model's own code reads its own experts' weights.
        return self.options.lora_base == "fp8" and can_be_stored and gemms.forward is not None


def sharing_cast(layer: Layer, gemms: LinearGemms, compiled: bool) -> int:
    """Return how many layers share one cast of this layer's input: its siblings if compiled, unless delayed."""
    is_delayed = any(gemm and gemm.scaling == "delayed" for gemm in gemms)
    return layer.sharing_input if compiled and not is_delayed else 1


def _units(model: nn.Module, layers: Sequence[Layer]) -> list[GatheredUnit]:
    """Return the model's FSDP2 units, with the root last."""
    by_name, tied = {layer.name: layer for layer in layers}, tied_parameters(model)
    left = {
        module: by_name[name]
        for name, module in model.named_modules()
        if name in by_name and by_name[name].kind != "experts" and id(tensors_of(module).get("weight")) not in tied
    }
    units = [
        GatheredUnit(sum(p.numel() for p in unit.parameters()), tuple(left.pop(x) for x in unit.modules() if x in left))
        for unit in fsdp_units(model)
    ]
    outside = sum(p.numel() for p in model.parameters()) - sum(unit.parameters for unit in units)
    return [*units, GatheredUnit(outside, tuple(left.values()))]


def _is_causal(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    return isinstance(model, GenerationMixin) and not getattr(config, "is_encoder_decoder", False)
