"""`fp8 inspect`: plans a model on the meta device and prints the plan."""

from typing import Any

from fp8cli.commands.options import PLANNING_AND_WORKLOAD, TRUST, Json, Model, given, with_flags, with_help
from fp8cli.commands.output import show, show_json
from fp8cli.errors import Fp8Error
from fp8cli.plans.options import PlanOptions
from fp8cli.settings import options_of, read_settings, subset, without
from fp8cli.training.config import TRAIN_OPTIONS, ParallelOptions, TrainConfig

_PARALLEL = options_of(ParallelOptions) | with_help(
    TRAIN_OPTIONS,
    "Scale",
    processes="Predict for this many GPUs, on all machines together.",
    num_machines="For --strategy hsdp.",
)


@with_flags(TRUST, PLANNING_AND_WORKLOAD, options_of(PlanOptions), _PARALLEL)
def inspect(model: Model, as_json: Json = False, **flags: Any) -> None:
    """Show which layers would run in float8, why, and what it gains. Needs no weights and no GPU."""
    import torch

    from fp8cli.commands.views.plan import show_next, show_plan
    from fp8cli.hf.configs import load_config
    from fp8cli.hf.loading import build_model
    from fp8cli.hf.quantization import refuse_quantized
    from fp8cli.model.dimensions import default_sequence
    from fp8cli.planner.planner import make_plan, resolve_request
    from fp8cli.planner.workload import Batching
    from fp8cli.training.task import default_task

    flags = given(flags)
    scale = read_settings(ParallelOptions, subset(flags, _PARALLEL))
    batching = Batching(parallel_config=ParallelOptions(**scale).parallel_config)
    request = resolve_request(without(flags, *TRUST, *_PARALLEL), "inspect", model)
    trusted = bool(flags.get("trust_remote_code"))
    config = load_config(model, trusted)
    meta_model = build_model(config, "meta", torch.bfloat16, trusted)
    plan = make_plan(meta_model, request, batching=batching)
    if as_json:
        per_gpu = {"memory_per_gpu_gib": plan.prediction.memory_gib}
        show_json(plan.to_dict() | (plan.prediction.footprint.to_dict() | per_gpu if scale else {}))
        return
    show_plan(model, plan, with_fewest=bool(scale))
    try:
        refuse_quantized(model, config)
        default_task(meta_model)
    except Fp8Error as obstacle:
        show(f"Next      {obstacle}")
        return
    # Express the predicted batch in the flags of fp8 train.
    seq_len = min(default_sequence(meta_model), max(plan.options.tokens, 2))
    if flags.pop("tokens", None):
        flags["seq_len"] = seq_len
    if (batch_size := max(plan.options.tokens // seq_len, 1)) != TrainConfig.batch_size:
        flags["batch_size"] = batch_size
    show_next(model, flags)
