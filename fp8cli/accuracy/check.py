"""Implements `fp8 check`: measures each recipe, and finds the fastest plan within a KL budget."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from fp8cli.accuracy import report
from fp8cli.accuracy.budget import fewest_steps, steps_by_price
from fp8cli.accuracy.compare import Reference, exact_predictions
from fp8cli.accuracy.inputs import CheckInputs, load_inputs, read_data
from fp8cli.accuracy.layers import LayerErrors, measure_layers
from fp8cli.accuracy.plans import Variations, forward_gemms, gemms_to_report, plans_to_check
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.planner.planner import resolve_request
from fp8cli.plans.plan import Plan
from fp8cli.plans.recipes import LinearGemms
from fp8cli.training.config import TrainConfig

log = logging.getLogger(__name__)

Checked = tuple[dict[str, Any], Plan | None]  # the report, and the plan within any budget
FEW_TOKENS = 500
_NO_HISTORY = "One batch gives it no history, so it is tensorwise here. To see more, raise --sample-tokens."


def check(config: TrainConfig, planning: Mapping[str, Any], sample_tokens: int | None, max_kl: float | None) -> Checked:
    request = resolve_request(planning, "check", config.model)
    if request.recipe.name == "bf16":
        raise UsageError("The bf16 recipe is the exact model, so there is nothing to check. Name another --recipe.")
    with contextlib.ExitStack() as resources:
        job, tokens = read_data(config, request, sample_tokens, resources)
        plans = plans_to_check(job.model.meta_model, request)
        with contextlib.suppress(torch.OutOfMemoryError):
            return _measure(load_inputs(job, tokens, with_held_out=max_kl is not None), plans, max_kl)
    raise Fp8Error(
        "The GPU ran out of memory: a check holds the weights, their gradients and one batch. "
        "Lower --batch-size or --seq-len, or check on the CPU with CUDA_VISIBLE_DEVICES=''."
    )


def _measure(inputs: CheckInputs, plans: dict[str, Plan], max_kl: float | None) -> Checked:
    request = inputs.job.request
    first = request.recipe.name if request.recipe.name in plans else next(iter(plans))
    start = plans[first]
    if (labelled := sum(batch.labelled for batch in inputs.batches)) < FEW_TOKENS:
        log.warning("The sample has only %d labelled tokens, so the figures are rough.", labelled)
    measured = {name: plan for name, plan in plans.items() if not _is_tensorwise_here(name, plans, inputs)}
    shown = {name: gemms_to_report(plan, request) for name, plan in measured.items()}
    tried: dict[str, list[LinearGemms]] = defaultdict(list)
    for gemms in shown.values():
        for layer, way in gemms.items():
            tried[layer].append(way)
    if max_kl is not None:
        others = [LinearGemms(forward) for forward in forward_gemms(request)]
        for entry in start.float8_layers:
            tried[entry.name] += others if entry.products.forward and entry.kind != "experts" else []

    log.info("Measuring the exact model, and %d layers one by one.", len(tried))
    reference, errors = measure_layers(inputs, tried)
    results: dict[str, dict[str, Any]] = {}
    for name, plan in plans.items():
        if name in measured:
            log.info("Measuring %s.", name)
            comparison = reference.compare(plan)
            layers = report.describe_layers(plan, shown[name], errors, comparison)
            totals = report.describe_result(plan, comparison, reference)
            results[name] = {"recipe": name, **totals, "note": None, "layers": layers}
        else:
            results[name] = results["tensorwise"] | {"recipe": name, **report.describe_speed(plan), "note": _NO_HISTORY}
    facts = report.describe_check(inputs, reference) | {"recipes": list(results.values()), "plan": None}
    if max_kl is None:
        return facts, None
    first_kl = math.inf if results[first]["kl"] is None else results[first]["kl"]
    plan, facts["plan"] = _within_budget(start, max_kl, first_kl, reference, errors)
    return facts, plan


def _is_tensorwise_here(name: str, plans: Mapping[str, Plan], inputs: CheckInputs) -> bool:
    if name != "delayed" or "tensorwise" not in plans or len(inputs.batches) > 1:
        return False
    return [x.action for x in plans[name].layers] == [x.action for x in plans["tensorwise"].layers]


def _within_budget(
    start: Plan, max_kl: float, first_kl: float, reference: Reference, errors: Mapping[str, LayerErrors]
) -> tuple[Plan, dict[str, Any]]:
    """Find the fastest plan within `max_kl`, on both the sample that ranks the layers and a held-out one."""
    log.info("Looking for the fastest plan with a KL of at most %g.", max_kl)
    inputs = reference.inputs
    request = inputs.job.request
    variations = Variations(inputs.job.model.meta_model, request, start)
    steps = steps_by_price(variations.options(errors, forward_gemms(request)))
    held_out = exact_predictions(inputs, inputs.held_out)
    for aim in (max_kl, 0.8 * max_kl, 0.5 * max_kl, 0.0):
        taken, divergence = fewest_steps(steps, aim, first_kl, lambda some: held_out.divergence(variations.plan(some)))
        plan = variations.plan(taken)
        comparison = reference.compare(plan)
        if comparison.divergence.kl <= max_kl:
            break
        log.info("On the first sample that plan's KL is %.4f, so the search aims lower.", comparison.divergence.kl)
    facts = report.describe_budget(plan, max_kl, divergence, inputs.held_out)
    return plan, facts | report.describe_result(plan, comparison, reference)
