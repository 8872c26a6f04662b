"""Walks a model's modules together with their ancestors, which hold settings such as the number of experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

EXPERT_COUNT = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")


@dataclass(frozen=True)
class ModuleSite:
    name: str
    module: nn.Module
    ancestors: tuple[nn.Module, ...]  # from the root to the parent

    @property
    def lineage(self) -> tuple[nn.Module, ...]:
        return (*self.ancestors, self.module)

    def setting(self, names: tuple[str, ...]) -> int | None:
        """Return the nearest positive integer attribute with one of these names, on a module or on its config."""
        for module in (self.module, *reversed(self.ancestors)):
            for holder in (module, getattr(module, "config", None)):
                for name in names:
                    value = _attribute(holder, name)
                    # A config's own top_k is for sampling.
                    if type(value) is int and value > 0 and (name != "top_k" or holder is module):
                        return value
        return None


def _attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # A config raises for a setting that differs by layer.
        return None


def sites_of(model: nn.Module) -> Iterator[ModuleSite]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in model.named_modules():
        parts = name.split(".") if name else []
        yield ModuleSite(name, module, tuple(modules[".".join(parts[:depth])] for depth in range(len(parts))))
