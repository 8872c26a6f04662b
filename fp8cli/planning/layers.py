"""Finds a model's matrix products, and what stands in the way of converting each."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8cli.planning.experts import Stack, obstacle_of_experts, stack_of, weights_of
from fp8cli.planning.names import without_wrappers
from fp8cli.planning.sharding import is_gathered_for_use, own_class
from fp8cli.planning.usage import children_sharing_input, reads_weight

UNKNOWN_CLASS = "is not a class whose forward is known"

_EXPERT_COUNT = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")
_TRAINABLE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    in_features: int
    out_features: int
    weights: int  # elements
    trainable: bool
    obstacle: str | None  # why it can never be converted
    token_share: float = 1.0  # of the tokens that each weight sees: under 1 for experts
    sharing_input: int = 1  # how many layers read its input
    stack: Stack | None = None  # of experts that transformers' registry runs

    def misfits(self, multiple: int) -> dict[str, int]:
        sizes = {"in_features": self.in_features, "out_features": self.out_features}
        if self.stack:  # with a gate, that is half of the first projection's output
            sizes["inner size"] = self.stack.projections[1][0]
        return {name: size for name, size in sizes.items() if size % multiple}


@dataclass(frozen=True)
class Hints:
    """What a plugin knows of a model beyond its modules."""

    head: nn.Module | None = None
    leave: Mapping[nn.Module, str] = field(default_factory=dict)  # with all that is under them, and why
    known: Collection[type] = ()  # further classes that can be converted


@dataclass(frozen=True)
class _Site:
    """A module and the way to it."""

    name: str
    module: nn.Module
    ancestors: tuple[nn.Module, ...]  # from the root to the parent

    @property
    def lineage(self) -> tuple[nn.Module, ...]:
        return (*self.ancestors, self.module)

    def setting(self, names: tuple[str, ...]) -> int | None:
        """The nearest whole-number attribute by one of these names, on a module or its config."""
        for module in (self.module, *reversed(self.ancestors)):
            for holder in (module, getattr(module, "config", None)):
                for name in names:
                    value = _attribute(holder, name)
                    # A config's own top_k is for sampling.
                    if type(value) is int and value > 0 and (name != "top_k" or holder is module):
                        return value
        return None


def head_of(model: nn.Module) -> nn.Module | None:
    try:
        head = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def find_layers(model: nn.Module, hints: Hints | None = None) -> list[Layer]:
    """With hints, names are those that the layers had before a framework wrapped them."""
    known = hints or Hints(head_of(model))
    found = (_experts_at(site, known) or _own_experts_at(site) or _linear_at(site, known) for site in _sites(model))
    return [replace(layer, name=without_wrappers(layer.name)) if hints else layer for layer in found if layer]


def _attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # configs refuse to give one value for a setting that differs by layer
        return None


def _sites(model: nn.Module) -> Iterator[_Site]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in model.named_modules():
        parts = name.split(".") if name else []
        yield _Site(name, module, tuple(modules[".".join(parts[:depth])] for depth in range(len(parts))))


def _expert_share(site: _Site) -> float:
    count, per_token = site.setting(_EXPERT_COUNT), site.setting(_EXPERTS_PER_TOKEN)
    return min(1.0, (per_token or 1) / count) if count else 1.0


def _experts_at(site: _Site, hints: Hints) -> Layer | None:
    stack = stack_of(site.module)
    if stack is None:
        return None
    weights = weights_of(site.module)
    obstacles = [_left(site, hints), obstacle_of_experts(site.module, site.name)]
    obstacles += [*(_weight_obstacle(site, weight) for weight in weights), _replaced_forward(site.module)]
    return Layer(
        site.name,
        "experts",
        *stack.projections[0],
        weights=sum(weight.numel() for weight in weights),
        trainable=weights[0].requires_grad,
        obstacle=next(filter(None, obstacles), None),
        token_share=min(1.0, (site.setting(_EXPERTS_PER_TOKEN) or 1) / max(stack.experts, 1)),
        stack=stack,
    )


def _own_experts_at(site: _Site) -> Layer | None:
    """Experts that a model stacks its own way: [experts, out, in], its transpose, or flattened to two dimensions."""
    module, label = site.module, f"{site.name} {type(site.module).__name__}".lower()
    if "expert" not in label or re.search("router|gating", label) or isinstance(module, nn.Linear | nn.Embedding):
        return None
    stacks = [p for name, p in module.named_parameters(recurse=False) if p.ndim >= 2 and "bias" not in name]
    count = site.setting(_EXPERT_COUNT)
    if not stacks or not count or stacks[0].shape[0] % count:
        return None
    first = stacks[0]
    out_features, in_features = first.shape[-2] // (count if first.ndim == 2 else 1), first.shape[-1]
    if getattr(module, "is_transposed", False):
        in_features, out_features = out_features, in_features
    return Layer(
        site.name,
        "experts",
        in_features,
        out_features,
        weights=sum(stack.numel() for stack in stacks),
        trainable=first.requires_grad,
        obstacle=f"{type(module).__name__} does not use transformers' registry of expert implementations",
        token_share=_expert_share(site),
    )


def _linear_at(site: _Site, hints: Hints) -> Layer | None:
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
    # An adapter wraps the head, whose product is then its base layer's.
    is_head = module is hints.head or (site.name.endswith(".base_layer") and site.ancestors[-1] is hints.head)
    return Layer(
        site.name,
        "head" if is_head else "conv1d" if isinstance(module, Conv1D) else "linear",
        int(in_features),
        int(out_features),
        weights=int(in_features * out_features),
        trainable=weight.requires_grad,
        obstacle=_left(site, hints) or _obstacle(site, weight, out_features, hints.known),
        token_share=_expert_share(site) if is_routed else 1.0,
        sharing_input=children_sharing_input(site.ancestors[-1], site.name.rpartition(".")[2]) if site.name else 1,
    )


def _own_matrix(site: _Site) -> torch.Tensor | None:
    """The weight of a module that is, or acts as, a linear layer. Wrappers have none of their own."""
    module = site.module
    if isinstance(module, nn.Linear | Conv1D):
        return getattr(module, "weight", None)  # FSDP1 takes it away
    if isinstance(module, nn.MultiheadAttention):
        return module.in_proj_weight
    own = {**module._buffers, **module._parameters}
    weight = own.get("weight", own.get("qweight"))
    looks_linear = hasattr(module, "in_features") or re.search("Linear|Router|Gate$|Gating", type(module).__name__)
    return weight if weight is not None and weight.ndim == 2 and looks_linear else None


def _obstacle(site: _Site, weight: torch.Tensor, out_features: int, known: Collection[type]) -> str | None:
    module, parts = site.module, site.name.split(".")
    steps = list(zip(site.ancestors, parts, strict=False))
    if re.search(r"(^|\.)lora_[ab](\.|$)", site.name, re.IGNORECASE) or any(
        part in getattr(ancestor, "adapter_layer_names", ()) for ancestor, part in steps
    ):
        return "adapter: stays in bf16"
    if _is_router(site, out_features):
        return "router: stays in bf16, as rounding would change which experts are chosen"
    if obstacle := _weight_obstacle(site, weight):
        return obstacle
    for depth, ancestor in enumerate(site.ancestors):
        if reads_weight(ancestor, tuple(parts[depth:])):
            return f"{type(ancestor).__name__} reads its .weight in place of calling it"
    # A converted layer counts as the class that it came from.
    cls = own_class(module)
    cls = vars(cls).get("plain_class", cls)
    if cls not in (nn.Linear, Conv1D, *known):
        return f"{cls.__name__} {UNKNOWN_CLASS}"
    return _replaced_forward(module)


def _left(site: _Site, hints: Hints) -> str | None:
    return next((hints.leave[owner] for owner in site.lineage if owner in hints.leave), None)


def _weight_obstacle(site: _Site, weight: torch.Tensor) -> str | None:
    is_plain = type(weight) in (nn.Parameter, torch.Tensor) or is_gathered_for_use(weight, site.lineage)
    if weight.dtype not in _TRAINABLE_DTYPES or not is_plain:
        return f"quantized or wrapped weight ({type(weight).__name__}, {str(weight.dtype).removeprefix('torch.')})"
    return None if weight.numel() else "it has no weights"


def _replaced_forward(module: nn.Module) -> str | None:
    return "its forward has been replaced, as device_map does" if "forward" in vars(module) else None


def _is_router(site: _Site, out_features: int) -> bool:
    leaf = site.name.rpartition(".")[2]
    classes = [type(module).__name__ for module in (*site.ancestors[-1:], site.module)]
    if "router" in leaf or leaf == "shared_expert_gate" or any(re.search("Router|TopKGat", name) for name in classes):
        return True
    if leaf not in ("gate", "wg"):
        return False
    # Some dense MLPs have a `gate` too; a router has experts beside it, or one output for each.
    return any(hasattr(parent, "experts") for parent in site.ancestors[-2:]) or out_features == site.setting(
        _EXPERT_COUNT
    )
