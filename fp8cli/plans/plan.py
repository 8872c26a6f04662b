"""The plan: what happens to each GEMM of a model on one kind of GPU, and why."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fp8cli.hardware.archs import arch_named
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.parallel import Footprint
from fp8cli.plans.recipes import LinearGemms, make_recipe
from fp8cli.plans.savings import MemoryFit, Savings
from fp8cli.settings import to_plain

SCHEMA = 1
PLAN_FILE = "fp8-plan.yaml"

_FILE_HEADER = """\
# An fp8 plan. What gets applied is each layer's `action` and `products` (its matmuls), which you may edit:
#   action: skip        leaves the layer in bf16; convert turns it on
#   forward: null       runs that one matmul in bf16 (likewise grad_input and grad_weight)
#   scaling: rowwise    or tensorwise, delayed, blockwise or mxfp8, where the arch has it
# The rest records how the plan was made. To change an option, give its flag.
"""


@dataclass(frozen=True)
class LayerPlan:
    name: str
    kind: str  # linear, conv1d, experts or head
    in_features: int
    out_features: int
    fits: bool  # Its sizes need no padding.
    action: str  # convert, pad or skip
    reason: str
    products: LinearGemms  # The field and its key in a saved plan are public, and keep this name.

    def to_dict(self) -> dict[str, Any]:
        gemms = {
            name: gemm and {"scaling": gemm.scaling, "dtypes": list(gemm.dtypes)}
            for name, gemm in self.products._asdict().items()
        }
        return {**to_plain(self), "products": gemms}


class Feature(NamedTuple):
    """Whether a run uses something that makes it faster. The remark says why not, or what limits it."""

    is_used: bool = False
    remark: str | None = None


@dataclass(frozen=True)
class Prediction:
    """The cost model's estimates for one training step."""

    coverage: float
    speedup: float  # Over compiled bf16.
    float8_gain: float  # Over bf16 with the same --compile setting.
    memory_gib: float  # Per GPU.
    bf16_memory_gib: float
    fused_blocks: int = 0  # Blocks with at least one fused unit.
    caches_casts: bool = False  # `fp8 train` spends spare memory on the weight-cast cache.
    waits_for_host: bool = False  # Without a CUDA graph, the GPU would wait for kernel launches.
    footprint: Footprint = field(default_factory=Footprint)
    fused_units: dict[str, int] = field(default_factory=dict, hash=False)  # How many of each kind.
    unfused_blocks: dict[str, int] = field(default_factory=dict, hash=False)  # How many for each reason.
    cuda_graph: Feature = Feature()
    packing: Feature = Feature()
    card_gb: float = 0.0  # The memory of the card that was named or found.
    fit: MemoryFit = MemoryFit()
    cast_cache_bytes: float = 0.0
    seconds: float = 0.0  # For each micro-batch.

    @property
    def uses_cuda_graph(self) -> bool:
        return self.cuda_graph.is_used


@dataclass(frozen=True)
class Plan:
    """Which GEMMs of a model run in float8 on one arch, with the options behind that and the predicted gain."""

    arch: str
    card: str
    emulated: bool  # This machine only emulates the arch's numerics.
    recipe: str
    options: PlanOptions
    layers: tuple[LayerPlan, ...]
    prediction: Prediction
    centers_head: bool = True  # This is not saved. It is off only for a resumed run that began without it.
    decodes_in_bf16: bool = False  # This is not saved either. Plugins turn it on; see `Spec`.

    @property
    def coverage(self) -> float:
        """Float8's share of the linear, expert and head FLOPs of a step."""
        return self.prediction.coverage

    @property
    def predicted_speedup(self) -> float:
        """The predicted speedup of a whole step over compiled bf16."""
        return self.prediction.speedup

    @property
    def fuses(self) -> bool:
        """Whether blocks are fused. Under emulation fusing gains nothing, so it is done only on request."""
        is_wanted = self.options.fuse or self.options.recompute_mlp or not self.emulated
        return is_wanted and self.prediction.fused_blocks > 0

    @property
    def dtypes(self) -> dict[str, str]:
        gemms = make_recipe(self.recipe, arch_named(self.arch)).with_forward(self.options.forward).layer
        forward, gradient = (gemm.dtypes[0] if gemm else "bfloat16" for gemm in gemms[:2])
        return {"forward": forward, "gradient": gradient}

    @property
    def float8_layers(self) -> tuple[LayerPlan, ...]:
        return tuple(layer for layer in self.layers if layer.action != "skip")

    def with_savings(self, savings: Savings) -> "Plan":
        """Return the plan with other savings than it chose. Its estimates stay as they are."""
        return replace(self, prediction=replace(self.prediction, fit=self.prediction.fit._replace(savings=savings)))

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "arch": self.arch,
            "card": self.card,
            "emulated": self.emulated,
            "recipe": self.recipe,
            "dtypes": self.dtypes,
            "options": to_plain(self.options),
            "coverage": self.coverage,
            "predicted_speedup": self.predicted_speedup,
            "predicted_memory_gib": self.prediction.memory_gib,
            "fused_blocks": self.prediction.fused_blocks,
            "fused_units": dict(self.prediction.fused_units),
            "unfused_blocks": dict(self.prediction.unfused_blocks),
            "cuda_graph": self.prediction.cuda_graph._asdict(),
            "packing": self.prediction.packing._asdict(),
            "memory": self.prediction.fit.to_dict() | {"caches_casts": self.prediction.caches_casts},
            "layers": [layer.to_dict() for layer in self.layers],
        }

    def to_yaml(self) -> str:
        text = yaml.safe_dump(self.to_dict(), sort_keys=False, default_flow_style=None, width=200, allow_unicode=True)
        return _FILE_HEADER + text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as editable YAML."""
        Path(path).write_text(self.to_yaml(), encoding="utf-8")

    def __repr__(self) -> str:
        return (
            f"<Plan {self.recipe} on {self.arch}{' (emulated)' if self.emulated else ''}: "
            f"{len(self.float8_layers)} of {len(self.layers)} layers, {self.coverage:.0%} of FLOPs>"
        )
