"""`fp8 inspect`: plans a model on the meta device and prints the plan, or the settings that fit the card."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fp8cli.commands.options import PLANNING_AND_WORKLOAD, TRUST, Json, Model, given, with_flags, with_help
from fp8cli.commands.output import show, show_json
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.plans.options import PlanOptions
from fp8cli.settings import options_of, read_settings, subset, without
from fp8cli.training.adapters.settings import lora_settings, with_lora_settings
from fp8cli.training.config import TRAIN_OPTIONS, ParallelOptions, StepConfig, TrainConfig

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from fp8cli.planner.planner import PlanRequest
    from fp8cli.plans.plan import Plan

_PARALLEL = options_of(ParallelOptions) | with_help(
    TRAIN_OPTIONS,
    "Scale",
    processes="Predict for this many GPUs, on all machines together.",
    num_machines="For --strategy hsdp.",
)
_BATCH = subset(TRAIN_OPTIONS, ["seq_len", "batch_size", "grad_accum"])
_ADAPTERS = subset(TRAIN_OPTIONS, ["lora_targets", "lora_dropout", "lora_config"])
_FIT_HELP = "List the fastest settings that fit the card, as commands to paste."
_FIT_RANK = 16  # without --lora


@with_flags(TRUST, PLANNING_AND_WORKLOAD, options_of(PlanOptions), _BATCH, _ADAPTERS, _PARALLEL)
def inspect(
    model: Model,
    as_json: Json = False,
    fit: Annotated[bool, typer.Option("--fit", help=_FIT_HELP)] = False,
    **flags: Any,
) -> None:
    """Show which layers would run in float8, why, and what it gains. Needs no weights and no GPU."""
    import torch

    from fp8cli.commands.views.plan import show_plan
    from fp8cli.hf.configs import load_config
    from fp8cli.hf.loading import build_model
    from fp8cli.planner.planner import make_plan, resolve_request
    from fp8cli.planner.workload import Batching
    from fp8cli.training.lora import adapted_copy
    from fp8cli.training.step.planning import sequence_length, warn_of_slow_adapters

    flags = given(flags)
    is_in_rows = fit or bool(flags.keys() & {"seq_len", "batch_size"})
    if "tokens" in flags and is_in_rows:
        raise UsageError("--tokens stands for --seq-len times --batch-size. Give those two instead.")
    settings = lora_settings(None, flags.get("lora_config"))
    values = with_lora_settings(flags, settings)
    rank = {"lora": _FIT_RANK} if fit else {}
    step = StepConfig(**read_settings(StepConfig, subset(rank | values, options_of(StepConfig))))
    planning = subset(values, PLANNING_AND_WORKLOAD | options_of(PlanOptions))
    request = resolve_request(planning, "inspect", model)
    meta_model = build_model(load_config(model, step.trust_remote_code), "meta", torch.bfloat16, step.trust_remote_code)

    batching, workload = Batching(None, step.micro_batches, parallel_config=step.parallel_config), dict[str, Any]()
    if is_in_rows:
        step = replace(step, seq_len=sequence_length(meta_model, step))
        batching, workload = batching._replace(seq_len=step.seq_len), {"tokens": step.batch_size * (step.seq_len or 0)}
    task, obstacle = _task_of(model, meta_model)
    adapted = adapted_copy(meta_model, step, task, settings)
    with_adapters = adapted.get_base_model() if adapted and "lora" in values else None
    plan = make_plan(meta_model, request, batching=batching._replace(adapted=with_adapters), **workload)
    warn_of_slow_adapters(meta_model, request, step, None, adapted)
    has_scale = bool(flags.keys() & _PARALLEL.keys())
    per_gpu = plan.prediction.footprint.to_dict() | {"memory_per_gpu_gib": plan.prediction.memory_gib}
    content = plan.to_dict() | (per_gpu if has_scale else {})
    if fit:
        if obstacle:
            raise obstacle
        _fit(model, meta_model, request, step, flags, task, adapted, content if as_json else None)
    elif as_json:
        show_json(content)
    else:
        show_plan(model, plan, with_fewest=has_scale)
        show(f"Next      {obstacle or _next_command(model, meta_model, plan, flags)}")


def _task_of(model: str, meta_model: "PreTrainedModel") -> tuple[str, Fp8Error | None]:
    """Return the task that `fp8 train` would take, or the error that it would give."""
    from fp8cli.hf.quantization import refuse_quantized
    from fp8cli.training.task import default_task

    try:
        refuse_quantized(model, meta_model.config)
        return default_task(meta_model), None
    except Fp8Error as obstacle:
        return "causal", obstacle


def _next_command(model: str, meta_model: "PreTrainedModel", plan: "Plan", flags: dict[str, Any]) -> str:
    """Return the command that trains the predicted batch or, if that would not fit, the one that finds what does."""
    from fp8cli.commands.views.plan import fit_command, train_command
    from fp8cli.model.dimensions import default_sequence

    flags = dict(flags)
    if not flags.keys() & {"seq_len", "batch_size"}:
        seq_len = min(default_sequence(meta_model), max(plan.options.tokens, 2))
        if flags.pop("tokens", None):
            flags["seq_len"] = seq_len
        if (batch_size := max(plan.options.tokens // seq_len, 1)) != TrainConfig.batch_size:
            flags["batch_size"] = batch_size
    return (fit_command if plan.prediction.fit.shortfall else train_command)(model, flags)


def _fit(
    model: str,
    meta_model: "PreTrainedModel",
    request: "PlanRequest",
    step: StepConfig,
    flags: dict[str, Any],
    task: str,
    adapted: Any,
    content: dict[str, Any] | None,
) -> None:
    """Print the setups for all weights and for LoRA or, given the plan's JSON `content`, add them to that."""
    from fp8cli.commands.views.fit import describe_setups, show_setups
    from fp8cli.hardware.target import count_gpus
    from fp8cli.training.memory.advice import SetupSearch

    rows = step.batch_size * step.micro_batches if flags.keys() & {"batch_size", "grad_accum"} else None
    width = None if task == "causal" else step.seq_len
    step = replace(step, compile=step.compile is not False)
    # fp8 train would take every GPU that it sees.
    shared = ({"processes": 1} if count_gpus() > 1 else {}) | without(flags, "batch_size", "grad_accum")
    shared |= {"seq_len": step.seq_len}
    of_lora = ["lora", "lora_base", "lora_experts", *_ADAPTERS]
    whole = StepConfig(**without(vars(step), "lora_alpha", *of_lora))
    searches = {
        "All weights": (SetupSearch(meta_model, request, whole, rows, width), without(shared, *of_lora)),
        f"LoRA of rank {step.lora}": (
            SetupSearch(meta_model, request, step, rows, width, adapted),
            shared | {"lora": step.lora},
        ),
    }
    described = {name: describe_setups(model, own, search.setups()) for name, (search, own) in searches.items()}
    if content is not None:
        show_json(content | {"fit": [each for setups in described.values() for each in setups]})
        return
    limit = f", within {step.max_memory:g} GiB" if step.max_memory else ""
    show(f"{model} on {request.target.card.name}{limit}, in rows of {step.seq_len} tokens (estimates)", "bold")
    for heading, setups in described.items():
        show_setups(heading, setups)
