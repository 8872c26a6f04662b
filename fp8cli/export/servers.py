"""The names that vLLM and SGLang give to a checkpoint's layers. docs/serving.md lists the releases that were checked.

A server builds its own modules, and asks the ignore list about each under its own name. If the answer is wrong, it
copies the weight into the other dtype without a scale, usually with no error.
"""

import math
import re
from collections.abc import Callable, Iterable

from torch import nn

Renaming = tuple[str, str | Callable[[re.Match[str]], str]]  # the first two arguments of re.sub

# Servers may nest any text model under these.
WRAPPERS = frozenset({"model", "language_model"})
# Servers run each group as one GEMM, so a group needs one dtype.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class Aliases:
    """The names that servers have for a model's layers, other than the checkpoint's."""

    def __init__(self, model: nn.Module) -> None:
        children = {name.rpartition(".")[2] for name, _ in model.named_modules()}
        self._in_text: list[Renaming] = [(r"\.mamba\.", ".mixer."), *_renumbered_mixers(model)]
        if "altup_projections" in children:  # Gemma 3n's layout, in vLLM
            self._in_text.append((r"\.(altup_projections|per_layer_model_projection)\b", r".self_decoder.\1"))
        # For Qwen3-Next's layout alone, SGLang gives the draft's block the name of the model's own first block.
        self._in_draft = [(r"^mtp(?=\.layers\.)", "model")] if "in_proj_qkvz" in children else []

    def in_text(self, name: str) -> set[str]:
        """Return the aliases of a layer of the text model."""
        return _renamed(name, self._in_text)

    def in_tower(self, name: str) -> set[str]:
        """Return the aliases of a layer of a vision or audio tower."""
        return _renamed(name, [(r"\.(out_proj|o_proj)$", ".proj"), (r"\.qkv$", ".qkv_proj")]) | fused_names(name)

    def in_draft(self, name: str, *, is_appended: bool) -> set[str]:
        """Return the aliases of a multi-token prediction (MTP) layer, which servers load as a draft model.

        `is_appended` says that the checkpoint stores it as one more block after the model's last, and not under `mtp`.
        """
        appended = [(r"^.*\.layers\.\d+\b", "model.decoder"), (r"^.*(?=\.layers\.\d+\b)", "model")]
        names = {name, *_renamed(name, appended if is_appended else self._in_draft)}
        # Some of vLLM's draft models ask about a fused layer by its own name, and not by its parts' names.
        return names.union(*map(fused_names, names)) - {name}


def experts_of(name: str) -> str | None:
    """Return the `...experts` module that `name` is or lies in. Servers build one module for all of its experts."""
    found = re.match(r"(.*?\.experts)(\.|$)", name)
    return found[1] if found else None


def fused_names(name: str) -> set[str]:
    """Return the names of the layer that servers make of this one and its siblings, such as `qkv_proj`."""
    parent, _, leaf = name.rpartition(".")
    return {f"{parent}.{fused}" for fused, parts in _FUSED.items() if leaf in parts}


def fused_part_sizes(parent: nn.Module, leaf: str, out_features: int) -> list[int]:
    """Return the output sizes of the parts of a layer that is already fused. Servers load each part's scales apart."""
    if leaf in ("gate_up_proj", "input_linear"):
        return [out_features // 2]
    factors: dict[str, list[tuple[str, ...]]] = {
        "qkv_proj": [("num_key_value_heads", "head_dim")],
        "in_proj": [("n_groups", "ssm_state_size"), ("intermediate_size",)],
        "in_proj_qkv": [("key_dim",)],
        "in_proj_qkvz": [("key_dim",), ("value_dim",)],
    }
    return [
        math.prod(getattr(parent, name) for name in names)
        for names in factors.get(leaf, [])
        if all(isinstance(getattr(parent, name, None), int) for name in names)
    ]


def is_never_quantized(parent: nn.Module) -> bool:
    """Return whether this is a Mamba-1 mixer, whose linears servers build in bf16 whatever the config says."""
    return hasattr(parent, "x_proj") and hasattr(parent, "dt_proj")


def sglang_drops_attention_scales(model: nn.Module) -> bool:
    """Recognise gpt-oss's layout, attention sinks beside experts with biases, whose attention SGLang keeps in bf16."""
    modules = list(model.modules())
    return all(any(hasattr(module, name) for module in modules) for name in ("sinks", "gate_up_proj_bias"))


def _renumbered_mixers(model: nn.Module) -> list[Renaming]:
    """Return vLLM's renaming for blocks with attention and a Mamba mixer: it numbers mixers after all attention."""
    blocks = [dict(module.named_children()) for module in model.modules()]
    if offset := sum("mamba_decoder" in block for block in blocks):  # Zamba2's layout
        prefix = ""
    elif offset := sum({"mamba", "self_attn"} <= block.keys() for block in blocks):  # Falcon-H1's
        prefix = "model."
    else:
        return []
    return [(r"^.*\.layers\.(\d+)\..*\bmamba\.", lambda found: f"{prefix}{int(found[1]) + offset}.mixer.")]


def _renamed(name: str, renamings: Iterable[Renaming]) -> set[str]:
    return {re.sub(pattern, replacement, name) for pattern, replacement in renamings} - {name}
