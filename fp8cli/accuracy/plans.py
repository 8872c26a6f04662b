"""The plans that `fp8 check` tries."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import nn

from fp8cli.accuracy.budget import Option, Step
from fp8cli.accuracy.layers import LayerErrors
from fp8cli.errors import Fp8Error
from fp8cli.hardware.archs import ARCHS
from fp8cli.model.layers import find_layers
from fp8cli.planner.choose import converted
from fp8cli.planner.cost import CostModel
from fp8cli.planner.planner import PlanRequest, is_declined_for_speed, make_plan, why_no_float8
from fp8cli.planner.runnable import resolve_recipe, runnable_recipes
from fp8cli.plans.plan import Plan
from fp8cli.plans.recipes import GemmConfig, LinearGemms, make_recipe, unfused_expert_gemms

log = logging.getLogger(__name__)

SAVED = "saved plan"
# Where speed means nothing, layers are priced as if their GEMMs were large enough to dominate.
_MANY_TOKENS = 2**20
_RUINOUS_KL = 100.0


def plans_to_check(meta_model: nn.Module, request: PlanRequest) -> dict[str, Plan]:
    """Return the saved plan, or the named recipe's, or one for each recipe that runs on the target."""
    if request.saved:
        plans = {SAVED: make_plan(meta_model, request)}
    else:
        if is_declined_for_speed(usual := make_plan(meta_model, request)) and not usual.float8_layers:
            log.warning("%s. This check goes on as if that had been given.", why_no_float8(usual))
            request = replace(request, options=replace(request.options, layers="all"))
        named = request.options.recipe
        plans = {
            name: make_plan(meta_model, _with_recipe(request, name))
            for name in (runnable_recipes(request.target) if named == "auto" else [named])
        }
    usable = {name: plan for name, plan in plans.items() if plan.float8_layers}
    for name, plan in plans.items():
        if name not in usable and usable:
            log.warning("%s is left out. %s.", name, why_no_float8(plan))
    if not usable:
        raise Fp8Error(f"{why_no_float8(next(iter(plans.values())))}. So there is nothing to check.")
    return usable


def gemms_to_report(plan: Plan, request: PlanRequest) -> dict[str, LinearGemms]:
    """Return the GEMMs to measure in each layer. A head also gets the forward GEMM of `--head fp8`."""
    forward = make_recipe(plan.recipe, request.target.arch).head.forward
    return {
        layer.name: layer.products._replace(forward=forward)
        if layer.kind == "head" and not layer.products.forward
        else layer.products
        for layer in plan.float8_layers
    }


def forward_gemms(request: PlanRequest) -> list[GemmConfig]:
    """Return the forward GEMMs that a budget may choose from. Delayed scaling is no finer than tensorwise."""
    arch = request.target.arch
    forwards = (make_recipe(name, arch).layer.forward for name in runnable_recipes(request.target))
    return list(dict.fromkeys(gemm for gemm in forwards if gemm and gemm.scaling != "delayed"))


class Variations:
    """Builds variants of a plan, with other forward GEMMs in some layers."""

    def __init__(self, meta_model: nn.Module, request: PlanRequest, start: Plan) -> None:
        self.start, self.target = start, request.target
        self.layers = {layer.name: layer for layer in find_layers(meta_model)}
        self.cost = CostModel(meta_model, list(self.layers.values()), self.target, start.options)
        self.prices = self.cost
        if self.target.emulated or start.options.layers == "all":
            self.prices = CostModel(meta_model, [], self.target, replace(start.options, tokens=_MANY_TOKENS))

    def options(self, errors: Mapping[str, LayerErrors], forwards: Iterable[GemmConfig]) -> dict[str, list[Option]]:
        """Return the options of each layer with a float8 forward GEMM, starting with its current one."""
        options, compiled = {}, self.start.options.compile
        for entry in self.start.float8_layers:
            if not entry.products.forward:
                continue
            layer, measured = self.layers[entry.name], errors[entry.name]
            others = () if layer.kind == "experts" else forwards  # The GEMMs of experts must all be alike.
            ways = [entry.products._replace(forward=x) for x in dict.fromkeys((entry.products.forward, *others, None))]
            if layer.stack:
                ways[1:] = [unfused_expert_gemms(x, self.target.arch) for x in ways[1:]]
            if self.start.options.misfit in ("skip", "error"):
                ways = ways[:1] + [x for x in ways[1:] if not layer.misfits(x.multiple(self.target.arch))]
            kl = {x: _finite(error.kl) if (error := measured.forward_error(x)) else 0.0 for x in ways}
            options[entry.name] = [Option(x, self.prices.layer_seconds(layer, x, compiled), kl[x]) for x in ways]
        return options

    def plan(self, steps: Iterable[Step]) -> Plan:
        arch, changed = self.target.arch, {step.layer: step.gemms for step in steps}
        recipe = make_recipe(self.start.recipe, arch)
        entries = tuple(
            converted(self.layers[entry.name], changed[entry.name], arch, recipe) if entry.name in changed else entry
            for entry in self.start.layers
        )
        # A plan for `auto` would be made again on another machine, without what was measured here.
        options = self.start.options
        options = replace(options, arch=arch.name) if options.arch == "auto" and arch.name in ARCHS else options
        options = replace(options, recipe=self.start.recipe)  # type: ignore[arg-type]
        prediction = self.cost.predict([entry.products for entry in entries])
        return replace(self.start, options=options, layers=entries, prediction=prediction)


def _finite(kl: float) -> float:
    """Replace a KL that is not finite by a huge one, so that its GEMM is the first to be changed."""
    return kl if math.isfinite(kl) else _RUINOUS_KL


def _with_recipe(request: PlanRequest, name: str) -> PlanRequest:
    return replace(request, recipe=resolve_recipe(name, request.target, may_use_bf16=False))
