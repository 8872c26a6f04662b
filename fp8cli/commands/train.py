from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fp8cli.commands.options import (
    BATCH,
    DATA,
    EXECUTION,
    LORA,
    PLANNING,
    STORAGE,
    TASK,
    TRUST,
    given,
    option,
    with_flags,
)
from fp8cli.commands.output import show, tell
from fp8cli.commands.progress import training_progress
from fp8cli.settings import read_settings
from fp8cli.training.config import TrainConfig, merge_settings, overlay, read_config_file
from fp8cli.training.quickstart import quick_start_defaults
from fp8cli.training.stopping import Stopped

if TYPE_CHECKING:
    from fp8cli.training.run_folder import RunFolder

RUN = {
    "output": option(Path, "The run's folder. Default: a fresh runs/NAME-N.", "--output", "-o", metavar="DIR"),
    "overwrite": option(bool, "Replace the run in that folder, once this one has finished.", "--overwrite"),
    "steps": option(int, "Optimizer steps, in place of --epochs."),
    "epochs": option(float, "Passes over the data. Default: 1."),
    "dry_run": option(bool, "Show the plan, the data and one sample with its loss mask, and stop.", "--dry-run"),
    "tracker": option(list[str], "Also log to tensorboard or wandb. Repeatable.", metavar="NAME"),
}
HELD_OUT = {
    "eval_data": option(Path, "Held-out data, evaluated before and after.", panel="Data", metavar="FILE"),
}
CHECKPOINTS = {
    "save_every": option(int, "Steps between checkpoints. Default: every 30 minutes.", panel="Checkpoints"),
    "keep_checkpoints": option(int, "How many to keep. Default: 2.", panel="Checkpoints"),
    "resume": option(bool, "Go on with the run in -o, or the latest one.", "--resume", panel="Checkpoints"),
}
ALPHA = {"lora_alpha": option(float, "The adapters' scale times their rank. Default: twice the rank.", panel="LoRA")}
OPTIMIZER = {
    "global_batch_size": option(int, "Rows a step, in place of --grad-accum.", panel="Step"),
    "lr": option(float, "Peak learning rate. Default: 2e-5, or 2e-4 with --lora.", panel="Step"),
    "warmup": option(float, "Share of the steps in which the rate rises. Default: 0.03.", panel="Step"),
    "schedule": option(str, "cosine (default) or linear, both to a tenth; or constant.", panel="Step"),
    "betas": option(tuple[float, float], "AdamW's betas. Default: 0.9 0.95.", panel="Step", metavar="B1 B2"),
    "weight_decay": option(float, "For matrices, not norms or biases. Default: 0.", panel="Step"),
}


@with_flags(RUN, TASK, TRUST, DATA, HELD_OUT, LORA, ALPHA, CHECKPOINTS, BATCH, OPTIMIZER, PLANNING, EXECUTION, STORAGE)
def train(
    model: Annotated[str | None, typer.Argument(help="A Hub id or a local folder.", metavar="MODEL")] = None,
    config: Annotated[Path | None, typer.Option(help="YAML with the flags as keys; flags win.", metavar="FILE")] = None,
    **flags: Any,
) -> None:
    """Convert a model and train it. With no model and no config, run a quick start."""
    values = overlay(read_config_file(config) if config else {}, given({**flags, "model": model}))
    earlier = None
    if read_settings(TrainConfig, {"resume": values.get("resume")}).get("resume"):
        from fp8cli.training.resuming import find_run, resumed_settings

        earlier = find_run(values)
        values = resumed_settings(earlier, values) if earlier else values
    is_quick_start = model is None and config is None and earlier is None
    settings, planning = merge_settings(quick_start_defaults(values) if is_quick_start else {}, values)
    if is_quick_start:
        tell(f"Quick start: a short run of {settings.model} on {values.get('data', 'a small bundled sample')}.", "bold")
        tell("For a run of your own: fp8 train MODEL --data FILE")
    if earlier and earlier.record.get("status") == "finished":
        show(f"The run in {earlier.path} has finished already.")
        return
    try:
        _run(settings, planning, earlier)
    except Stopped as stopped:
        tell(str(stopped), "yellow")
        raise typer.Exit(128 + stopped.signal_number) from None


def _run(settings: TrainConfig, planning: dict[str, Any], earlier: "RunFolder | None") -> None:
    from fp8cli.commands.job_view import show_job
    from fp8cli.commands.run_view import show_run
    from fp8cli.training import run

    with run.prepared(settings, planning, earlier) as (job, latest):
        if settings.dry_run:
            show_job(job, latest.state["step"] if latest else 0)
        else:
            show_run(run.train(job, earlier, latest, training_progress))
