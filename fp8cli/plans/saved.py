"""Reads a saved plan, which its user may have edited, and checks all that needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fp8cli.errors import UsageError, suggest
from fp8cli.hardware.archs import Arch, arch_named
from fp8cli.hardware.scalings import SCALINGS, gemm_error
from fp8cli.limits import LARGEST_PLAN
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.plan import SCHEMA, LayerPlan, Plan
from fp8cli.plans.recipes import RECIPES, GemmConfig, LinearGemms, recipes_of
from fp8cli.settings import brief, options_of, read_settings, without
from fp8cli.yaml_files import read_mapping

_REQUIRED = ("schema", "arch", "recipe", "options", "layers")
_RECORDED = (
    *("card", "emulated", "dtypes", "coverage", "predicted_speedup", "predicted_memory_gib"),
    *("fused_blocks", "fused_units", "unfused_blocks", "cuda_graph", "packing", "memory"),
)


@dataclass(frozen=True)
class SavedPlan:
    """A plan as read, before it is fitted to a model."""

    source: str  # Its path, for messages.
    arch: str
    emulated: bool
    recipe: str
    options: PlanOptions
    entries: dict[str, dict[str, Any]]  # The layers' entries as written, by name.

    def for_any_vocabulary(self) -> "SavedPlan":
        """Return the plan without the head's number of outputs, so that it fits the model after tokens are added."""
        heads = {name: without(x, "out_features") for name, x in self.entries.items() if x.get("kind") == "head"}
        return replace(self, entries=self.entries | heads)

    def with_bf16_forward(self) -> "SavedPlan":
        """Return the plan without its float8 forward GEMMs. A layer that has no others is skipped."""
        entries = dict(self.entries)
        for name, entry in self.entries.items():
            if isinstance(gemms := entry.get("products"), dict) and entry["action"] != "skip" and any(gemms.values()):
                backward = without(gemms, "forward")
                skip = {} if any(backward.values()) else {"action": "skip", "reason": "--forward bf16"}
                entries[name] = entry | {"products": backward} | skip
        return replace(self, options=replace(self.options, forward="bf16"), entries=entries)


def read_plan(plan: Plan | Path) -> SavedPlan:
    """Read a plan from its file or from a Plan. Raise a UsageError that names the source if it is malformed."""
    source = "the given plan" if isinstance(plan, Plan) else str(plan)
    content = plan.to_dict() if isinstance(plan, Plan) else read_mapping(plan, LARGEST_PLAN)
    try:
        if content.get("schema", SCHEMA) != SCHEMA:
            raise UsageError(
                f"its schema is {brief(content['schema'])}, and this release reads {SCHEMA}. Upgrade fp8cli."
            )
        _check_keys(content, _REQUIRED, _RECORDED, "the plan")
        _check_keys(content["options"], (), list(options_of(PlanOptions)), "'options'")
        recipe, arch = content["recipe"], arch_named(str(content["arch"]))
        if recipe not in (*RECIPES, "bf16"):
            raise UsageError(f"the recipe cannot be {brief(recipe)}. {suggest(recipe, [*RECIPES, 'bf16'])}")
        if recipe not in (runnable := [*recipes_of(arch), "bf16"]):
            raise UsageError(f"{arch.name} cannot run the {recipe} recipe. It can run: {', '.join(runnable)}.")
        if not isinstance(content["layers"], list):
            raise UsageError("'layers' must be a list.")
        entries: dict[str, dict[str, Any]] = {}
        for number, entry in enumerate(content["layers"], start=1):
            _check_keys(entry, ("name", "action"), list(LayerPlan.__annotations__), f"layer {number}")
            if entries.setdefault(str(entry["name"]), entry) is not entry:
                raise UsageError(f"{entry['name']} is listed twice. Remove one.")
        options = PlanOptions(**read_settings(PlanOptions, content["options"]))
    except UsageError as error:
        raise UsageError(f"In {source}: {error}") from error
    return SavedPlan(source, arch.name, bool(content.get("emulated")), recipe, options, entries)


def read_gemms(written: Any, arch: Arch) -> LinearGemms:
    """Read a layer's `products`, and check that the arch can run them."""
    _check_keys(written, (), LinearGemms._fields, "'products'")
    gemms = {}
    for name, gemm in written.items():
        if gemm is None:
            continue
        _check_keys(gemm, GemmConfig._fields, (), f"'{name}'")
        scaling, dtypes = gemm["scaling"], gemm["dtypes"]
        if scaling not in SCALINGS:
            raise UsageError(f"has {name} scaled {brief(scaling)}. {suggest(scaling, SCALINGS)}")
        if not isinstance(dtypes, list) or len(dtypes) != 2:
            raise UsageError(f"needs a list of two dtypes for {name}.")
        if problem := gemm_error(arch, scaling, *dtypes):
            raise UsageError(f"cannot run {name}: {problem}. Change it, or plan afresh with --arch.")
        gemms[name] = GemmConfig(scaling, (dtypes[0], dtypes[1]))
    return LinearGemms(**gemms)


def _check_keys(mapping: Any, required: Sequence[str], optional: Sequence[str], where: str) -> None:
    if not isinstance(mapping, dict):
        raise UsageError(f"expected 'key: value' pairs in {where}, not {brief(mapping)}.")
    for key in mapping:
        if key not in (*required, *optional):
            raise UsageError(f"unknown key '{key}' in {where}. {suggest(key, [*required, *optional])}")
    for key in required:
        if key not in mapping:
            raise UsageError(f"'{key}' is missing from {where}. Restore it, or make a new plan with fp8 convert.")
