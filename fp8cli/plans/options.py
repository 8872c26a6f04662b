"""The planning options, which are the same as flags, YAML keys and Python keywords. Imports no torch."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from fp8cli.hardware.archs import look_up
from fp8cli.settings import option, same_option

_planning = partial(option, panel="Planning")
_execution = partial(option, panel="Planning", bench=True, resume="may_change")
_memory = partial(option, panel="Memory", bench=True, keeps_plan=True, reset_on_replan=True)


@dataclass(frozen=True)
class LayerOptions:
    """The options that choose which layers run in float8, and how."""

    arch: str = _planning("auto", "auto, an arch such as sm90 or gfx942, or a card such as h100 or mi300x.")
    recipe: Literal[
        "auto", "tensorwise", "delayed", "rowwise-forward", "rowwise", "rowwise-hp-wgrad", "blockwise", "mxfp8", "bf16"
    ] = _planning("auto", "{choices}. bf16 means no float8.")
    layers: Literal["auto", "all"] = _planning("auto", "The layers to convert: auto (those that get faster) or all.")
    misfit: Literal["auto", "pad", "skip", "error"] = _planning("auto", "For sizes the recipe cannot take: {choices}.")
    head: Literal["auto", "bf16", "backward", "fp8"] = _planning(
        "auto", "The head's precision: auto, bf16, backward (exact loss, float8 gradients) or fp8."
    )
    forward: Literal["auto", "bf16", "fp8"] = _planning(
        "auto", "The forward matmuls' precision: auto, bf16 (exact outputs, float8 gradients) or fp8."
    )
    include: tuple[str, ...] = _planning((), "Convert only layers that match. Repeatable.", metavar="GLOB")
    exclude: tuple[str, ...] = _planning((), "Leave layers that match in bf16. Repeatable.", metavar="GLOB")


@dataclass(frozen=True)
class RequestOptions(LayerOptions):
    """What every command that plans takes. `resolve_request` reads the two added here, and no plan stores them."""

    plan: Path | None = _planning(None, "A saved plan, in place of the folder's fp8-plan.yaml.", resume="not_inherited")
    emulate: bool = _planning(
        False, "Emulate the arch's numerics on this GPU. A CPU always does.", negatable=False, resume="may_change"
    )


@dataclass(frozen=True)
class WorkloadOptions:
    """The work that a plan is predicted for. `fp8 train` and `fp8 bench` derive it from their own options."""

    tokens: int = _planning(8192, "Predict for this many tokens per micro-batch.", ge=1, le=2**40)
    lora: int | None = _planning(None, "Predict for LoRA of this rank on a frozen base.", ge=1, le=4096, metavar="RANK")


@dataclass(frozen=True)
class ExecutionOptions:
    """How a step is executed. Plans and training share these options."""

    compile: bool | None = _execution(None, "Compile each block. Default: on a GPU.", in_bench_report=False)
    activation_checkpointing: bool = _execution(False, "Recompute activations to save memory.")
    fuse: bool | None = _execution(
        None, "Run norms, MLPs and RoPE in fused kernels. Default: on a GPU.", keeps_plan=True, in_bench_report=False
    )
    recompute_mlp: bool = _execution(
        False, "Recompute only gate and up in fused MLPs, to save memory.", keeps_plan=True, reset_on_replan=True
    )
    optimizer: Literal["adamw", "adamw-8bit"] = _memory("adamw", "adamw, or adamw-8bit for one-byte moments.")
    lora_base: Literal["bf16", "fp8"] = _memory("bf16", "bf16, or fp8 to store LoRA's frozen base only in float8.")
    lora_experts: bool = option(
        True, "With --lora, adapt stacked experts too.", panel="LoRA", bench=True, keeps_plan=True
    )
    max_memory: float | None = _memory(
        None,
        "Take the fastest setup that fits in this much of each GPU, and stay within it. Default: the card's.",
        gt=0,
        le=2**20,
        metavar="GIB",
        resume="may_change",
    )


@dataclass(frozen=True)
class PlanOptions(ExecutionOptions, WorkloadOptions, LayerOptions):
    """The options that a plan stores. The last base's fields come first, in a saved plan too."""

    compile: bool = same_option(ExecutionOptions, "compile", True)

    def __post_init__(self) -> None:
        if self.arch != "auto":
            look_up(self.arch)

    @property
    def saves_memory(self) -> bool:
        """Whether any option that trades speed or precision for memory is on."""
        is_smaller = (self.optimizer, self.lora_base) != ("adamw", "bf16")
        return is_smaller or self.activation_checkpointing or self.recompute_mlp
