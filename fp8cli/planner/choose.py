"""Decides, layer by layer, what runs in float8."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from fp8cli.errors import Fp8Error, UsageError
from fp8cli.hardware.archs import OCP, Arch
from fp8cli.hardware.scalings import MOST_GROUPS
from fp8cli.hardware.target import Target
from fp8cli.kernels.layouts import padded
from fp8cli.model.layers import Layer
from fp8cli.planner.cost import CostModel
from fp8cli.planner.runnable import failure, runs_grouped
from fp8cli.planner.workload import BF16
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.plan import LayerPlan
from fp8cli.plans.recipes import FUSED_RECIPES, LinearGemms, Recipe, fused_expert_gemms

# A predicted gain smaller than this is within the cost model's error, and not worth any loss of accuracy.
WORTHWHILE = 1.02


def layer_plan(layer: Layer, gemms: LinearGemms, reason: str, multiple: int) -> LayerPlan:
    fits = not layer.misfits(multiple)
    action = "skip" if not any(gemms) else "convert" if fits else "pad"
    return LayerPlan(layer.name, layer.kind, layer.in_features, layer.out_features, fits, action, reason, gemms)


def converted(layer: Layer, gemms: LinearGemms, arch: Arch, recipe: Recipe) -> LayerPlan:
    """Return a float8 layer's plan. Its reason names whatever differs from the recipe's ordinary layer."""
    multiple, remarks = gemms.multiple(arch), ["fits"]
    if misfits := layer.misfits(multiple):
        sizes = " and ".join(str(padded(size, multiple)) for size in misfits.values())
        remarks = [f"{_misfit(layer, multiple)}; padded to {sizes}"]
    differences = {
        name: ours.scaling if ours else "bf16"
        for name, ours, usual in zip(LinearGemms._fields, gemms, recipe.layer, strict=True)
        if (ours and ours.scaling) != (usual and usual.scaling)
    }
    if differences.get("grad_input", "") == differences.get("grad_weight"):
        differences["backward"] = differences.pop("grad_input")
        del differences["grad_weight"]
    if differences.get("forward", "") == differences.get("backward"):
        differences = {"every matmul": differences["forward"]}
    remarks += [f"{name} stays in bf16" if x == "bf16" else f"{name} is {x}" for name, x in differences.items()]
    return layer_plan(layer, gemms, "; ".join(remarks), multiple)


def with_grouping(entry: LayerPlan, layer: Layer, target: Target) -> LayerPlan:
    """Add to the reason of float8 experts if they are fused, or do not get a grouped GEMM, or may not."""
    arch, gemms = target.arch, entry.products
    if layer.kind != "experts" or not any(gemms):
        return entry
    looped, remarks = "one matmul for each expert", []
    if not layer.stack:
        remarks.append(f"{looped}, in the model's own code{', on every token' * (layer.token_share == 1)}")
    elif gemms == fused_expert_gemms(arch):
        remarks.append("fused")
    elif not gemms.can_be_grouped(arch):
        remarks.append(f"{looped}, as {arch.name} cannot group them")
    elif layer.stack.experts > MOST_GROUPS:
        remarks.append(f"{looped}, as a grouped GEMM takes at most {MOST_GROUPS}")
    elif not runs_grouped(gemms, target):
        remarks.append(f"{looped}, as the grouped GEMM fails in this build of torch")
    else:
        if target.emulated and arch.is_amd and arch.dtypes == OCP:
            remarks.append(f"{looped}, unless torch has MSLK and a grouped GEMM for OCP types as well as fnuz")
        elif target.emulated and arch.grouped_needs_mslk:
            remarks.append("grouped only if torch is built with MSLK")
        if arch.is_amd and not all(gemms):
            remarks.append("ROCm runs the bf16 GEMMs one expert at a time")
    return replace(entry, reason="; ".join([entry.reason, *remarks]))


def skipped(layer: Layer, reason: str, arch: Arch, recipe: Recipe) -> LayerPlan:
    return layer_plan(layer, LinearGemms(), reason, recipe.gemms(layer.kind, "auto").multiple(arch))


def choose(
    layers: Sequence[Layer], options: PlanOptions, arch: Arch, recipe: Recipe, cost: CostModel, timed: bool
) -> list[LayerPlan]:
    """Return each layer's plan. `timed` is off under emulation, where speed means nothing and `auto` takes all."""
    _check_patterns(layers, options)
    if not timed or options.lora_base == "fp8":  # A float8 base saves memory at any speed.
        options = replace(options, layers="all", misfit="pad" if options.misfit == "auto" else options.misfit)
    chosen, in_blocks = [], _in_fused_blocks(options, arch, recipe, cost)
    for layer in layers:
        gemms = gemms_for(layer, options, recipe, arch)
        if gemms == fused_expert_gemms(arch) and not runs_grouped(gemms, cost.target):
            gemms = recipe.experts
        reason = None if layer.name in in_blocks else _why_skip(layer, gemms, options, arch, cost)
        chosen.append(skipped(layer, reason, arch, recipe) if reason else converted(layer, gemms, arch, recipe))

    gain = cost.float8_gain([entry.products for entry in chosen])
    if options.layers == "auto" and gain < WORTHWHILE:
        # Layers can win on the GPU while the step does not: a small model waits for the host to launch kernels.
        reason = f"the whole step would not gain: predicted {gain:.2f}x"
        chosen = [
            entry if entry.action == "skip" or _head_is_named(layer, options) else skipped(layer, reason, arch, recipe)
            for layer, entry in zip(layers, chosen, strict=True)
        ]
    return chosen


def gemms_for(layer: Layer, options: PlanOptions, recipe: Recipe, arch: Arch) -> LinearGemms:
    """Return the GEMMs that a layer gets if it is converted."""
    is_fusable = layer.has_fusable_experts and recipe.name in FUSED_RECIPES and options.fuse is not False
    return (fused_expert_gemms(arch) if is_fusable else None) or recipe.gemms(layer.kind, options.head)


def _in_fused_blocks(options: PlanOptions, arch: Arch, recipe: Recipe, cost: CostModel) -> set[str]:
    """Name the layers of blocks that gain when fused. A narrow k_proj loses alone, but gains in the joint GEMM."""
    regardless = replace(options, layers="all")
    chosen = {
        layer.name: BF16
        if layer.kind != "linear" or _why_skip(layer, recipe.layer, regardless, arch, cost)
        else recipe.layer
        for layer in cost.work.layers
    }
    return {
        x.name for block in cost.work.fused(chosen) if cost.block_speedup(block) >= WORTHWHILE for x in block.layers
    }


def why_inexact(layer: Layer, options: PlanOptions) -> str | None:
    """Return why a layer must stay unconverted under --forward bf16, where its output may not change by a bit."""
    if options.forward != "bf16":
        return None
    if layer.kind == "experts":
        return "the forward pass must be exact, and converted experts round differently even in bf16"
    return "the forward pass must be exact, and its class adds the bias in its own way" if layer.adds_own_bias else None


def _why_skip(layer: Layer, gemms: LinearGemms, options: PlanOptions, arch: Arch, cost: CostModel) -> str | None:
    if not any(gemms):
        return "--recipe bf16" if options.recipe == "bf16" else "no float8 recipe runs on this GPU"
    if layer.obstacle:
        return layer.obstacle
    if options.include and not any(_matches(layer, pattern) for pattern in options.include):
        return "not matched by --include"
    if any(_matches(layer, pattern) for pattern in options.exclude):
        return "matched by --exclude"
    if layer.kind == "head" and options.head == "bf16":
        return "--head bf16"
    if reason := why_inexact(layer, options):
        return reason
    if layer.kind == "experts" and (cause := failure(gemms, cost.target, of_experts=bool(layer.stack))):
        return f"float8 experts fail on this GPU: {cause}"
    multiple = gemms.multiple(arch)
    if layer.misfits(multiple) and options.misfit == "error":
        raise Fp8Error(
            f"{layer.name or 'The layer'} does not fit {arch.name}: {_misfit(layer, multiple)}. "
            "Use --misfit pad or --misfit skip, or --exclude it."
        )
    if layer.misfits(multiple) and options.misfit == "skip":
        return _misfit(layer, multiple)
    if not _head_is_named(layer, options):
        unpadded, actual = cost.layer_speedup(layer, gemms, padding=False), cost.layer_speedup(layer, gemms)
        if options.layers == "auto" and unpadded < WORTHWHILE:
            return f"{'slower' if actual < 1 else 'no faster'} in float8: predicted {actual:.2f}x"
        if options.misfit == "auto" and actual < WORTHWHILE <= unpadded:
            return f"{_misfit(layer, multiple)}, and padding would not pay: predicted {actual:.2f}x"
    return None


def _head_is_named(layer: Layer, options: PlanOptions) -> bool:
    return layer.kind == "head" and options.head != "auto"


def _misfit(layer: Layer, multiple: int) -> str:
    sizes = [f"{name} {size}" for name, size in layer.misfits(multiple).items()]
    return f"{' and '.join(sizes)} {'is not a multiple' if len(sizes) == 1 else 'are not multiples'} of {multiple}"


def _matches(layer: Layer, pattern: str) -> bool:
    """Match a layer's name to a glob. A glob that names a module matches everything under it."""
    return fnmatchcase(layer.name, pattern) or fnmatchcase(layer.name, f"{pattern}.*")


def _check_patterns(layers: Sequence[Layer], options: PlanOptions) -> None:
    for flag, patterns in (("--include", options.include), ("--exclude", options.exclude)):
        for pattern in patterns:
            if not any(_matches(layer, pattern) for layer in layers):
                hint = f"Patterns match whole names, such as '{layers[0].name}'" if layers else "The model has none"
                if any(_matches(layer, f"*{pattern}*") for layer in layers):
                    hint = f"Patterns match whole names: try '*{pattern}*'"
                raise UsageError(f"{flag} '{pattern}' matches no linear layer. {hint}.")
