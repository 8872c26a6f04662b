"""Describes a model's LoRA adapters for the estimates, and what those that leave the fused path cost."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from fp8cli.compat.modules import name_under_peft, peft_copies, unwrapped
from fp8cli.model.layers import BLOCK_KINDS, Layer, head_of
from fp8cli.plans.options import PlanOptions

# peft's DoRA builds the adapted weight in every pass, to take its norms. These are the bytes that it moves for each
# element of the weight, and those that it moves and saves for each element of the output.
DORA_WEIGHT_BYTES, DORA_OUTPUT_BYTES, DORA_SAVED_BYTES = 14, 10, 2
# A loss that is not fused moves and holds these further bytes for each logit, mostly in float32.
UNFUSED_LOSS_BYTES, UNFUSED_LOSS_HELD_BYTES = 40, 10


class Adapters(NamedTuple):
    ranks: Mapping[str, int]  # by the name of each layer that has an adapter
    parameters: int  # all that train
    trained_layers: frozenset[str] = frozenset()  # those that train in full
    is_dora: bool = False


def default_adapters(layers: Sequence[Layer], options: PlanOptions) -> Adapters:
    """Return the adapters of `--lora` alone, without importing peft."""
    if not options.lora:
        return Adapters({}, 0)
    sizes = {x.name: x.in_features + x.out_features for x in layers if x.kind in BLOCK_KINDS}
    if options.lora_experts:
        sizes |= {x.name: x.stack.experts * sum(map(sum, x.stack.projections)) for x in layers if x.stack}
    return Adapters(dict.fromkeys(sizes, options.lora), options.lora * sum(sizes.values()))


def adapters_of(adapted: nn.Module, layers: Sequence[Layer]) -> Adapters:
    """Read the adapters off a model that peft has changed. `layers` have the names from before that."""
    wrappers: dict[str, Any] = {layer.name: adapted.get_submodule(layer.name) for layer in layers}
    ranks = {name: x.r["default"] for name, x in wrappers.items() if "default" in getattr(x, "r", ())}
    copies = {copy for _, copy in peft_copies(adapted)}
    running = {name: adapted.get_submodule(name_under_peft(adapted, name)) for name in wrappers}
    trained = frozenset(name for name, module in running.items() if copies.intersection(module.parameters()))
    is_dora = any(wrappers[name].use_dora.get("default") for name in ranks)
    return Adapters(ranks, sum(x.numel() for x in adapted.parameters() if x.requires_grad), trained, is_dora)


def adapts_head(adapted: nn.Module) -> bool:
    head = head_of(adapted)
    return head is not None and hasattr(head, "lora_A") and unwrapped(head) is not head
