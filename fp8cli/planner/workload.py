"""Describes a model's layers and the step that runs on them, for the estimates of time and memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from fp8cli.compat.modules import tensors_of
from fp8cli.fusion.fuse import fusable_blocks
from fp8cli.hardware.archs import Arch
from fp8cli.model.blocks import fsdp_units, tied_parameters
from fp8cli.model.dimensions import config_value, default_sequence
from fp8cli.model.layers import BLOCK_KINDS, Layer
from fp8cli.model.names import without_wrappers
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.parallel import ParallelConfig
from fp8cli.plans.recipes import LinearGemms, fused_gemms

BF16 = LinearGemms()
Chosen = Mapping[str, LinearGemms]  # the GEMMs that a plan gives to each layer, by name


class Batching(NamedTuple):
    """What is known of the training loop, beyond the options."""

    seq_len: int | None = None
    micro_batches: int = 1
    can_capture: bool = True  # Only `fp8 train` captures a CUDA graph.
    parallel_config: ParallelConfig = ParallelConfig()


class Unit(NamedTuple):
    """The parameters that FSDP2 all-gathers together."""

    parameters: int
    layers: tuple[Layer, ...]  # those whose weight is not tied


class Block:
    """The sizes of a block that can be fused. Its layers are q, k, v, o, gate, up and down."""

    def __init__(self, layers: Sequence[Layer], has_head_norms: bool) -> None:
        self.layers, self.has_head_norms = layers, has_head_norms
        self.width, self.attended, self.inner = (layers[index].in_features for index in (0, 3, 6))
        self.qkv = sum(layer.out_features for layer in layers[:3])
        self.weights = sum(layer.weights for layer in layers)
        # These are the in and out features of its four GEMMs: qkv, o, gate with up, and down.
        width = self.width
        self.gemms = [(width, self.qkv), (self.attended, width), (width, 2 * self.inner), (self.inner, width)]


class Workload:
    def __init__(
        self, model: nn.Module, layers: Sequence[Layer], arch: Arch, options: PlanOptions, batching: Batching
    ) -> None:
        self.layers, self.options, self.tokens = layers, options, options.tokens
        self.seq_len = min(self.tokens, batching.seq_len or default_sequence(model))
        self.micro_batches, self.parallel_config = batching.micro_batches, batching.parallel_config
        self.can_capture = batching.can_capture and self.parallel_config.is_single
        self.units = _units(model, layers)
        self.parameters = sum(p.numel() for p in model.parameters())
        if options.lora:
            self.trained = sum(options.lora * (x.in_features + x.out_features) for x in layers if x.kind in BLOCK_KINDS)
        else:
            self.trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self.is_tied = len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
        self.depth = config_value(model, "num_hidden_layers") or 1
        self.width = config_value(model, "hidden_size") or 0
        heads = config_value(model, "num_attention_heads") or 0
        self.head_size = config_value(model, "head_dim") or self.width // max(heads, 1)
        self.attended = heads * self.head_size
        self.fused_gemms = fused_gemms(arch)
        self.blocks = [] if options.fuse is False or not self.fused_gemms else _blocks(model, layers)

    def trains(self, layer: Layer) -> bool:
        return layer.trainable and not self.options.lora

    def forward_passes(self, layer: Layer) -> int:
        return 2 if self.options.activation_checkpointing and layer.kind != "head" else 1

    def elements(self, layer: Layer) -> tuple[float, float]:
        """Return the number of elements in the layer's input and output, summed over any stacked experts."""
        rows = self.tokens * layer.token_share * layer.weights / max(layer.in_features * layer.out_features, 1)
        return rows * layer.in_features, rows * layer.out_features

    def fused(self, chosen: Chosen) -> list[Block]:
        kinds = ({chosen[layer.name] for layer in block.layers} for block in self.blocks)
        return [x for x, kind in zip(self.blocks, kinds, strict=True) if len(kind) == 1 and kind <= self.fused_gemms]

    def unfused(self, chosen: Chosen) -> list[Layer]:
        inside = {layer.name for block in self.fused(chosen) for layer in block.layers}
        return [layer for layer in self.layers if layer.name not in inside]

    def is_stored(self, layer: Layer, gemms: LinearGemms) -> bool:
        return self.options.lora_base == "fp8" and layer.kind in BLOCK_KINDS and gemms.forward is not None


def sharing_cast(layer: Layer, gemms: LinearGemms, compiled: bool) -> int:
    """Return how many layers share one cast of this layer's input: its siblings if compiled, unless delayed."""
    is_delayed = any(gemm and gemm.scaling == "delayed" for gemm in gemms)
    return layer.sharing_input if compiled and not is_delayed else 1


def _units(model: nn.Module, layers: Sequence[Layer]) -> list[Unit]:
    """Return the model's FSDP2 units, with the root last."""
    by_name, tied = {layer.name: layer for layer in layers}, tied_parameters(model)
    left = {
        module: by_name[name]
        for name, module in model.named_modules()
        if name in by_name and by_name[name].kind != "experts" and id(tensors_of(module).get("weight")) not in tied
    }
    units = [
        Unit(sum(p.numel() for p in unit.parameters()), tuple(left.pop(x) for x in unit.modules() if x in left))
        for unit in fsdp_units(model)
    ]
    outside = sum(p.numel() for p in model.parameters()) - sum(unit.parameters for unit in units)
    return [*units, Unit(outside, tuple(left.values()))]


def _blocks(model: nn.Module, layers: Sequence[Layer]) -> list[Block]:
    by_name, blocks = {without_wrappers(layer.name): layer for layer in layers}, []
    names = {module: without_wrappers(name) for name, module in model.named_modules()}
    for _, _, parts, _ in fusable_blocks(model) if layers else ():
        own = [by_name[names[linear]] for linear in parts.linears if names[linear] in by_name]
        if len(own) == len(parts.linears):
            blocks.append(Block(own, parts.norms[2] is not None))
    return blocks
