from typing import Any

from fp8cli.commands.options import PLANNING, STORAGE, TRUST, WORKLOAD, Json, Model, given, with_flags
from fp8cli.commands.output import show, show_json


@with_flags(TRUST, PLANNING, WORKLOAD, STORAGE)
def inspect(model: Model, as_json: Json = False, **flags: Any) -> None:
    """Show which layers would run in float8, why, and what it gains. Needs no weights and no GPU."""
    import torch

    from fp8cli.checkpoints.loading import build_model, load_config
    from fp8cli.checkpoints.quantization import refuse_quantized
    from fp8cli.commands.plan_view import show_next, show_plan
    from fp8cli.errors import Fp8Error
    from fp8cli.planning.dimensions import default_sequence
    from fp8cli.planning.planner import make_plan, settle
    from fp8cli.training.task import default_task

    flags = given(flags)
    request = settle({name: value for name, value in flags.items() if name not in TRUST}, "inspect", model)
    trusted = bool(flags.get("trust_remote_code"))
    config = load_config(model, trusted)
    outline = build_model(config, "meta", torch.bfloat16, trusted)
    plan = make_plan(outline, request)
    if as_json:
        show_json(plan.to_dict())
        return
    show_plan(model, plan)
    try:
        refuse_quantized(model, config)
        default_task(outline)
    except Fp8Error as obstacle:
        show(f"Next      {obstacle}")
        return
    # The batch that was predicted for, in train's own flags.
    seq_len = min(default_sequence(outline), max(plan.options.tokens, 2))
    if flags.pop("tokens", None):
        flags["seq_len"] = seq_len
    if (batch_size := max(plan.options.tokens // seq_len, 1)) != 4:
        flags["batch_size"] = batch_size
    show_next(model, flags)
