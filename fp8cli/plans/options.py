"""The planning options, the same in flags, YAML and Python. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from fp8cli.hardware.archs import look_up
from fp8cli.settings import require_at_least

MEMORY_OPTIONS = ("recompute_mlp", "optimizer", "lora_base")
# The options that describe the work to be predicted, where the others choose layers.
WORKLOAD = ("tokens", "lora", "compile", "activation_checkpointing", "fuse", *MEMORY_OPTIONS)

Optimizer = Literal["adamw", "adamw-8bit"]
LoraBase = Literal["bf16", "fp8"]


@dataclass(frozen=True)
class PlanOptions:
    arch: str = "auto"
    recipe: Literal[
        "auto", "tensorwise", "delayed", "rowwise-forward", "rowwise", "rowwise-hp-wgrad", "blockwise", "mxfp8", "bf16"
    ] = "auto"
    layers: Literal["auto", "all"] = "auto"
    misfit: Literal["auto", "pad", "skip", "error"] = "auto"
    head: Literal["auto", "bf16", "backward", "fp8"] = "auto"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    tokens: int = 8192  # in one micro-batch
    lora: int | None = None
    compile: bool = True
    activation_checkpointing: bool = False
    fuse: bool | None = None  # where float8 is not emulated
    recompute_mlp: bool = False
    optimizer: Optimizer = "adamw"
    lora_base: LoraBase = "bf16"

    def __post_init__(self) -> None:
        if self.arch != "auto":
            look_up(self.arch)
        require_at_least(self, 1, "tokens", "lora")

    @property
    def saves_memory(self) -> bool:
        is_smaller = (self.optimizer, self.lora_base) != ("adamw", "bf16")
        return is_smaller or self.activation_checkpointing or self.recompute_mlp
