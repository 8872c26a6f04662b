"""Prints a plan: whether float8 pays, the layers with repeated blocks folded, and what to run next."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from fp8cli.commands.options import as_argument, as_words
from fp8cli.commands.output import show, show_table
from fp8cli.model.names import fold_repeats
from fp8cli.planner.choose import WORTHWHILE
from fp8cli.planner.cost import CALIBRATED_CARDS
from fp8cli.planner.planner import why_no_float8
from fp8cli.plans.parallel import Footprint
from fp8cli.plans.plan import LayerPlan, Plan


def show_plan(model: str, plan: Plan, with_fewest: bool = False) -> None:
    """Print a plan. `with_fewest` always adds the fewest GPUs that the workload fits on."""
    prediction, options = plan.prediction, plan.options
    if plan.recipe != "bf16" and not plan.float8_layers:
        show(f"{why_no_float8(plan)}.\n", "bold yellow")
    elif plan.recipe != "bf16" and prediction.float8_gain < WORTHWHILE:
        show(
            f"Float8 will not pay for this model on {plan.card} at {options.tokens} tokens a batch: "
            f"this plan is predicted at {prediction.float8_gain:.2f}x the speed of bf16.\n",
            "bold yellow",
        )
    elif plan.recipe != "bf16" and plan.predicted_speedup < 1 and not _outgrows_limit_in_bf16(plan):
        show(f"This plan is predicted to be slower than compiled bf16: {plan.predicted_speedup:.2f}x.\n", "bold yellow")
    recipe = plan.recipe if plan.recipe == "bf16" else "{}, {forward} and {gradient}".format(plan.recipe, **plan.dtypes)
    show(f"{model} on {plan.arch} ({plan.card}): {recipe}", "bold")
    if plan.emulated and plan.recipe != "bf16":
        show(f"This machine has no {plan.arch} GPU in use: float8 would be emulated here, with none of its speed.")
        if options.arch == "auto":
            show("To choose the layers that get faster on a card, name it: --arch h100.")
    show()
    show_table(("layer", "in", "out", "fits", "action", "why"), _folded_rows(plan.layers), numeric=("in", "out"))
    show()
    _show_estimates(plan, with_fewest)


def _outgrows_limit_in_bf16(plan: Plan) -> bool:
    return plan.prediction.fit.is_chosen and plan.prediction.bf16_memory_gib > plan.prediction.fit.limit_gib


def _show_estimates(plan: Plan, with_fewest: bool) -> None:
    prediction, options = plan.prediction, plan.options
    workload = [f"{options.tokens} tokens a batch", "compiled" if options.compile else "eager"]
    workload += [f"LoRA rank {options.lora}"] * bool(options.lora)
    workload += ["activation checkpointing"] * options.activation_checkpointing
    workload += ["MLPs recomputed"] * options.recompute_mlp + ["8-bit AdamW"] * (options.optimizer == "adamw-8bit")
    workload += ["float8 base"] * (options.lora_base == "fp8")
    speed = f"{plan.predicted_speedup:.2f}x compiled bf16" + ", which would not fit" * _outgrows_limit_in_bf16(plan)
    if not options.compile:
        speed += f", {prediction.float8_gain:.2f}x eager bf16"
    per_gpu = " a GPU" * (not prediction.footprint.parallel_config.is_single)
    memory = f"{prediction.memory_gib:.1f} GiB{per_gpu}, against {prediction.bf16_memory_gib:.1f} in bf16 (estimate)"
    if prediction.memory_gib > prediction.card_gb:
        memory += f"; more than the card's {prediction.card_gb:g} GB"
    show(f"Coverage  {plan.coverage:.1%} of linear FLOPs, in {len(plan.float8_layers)} of {len(plan.layers)} layers")
    _show_fast_path(plan)
    show(f"Speed     {speed} (estimate for {plan.card}: {', '.join(workload)})")
    if plan.float8_layers and prediction.uses_cuda_graph and prediction.waits_for_host:
        gain = f"Float8's own gain is {prediction.float8_gain:.2f}x"
        show(f"          That needs fp8 train, which runs its steps as CUDA graphs. {gain}.")
    if prediction.footprint.traffic_gib:
        show("          That is one GPU's own work. Waiting for the others is not counted.")
    show(f"Memory    {memory}")
    fit = prediction.fit
    if fit.is_chosen or (options.max_memory and not fit.shortfall):
        cache = "; the weights' casts cached" * prediction.caches_casts
        show(f"          For {fit.limit_gib:g} GiB: {fit.savings}{cache}.")
    if fit.shortfall:
        show(f"          {fit.shortfall}")
    _show_parallelism(prediction.footprint, plan.card, with_fewest, fit.is_chosen)
    if plan.card not in CALIBRATED_CARDS:
        show(f"          These estimates go by {plan.card}'s datasheet, and are not calibrated on that card.")


def _show_fast_path(plan: Plan) -> None:
    """Say what is fused, captured and packed, or why not."""
    prediction, lines = plan.prediction, []
    if prediction.fused_blocks:
        units = ", ".join(f"{label} x{count}" for label, count in prediction.fused_units.items())
        lines.append(f"{prediction.fused_blocks} blocks{'' if plan.fuses else ', on a GPU'}: {units}")
    lines += [f"not {count} block{'s' * (count > 1)}: {why}" for why, count in prediction.unfused_blocks.items()]
    for index, line in enumerate(lines):
        show(f"{'' if index else 'Fused':<10}{line}")
    features = {
        "Graph": (prediction.cuda_graph, "fp8 train runs each step as one CUDA graph"),
        "Packing": (prediction.packing, "samples share rows, through variable-length attention"),
    }
    for label, (feature, use) in features.items():
        show(
            f"{label:<10}"
            + ("; ".join(filter(None, (use, feature.remark))) if feature.is_used else f"no: {feature.remark}")
        )


def _show_parallelism(footprint: Footprint, card: str, with_fewest: bool, has_savings: bool) -> None:
    if footprint.host_gib:
        show(f"          Each process also pins {footprint.host_gib:.1f} GiB of host memory.")
    if not footprint.parallel_config.is_single:
        show(f"Strategy  {footprint}")
    if footprint.traffic_gib:
        show(f"Traffic   {footprint.traffic_gib:.1f} GiB sent by each GPU in a step (calculated)")
    if footprint.fewest_gpus is None and not has_savings:
        show(f"Fewest    No number of {card} GPUs is enough without recomputing or offloading")
    elif (count := footprint.fewest_gpus) and (with_fewest or count > 1 or not footprint.parallel_config.is_single):
        workload = "this workload" + ", without those savings" * has_savings
        show(f"Fewest    {count} {card} GPU{'s' * (count > 1)} for {workload}")
        if count > 1 and not has_savings:
            show("          That is without recomputing or offloading, with which fewer may do.")


def train_command(model: str, flags: Mapping[str, Any]) -> str:
    return shlex.join(["fp8", "train", as_argument(model), "--data", "DATA.jsonl", *as_words(flags)])


def fit_command(model: str, flags: Mapping[str, Any]) -> str:
    return shlex.join(["fp8", "inspect", as_argument(model), "--fit", *as_words(flags)])


def _folded_rows(layers: Sequence[LayerPlan]) -> list[tuple[object, ...]]:
    rows = (
        (layer.name, (layer.in_features, layer.out_features, "yes" if layer.fits else "no", layer.action, layer.reason))
        for layer in layers
    )
    return [(name, *facts) for name, facts in fold_repeats(rows)]
