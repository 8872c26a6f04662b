"""Makes the plan for this machine from a model, options, and perhaps a saved plan."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from torch import nn

from fp8cli.errors import Fp8Error, UsageError
from fp8cli.fusion.units.mlp import Mlp
from fp8cli.hardware.target import Target, resolve_target
from fp8cli.model.layers import BLOCK_KINDS, Hints, find_layers
from fp8cli.planner.choose import choose, with_grouping
from fp8cli.planner.cost import CostModel
from fp8cli.planner.runnable import failure, require_runnable, resolve_recipe
from fp8cli.planner.saved import fit_to_model
from fp8cli.planner.workload import Batching
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.plan import PLAN_FILE, Plan
from fp8cli.plans.recipes import Recipe, make_recipe
from fp8cli.plans.saved import SavedPlan, read_plan
from fp8cli.settings import flag, options_of, read_settings

log = logging.getLogger(__name__)

Purpose = Literal["inspect", "convert", "train", "run", "check"]


@dataclass(frozen=True)
class PlanRequest:
    """The resolved options, target and recipe. It needs no model, so that mistakes show before anything is loaded."""

    options: PlanOptions
    target: Target
    purpose: Purpose
    recipe: Recipe
    saved: SavedPlan | None  # If set, it is applied as it is, and no layers are chosen.
    is_own_loop: bool = False  # The caller runs the training loop, through the Python API.


def resolve_request(
    given: Mapping[str, Any], purpose: Purpose, folder: str | None = None, is_resumed: bool = False
) -> PlanRequest:
    """Resolve the `RequestOptions` and `PlanOptions` that the user gave, over any saved plan, such as `folder`'s.

    A resumed run keeps its recipe, even one that `auto` chose and that fails here.
    """
    named = dict(given)
    source, emulate = named.pop("plan", None), bool(named.pop("emulate", False))
    named = read_settings(PlanOptions, named)
    if named.get("max_memory") and purpose not in ("inspect", "train"):
        raise UsageError("max_memory needs the training loop of fp8 train. Leave it out.")
    if source is None and folder is not None and (Path(folder) / PLAN_FILE).is_file():
        source = Path(folder) / PLAN_FILE
    saved = None if source is None else read_plan(source if isinstance(source, Plan) else Path(source))

    options = replace(saved.options if saved else PlanOptions(), **named)
    is_float8 = options.recipe != "bf16"
    target = resolve_target(options.arch, emulate=emulate, float8=is_float8, runs_here=purpose != "inspect")
    if saved and (reason := _why_plan_afresh(saved, named, target, is_resumed)):
        log.warning("Planning afresh, without any edits to %s: %s.", saved.source, reason)
        saved = None
        defaults = {name: each.default for name, each in options_of(PlanOptions, reset_on_replan=True).items()}
        options = replace(options, **(defaults | named))
    elif saved and not isinstance(source, Plan):
        log.info("Using the plan in %s.", saved.source)
    if saved:
        saved = saved.with_bf16_forward() if options.forward == "bf16" != saved.options.forward else saved
        return PlanRequest(options, target, purpose, make_recipe(saved.recipe, target.arch), saved)
    may_use_bf16 = purpose in ("inspect", "convert", "train") and options.layers == "auto"
    return PlanRequest(options, target, purpose, resolve_recipe(options.recipe, target, may_use_bf16), None)


def make_plan(
    model: nn.Module,
    request: PlanRequest,
    hints: Hints | None = None,
    batching: Batching | None = None,
    **workload: Any,
) -> Plan:
    """Plan a model. `workload` overrides options, for a caller that knows what it is about to run."""
    options, target = replace(request.options, **workload), request.target
    layers = find_layers(model, hints)
    timed = not target.emulated or (options.arch != "auto" and request.purpose in ("inspect", "convert"))
    if request.is_own_loop and timed:
        batching = Batching(can_capture=False)
    chooses_savings = request.purpose in ("inspect", "train") and not request.is_own_loop
    recipe = request.recipe.with_forward(options.forward)
    cost = CostModel(model, layers, target, options, request.purpose == "run", batching, chooses_savings)
    if request.saved:
        chosen = fit_to_model(request.saved, layers)
        require_runnable(chosen, target, request.saved.source)
    else:
        if reason := cost.why_compiler_is_faster(recipe.layer):
            cost = CostModel(model, layers, target, options, in_framework=True, why_no_fusion=reason)
        chosen = choose(layers, options, target.arch, recipe, cost, timed)
    plan = Plan(
        arch=target.arch.name,
        card=target.card.name,
        emulated=target.emulated,
        recipe=request.recipe.name,
        options=options,
        layers=tuple(with_grouping(entry, layer, target) for entry, layer in zip(chosen, layers, strict=True)),
        prediction=cost.predict([layer.products for layer in chosen]),
    )
    if request.purpose != "check":
        _require_memory_options(plan, request.purpose)
    if request.purpose in ("convert", "train"):
        _announce(plan, target)
    if request.purpose == "train":
        _announce_fit(plan)
    return plan


def is_declined_for_speed(plan: Plan) -> bool:
    """Return whether a layer was skipped as too slow, so that `--layers all` would convert it."""
    return any("predicted" in layer.reason for layer in plan.layers)


def why_no_float8(plan: Plan) -> str:
    """Return why a plan converts nothing, with the remedy if there is one."""
    if is_declined_for_speed(plan):
        return (
            f"Float8 will not pay for this model on {plan.card} at {plan.options.tokens} tokens a batch. "
            "Use --layers all to convert it anyway"
        )
    reasons = list(dict.fromkeys(layer.reason for layer in plan.layers)) or ["the model has no linear layers"]
    return f"No layer is left to run in float8 ({'; '.join(reasons[:3])})"


def _require_memory_options(plan: Plan, purpose: Purpose) -> None:
    """Refuse a memory option that would have no effect. Otherwise the run would just run out of memory later."""
    options = plan.options
    if options.recompute_mlp and Mlp.label not in plan.prediction.fused_units:
        reason = next(iter(plan.prediction.unfused_blocks), "its MLPs are of another kind")
        raise UsageError(
            f"--recompute-mlp needs fused blocks with an MLP, and this plan has none: {reason}. "
            "Use --activation-checkpointing."
        )
    if options.lora_base == "fp8":
        if not options.lora and purpose != "run":  # Under `fp8 run`, the script has added the adapters.
            raise UsageError("--lora-base fp8 is for a frozen base. Add --lora RANK.")
        if options.forward == "bf16":
            raise UsageError("--lora-base fp8 rounds the base, so the forward pass cannot be exact. Leave it out.")
        stored = [x.products for x in plan.float8_layers if x.kind in BLOCK_KINDS and x.products.forward]
        casts = {(x.scaling, x.dtypes[1]) for gemms in stored for x in gemms[:2] if x}
        if len({dtype for _, dtype in casts}) != 1 or {scaling for scaling, _ in casts} - {"tensorwise", "rowwise"}:
            raise UsageError("--lora-base fp8 needs layers that are scaled tensorwise or rowwise. Use --recipe auto.")


def _announce(plan: Plan, target: Target) -> None:
    """Warn if the plan converts nothing or is emulated. Converting nothing is an error if float8 was asked for."""
    if plan.recipe == "bf16":
        return
    if not plan.float8_layers:
        if (plan.options.recipe, plan.options.layers) != ("auto", "auto"):
            raise Fp8Error(f"{why_no_float8(plan)}. For a run without float8, use --recipe bf16.")
        log.warning("%s. Every layer stays in bf16.", why_no_float8(plan))
    elif plan.emulated:
        where = target.gpu.name if target.gpu else "the CPU"
        log.warning("Float8 is emulated on %s: %s's numerics and rules, none of its speed.", where, plan.arch)


def _announce_fit(plan: Plan) -> None:
    """Say what was chosen to fit the memory limit. If nothing fits, a limit that the user gave is an error."""
    fit, host_gib = plan.prediction.fit, plan.prediction.footprint.host_gib
    if fit.shortfall and plan.options.max_memory:
        raise Fp8Error(fit.shortfall)
    if fit.shortfall and not plan.emulated:
        log.warning("%s", fit.shortfall)
    if fit.is_chosen or plan.options.max_memory:
        size = f"{plan.prediction.memory_gib:.1f} GiB" + f", and {host_gib:.1f} GiB of host memory" * bool(host_gib)
        log.info("For %g GiB: %s. That takes about %s.", fit.limit_gib, fit.savings, size)


def _why_plan_afresh(saved: SavedPlan, named: Mapping[str, Any], target: Target, is_resumed: bool) -> str | None:
    """Return why the saved plan cannot be applied, or None if it can."""
    for name, value in named.items():
        if name == "arch":
            agrees = target.arch.name == saved.arch
        elif name == "forward":  # Any plan can run its forward GEMMs in bf16.
            agrees = value == "bf16" or saved.options.forward != "bf16"
        else:
            agrees = value == getattr(saved.options, name) or (name, value) == ("recipe", saved.recipe)
        if not agrees and name not in options_of(PlanOptions, keeps_plan=True):
            return f"{flag(name)} conflicts with it"
    if saved.options.arch == "auto" and (saved.arch, saved.emulated) != (target.arch.name, target.emulated):
        return f"it was made with --arch auto for {'an emulated ' if saved.emulated else ''}{saved.arch}"
    if target.arch.name != saved.arch:
        raise UsageError(f"In {saved.source}: 'arch' and 'options' disagree. To change the arch, use --arch.")
    may_change = not is_resumed and named.get("recipe", saved.options.recipe) == "auto"
    if may_change and failure(make_recipe(saved.recipe, target.arch).layer, target):
        return f"its recipe, {saved.recipe}, fails on this GPU"
    return None
