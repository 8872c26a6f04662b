"""Finds the layers of a model that run GEMMs: linears, stacked experts and the head."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fp8cli.compat.modules import tensors_of
from fp8cli.hardware.archs import MULTIPLE
from fp8cli.model.experts import ExpertStack, own_stacks, projection_names, stack_of, weights_of
from fp8cli.model.linear_subclasses import adds_own_bias
from fp8cli.model.names import without_wrappers
from fp8cli.model.obstacles import UNKNOWN_CLASS, obstacle_of_experts, obstacle_of_linear
from fp8cli.model.own_experts import OwnExperts, describe_own_experts
from fp8cli.model.sites import EXPERT_COUNT, EXPERTS_PER_TOKEN, ModuleSite, sites_of
from fp8cli.model.usage import children_sharing_input

BLOCK_KINDS = ("linear", "conv1d")  # LoRA adapts these kinds, and may store them in float8.
_IN_A_BLOCK = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    in_features: int
    out_features: int
    weights: int  # elements
    trainable: bool
    obstacle: str | None  # why it can never be converted
    token_share: float = 1.0  # the share of the tokens that each weight sees: under 1 for experts
    sharing_input: int = 1  # how many layers read its input
    stack: ExpertStack | None = None  # set for experts that transformers' registry runs
    own: OwnExperts | None = None  # set for other stacked experts, if their matmuls can be replaced
    adds_own_bias: bool = False  # Its output may then change in the last bit, even with a bf16 forward GEMM.

    @property
    def has_fusable_experts(self) -> bool:
        return bool(self.stack and self.stack.gate and not self.misfits(MULTIPLE))

    def misfits(self, multiple: int) -> dict[str, int]:
        sizes = {"in_features": self.in_features, "out_features": self.out_features}
        if self.stack:  # With a gate, the inner size is half of the first projection's output.
            sizes["inner size"] = self.stack.projections[1][0]
        elif self.own:
            others = {size for shape in self.own.projections for size in shape} - set(sizes.values())
            sizes |= {"inner size" if len(others) == 1 else f"size {i}": x for i, x in enumerate(sorted(others), 3)}
        return {name: size for name, size in sizes.items() if size % multiple}


@dataclass(frozen=True)
class Hints:
    """What a plugin knows of a model beyond its modules."""

    head: nn.Module | None = None
    leave: Mapping[nn.Module, str] = field(default_factory=dict)  # modules to skip with their children, and why
    known: Collection[type] = ()  # further classes that can be converted


def head_of(model: nn.Module) -> nn.Module | None:
    try:
        head = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def embedding_and_head(model: Any) -> list[Any]:
    """Return the token embedding and, unless the model is a classifier, the head."""
    return [module for module in (model.get_input_embeddings(), head_of(model)) if module is not None]


def find_layers(model: nn.Module, hints: Hints | None = None) -> list[Layer]:
    """Return the model's layers. With hints, they get the names that they had before a framework wrapped them."""
    known = hints or Hints(head_of(model))
    found = (_experts_at(x, known) or _own_experts_at(x, known) or _linear_at(x, known) for x in sites_of(model))
    return [replace(layer, name=without_wrappers(layer.name)) if hints else layer for layer in found if layer]


def _expert_share(site: ModuleSite) -> float:
    count, per_token = site.setting(EXPERT_COUNT), site.setting(EXPERTS_PER_TOKEN)
    return min(1.0, (per_token or 1) / count) if count else 1.0


def _experts_at(site: ModuleSite, hints: Hints) -> Layer | None:
    stack = stack_of(site.module)
    if stack is None:
        return None
    weights = weights_of(site.module)
    return Layer(
        site.name,
        "experts",
        *stack.projections[0],
        weights=sum(weight.numel() for weight in weights),
        trainable=weights[0].requires_grad,
        obstacle=_reason_to_leave(site, hints) or obstacle_of_experts(site),
        token_share=min(1.0, (site.setting(EXPERTS_PER_TOKEN) or 1) / max(stack.experts, 1)),
        stack=stack,
    )


def _own_experts_at(site: ModuleSite, hints: Hints) -> Layer | None:
    """Find experts that a model stacks its own way: [experts, out, in], transposed, or flattened to 2D."""
    module, label = site.module, f"{site.name} {type(site.module).__name__}".lower()
    if "expert" not in label or re.search("router|gating|norm$", label) or isinstance(module, nn.Linear | nn.Embedding):
        return None
    stacks, count = own_stacks(module), site.setting(EXPERT_COUNT)
    if not stacks or not count or stacks[0].shape[0] % count:
        return None
    first = stacks[0]
    out_features, in_features = first.shape[-2] // (count if first.ndim == 2 else 1), first.shape[-1]
    # The proof and the casts reach the stacks through `weights_of`, which must therefore list them all.
    own = describe_own_experts(site, count) if len(weights_of(module)) == len(stacks) else None
    if own:
        in_features, out_features = own.projections[0]
    elif getattr(module, "is_transposed", False):
        in_features, out_features = out_features, in_features
    unknown = f"{type(module).__name__} does not use transformers' registry of experts, and its matmuls are not known"
    return Layer(
        site.name,
        "experts",
        in_features,
        out_features,
        weights=sum(stack.numel() for stack in stacks),
        trainable=first.requires_grad,
        obstacle=_reason_to_leave(site, hints) or obstacle_of_experts(site) or (None if own else unknown),
        token_share=own.token_share if own else _expert_share(site),
        own=own,
    )


def _linear_at(site: ModuleSite, hints: Hints) -> Layer | None:
    module = site.module
    weight = _own_matrix(site)
    if weight is None:
        return None
    out_features, in_features = weight.shape if weight.ndim == 2 else (0, 0)
    if isinstance(module, Conv1D):
        in_features, out_features = out_features, in_features
    # A quantized weight is packed into another shape; the attributes stay true.
    in_features = getattr(module, "in_features", in_features)
    out_features = getattr(module, "out_features", out_features)
    is_routed = re.search(r"(^|\.)experts\.(expert_)?\d+\.", site.name)
    # An adapter wraps the head, whose GEMM then runs in its base layer.
    is_head = module is hints.head or (site.name.endswith(".base_layer") and site.ancestors[-1] is hints.head)
    return Layer(
        site.name,
        "head" if is_head else "conv1d" if isinstance(module, Conv1D) else "linear",
        int(in_features),
        int(out_features),
        weights=int(in_features * out_features),
        trainable=weight.requires_grad,
        obstacle=_reason_to_leave(site, hints) or obstacle_of_linear(site, weight, out_features, hints.known),
        token_share=_expert_share(site) if is_routed else 1.0,
        sharing_input=children_sharing_input(site.ancestors[-1], site.name.rpartition(".")[2]) if site.name else 1,
        adds_own_bias=adds_own_bias(module),
    )


def _own_matrix(site: ModuleSite) -> torch.Tensor | None:
    """Return the weight of a module that is, or acts as, a linear layer. A wrapper has none of its own."""
    module = site.module
    if isinstance(module, nn.Linear | Conv1D):
        return getattr(module, "weight", None)  # FSDP1 removes the attribute.
    if isinstance(module, nn.MultiheadAttention):
        return module.in_proj_weight
    own = tensors_of(module)
    weight = own.get("weight", own.get("qweight"))
    looks_linear = hasattr(module, "in_features") or re.search("Linear|Router|Gate$|Gating", type(module).__name__)
    return weight if weight is not None and weight.ndim == 2 and looks_linear else None


def _reason_to_leave(site: ModuleSite, hints: Hints) -> str | None:
    return next((hints.leave[owner] for owner in site.lineage if owner in hints.leave), None)


def reached_by_text(model: PreTrainedModel) -> set[nn.Module]:
    """Return the modules that a text input runs through, which leaves out vision and audio towers."""
    has_towers = bool(model.config.sub_configs) and not getattr(model.config, "is_encoder_decoder", False)
    return set((model.get_decoder() if has_towers else model).modules())


def block_linears(model: PreTrainedModel) -> list[Layer]:
    """Return the blocks' linears, without routers, layers that their parent does not call, and towers."""
    reached, found = reached_by_text(model), []
    for layer in find_layers(model):
        module = model.get_submodule(layer.name)
        is_called = isinstance(module, nn.Linear | Conv1D) and (layer.obstacle or UNKNOWN_CLASS).endswith(UNKNOWN_CLASS)
        if is_called and layer.kind != "head" and module in reached and _IN_A_BLOCK.search(f".{layer.name}"):
            found.append(layer)
    return found


def expert_weight_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the stacked experts' weights that text runs through, and that can take adapters."""
    reached, layers = reached_by_text(model), [x for x in find_layers(model) if x.stack and not x.obstacle]
    modules = {
        layer.name: model.get_submodule(layer.name) for layer in layers if layer.stack and layer.stack.experts > 1
    }
    return [f"{name}.{own}" for name, x in modules.items() if x in reached for own in projection_names(x)]
