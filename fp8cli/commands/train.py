import math
from pathlib import Path
from typing import Annotated, Any

import typer

from fp8cli.commands.options import BATCH, EXECUTION, PLANNING, TRUST, given, option, with_flags
from fp8cli.commands.output import show, tell
from fp8cli.commands.progress import training_progress
from fp8cli.training.config import merge_settings, read_config_file
from fp8cli.training.quickstart import quick_start_defaults

RUN = {
    "data": option(Path, 'A .txt file, or a .jsonl file of {"text": ...} lines.', metavar="FILE"),
    "eval_data": option(Path, "Held-out data, evaluated before and after.", metavar="FILE"),
    "output": option(Path, "The run's folder. Default: a fresh runs/NAME-N.", "--output", "-o", metavar="DIR"),
    "overwrite": option(bool, "Replace the run in that folder, once this one has finished.", "--overwrite"),
    "steps": option(int, "Optimizer steps, in place of --epochs."),
    "epochs": option(float, "Passes over the data. Default: 1."),
}
OPTIMIZER = {
    "global_batch_size": option(int, "Rows a step, in place of --grad-accum.", panel="Step"),
    "lr": option(float, "Peak learning rate. Default: 2e-5.", panel="Step"),
    "warmup": option(float, "Share of the steps in which the rate rises. Default: 0.03.", panel="Step"),
    "schedule": option(str, "cosine (default) or linear, both to a tenth; or constant.", panel="Step"),
    "betas": option(tuple[float, float], "AdamW's betas. Default: 0.9 0.95.", panel="Step", metavar="B1 B2"),
    "weight_decay": option(float, "For matrices, not norms or biases. Default: 0.", panel="Step"),
}


@with_flags(RUN, TRUST, BATCH, OPTIMIZER, PLANNING, EXECUTION)
def train(
    model: Annotated[str | None, typer.Argument(help="A Hub id or a local folder.", metavar="MODEL")] = None,
    config: Annotated[Path | None, typer.Option(help="YAML with the flags as keys; flags win.", metavar="FILE")] = None,
    **flags: Any,
) -> None:
    """Convert a causal language model and train it. With no model and no config, run a quick start."""
    flags = given({**flags, "model": model})
    is_quick_start = model is None and config is None
    defaults = read_config_file(config) if config else quick_start_defaults(flags) if is_quick_start else {}
    settings, planning = merge_settings(defaults, flags)
    if is_quick_start:
        data = flags.get("data", "a small bundled sample")
        tell(f"Quick start: a short run of {settings.model} on {data}.", "bold")
        tell("For a run of your own: fp8 train MODEL --data FILE")

    from fp8cli.training import run

    folder = run.train(settings, planning, training_progress)
    record = folder.record
    if "eval_loss" in record:
        before = math.nan if record["initial_eval_loss"] is None else record["initial_eval_loss"]
        show(f"Held-out loss: {before:.4f} before, {record['eval_loss']:.4f} after")
    how = f"{record['fp8_layers']} layers in float8 ({record['arch']}{', emulated' if record['emulated'] else ''})"
    show(f"Trained with {how if record['fp8_layers'] else 'no float8'}. The model is in {folder.path}")
