"""Fits a saved plan to a model's layers."""

from collections.abc import Sequence
from typing import Any

from fp8cli.errors import UsageError, suggest
from fp8cli.hardware.archs import arch_named
from fp8cli.hardware.scalings import expert_scalings
from fp8cli.model.layers import Layer
from fp8cli.planner.choose import converted, gemms_for, layer_plan, skipped, why_inexact
from fp8cli.plans.plan import LayerPlan
from fp8cli.plans.recipes import fused_expert_gemms, make_gemm, make_recipe, unfused_expert_gemms
from fp8cli.plans.saved import SavedPlan, read_gemms
from fp8cli.settings import brief

_ACTIONS = ("convert", "pad", "skip")


def fit_to_model(saved: SavedPlan, layers: Sequence[Layer]) -> list[LayerPlan]:
    """Return each layer's plan from its saved entry. The entries must match the model's layers exactly."""
    names = {layer.name for layer in layers}
    another_model = "If the plan is for another model, make a new one with fp8 convert"
    for name in saved.entries:
        if name not in names:
            raise UsageError(f"In {saved.source}: the model has no layer '{name}'. {another_model}.")
    fitted = []
    for layer in layers:
        entry = saved.entries.get(layer.name)
        try:
            if entry is None:
                raise UsageError(f"has no entry. To leave it in bf16, list it with 'action: skip'. {another_model}.")
            sizes = (layer.in_features, layer.out_features)
            planned = (entry.get("in_features", sizes[0]), entry.get("out_features", sizes[1]))
            # Earlier releases, which skipped experts outside the registry, could list their sizes the other way round.
            if planned != sizes and not (layer.own and planned == sizes[::-1]):
                raise UsageError(f"is {sizes[0]} -> {sizes[1]}, not {planned[0]} -> {planned[1]}. {another_model}.")
            fitted.append(_fit_entry(entry, layer, saved))
        except UsageError as error:
            raise UsageError(f"In {saved.source}: {layer.name} {error}") from error
    return fitted


def _fit_entry(entry: dict[str, Any], layer: Layer, saved: SavedPlan) -> LayerPlan:
    arch, action = arch_named(saved.arch), entry["action"]
    if action not in _ACTIONS:
        raise UsageError(f"has the action {brief(action)}. {suggest(action, _ACTIONS)}")
    gemms = read_gemms(entry.get("products") or {}, arch)
    recipe = make_recipe(saved.recipe, arch).with_forward(saved.options.forward)
    if action == "skip":
        edited = any(gemms) or "reason" not in entry
        return skipped(layer, "skipped in the saved plan" if edited else str(entry["reason"]), arch, recipe)
    if reason := why_inexact(layer, saved.options):
        return skipped(layer, reason, arch, recipe)
    if layer.obstacle:
        raise UsageError(f"cannot be converted ({layer.obstacle}). Set its action to skip.")
    if saved.recipe == "bf16" or arch.dtypes is None:
        raise UsageError("is converted, but the plan's recipe is bf16. Plan afresh with --recipe tensorwise.")
    if layer.stack and gemms == fused_expert_gemms(arch) and layer.has_fusable_experts:
        return converted(layer, gemms, arch, recipe)
    gemms = unfused_expert_gemms(gemms, arch) if layer.stack else gemms  # An edit may have turned a GEMM off.
    configs, allowed = {x for x in gemms if x}, [make_gemm(arch, name) for name in expert_scalings(arch)]
    if layer.kind == "experts" and (len(configs) > 1 or not configs.issubset(allowed)):
        raise UsageError(
            f"is stacked experts, whose float8 matmuls must be alike: {' or '.join(expert_scalings(arch))}, "
            f"with both dtypes {arch.dtypes[0]}. Change them, or set them to null."
        )
    if any(gemms):
        return converted(layer, gemms, arch, recipe)
    gemms = gemms_for(layer, saved.options, recipe, arch)
    return layer_plan(layer, gemms, "turned on in the saved plan", gemms.multiple(arch))
