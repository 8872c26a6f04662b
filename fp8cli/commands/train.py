import functools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from fp8cli.commands.options import (
    BATCH,
    DATA,
    EXECUTION,
    LORA,
    PLANNING,
    SPREAD,
    STORAGE,
    TASK,
    TRUST,
    as_argument,
    as_words,
    given,
    option,
    with_flags,
)
from fp8cli.commands.output import is_debugging, show, tell
from fp8cli.commands.rank import as_rank
from fp8cli.commands.views.progress import no_progress, training_progress
from fp8cli.distributed.rank_info import RankInfo, current_rank_info, with_launcher_settings
from fp8cli.settings import read_settings
from fp8cli.training.config import TrainConfig, merge_settings, overlay, read_config_file
from fp8cli.training.quickstart import quick_start_defaults
from fp8cli.training.stopping import Stopped

if TYPE_CHECKING:
    from fp8cli.distributed.ranks import Ranks
    from fp8cli.training.output.run_folder import RunFolder

RUN = {
    "output": option(Path, "The run's folder. Default: a fresh runs/NAME-N.", "--output", "-o", metavar="DIR"),
    "overwrite": option(bool, "Replace the run in that folder, once this one has finished.", "--overwrite"),
    "steps": option(int, "Optimizer steps, in place of --epochs."),
    "epochs": option(float, "Passes over the data. Default: 1."),
    "dry_run": option(
        bool, "Show the plan, the data, a sample's loss mask and any launch command, and stop.", "--dry-run"
    ),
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
MACHINES = {
    "machine_rank": option(int, "This machine's number, from 0.", "--machine-rank", "--node-rank", panel="Scale"),
    "main_process_ip": option(str, "Machine 0's address.", "--main-process-ip", "--master-addr", panel="Scale"),
    "main_process_port": option(int, "Default: 29500.", "--main-process-port", "--master-port", panel="Scale"),
    "accelerate_config": option(Path, "Take the machines and the strategy from it.", panel="Scale", metavar="FILE"),
}
_LAUNCHERS = ("num_machines", "machine_rank", "main_process_ip", "main_process_port")
ALPHA = {"lora_alpha": option(float, "The adapters' scale times their rank. Default: twice the rank.", panel="LoRA")}
OPTIMIZER = {
    "global_batch_size": option(int, "Rows a step in all processes together, in place of --grad-accum.", panel="Step"),
    "lr": option(float, "Peak learning rate. Default: 2e-5, or 2e-4 with --lora.", panel="Step"),
    "warmup": option(float, "Share of the steps in which the rate rises. Default: 0.03.", panel="Step"),
    "schedule": option(str, "cosine (default) or linear, both to a tenth; or constant.", panel="Step"),
    "betas": option(tuple[float, float], "AdamW's betas. Default: 0.9 0.95.", panel="Step", metavar="B1 B2"),
    "weight_decay": option(float, "For matrices, not norms or biases. Default: 0.", panel="Step"),
}


@with_flags(
    *(RUN, TASK, TRUST, DATA, HELD_OUT, LORA, ALPHA, CHECKPOINTS, BATCH, OPTIMIZER),
    *(PLANNING, EXECUTION, STORAGE, SPREAD, MACHINES),
)
def train(
    model: Annotated[str | None, typer.Argument(help="A Hub id or a local folder.", metavar="MODEL")] = None,
    config: Annotated[Path | None, typer.Option(help="YAML with the flags as keys; flags win.", metavar="FILE")] = None,
    **flags: Any,
) -> None:
    """Convert a model and train it. With no model and no config, run a quick start."""
    values = overlay(read_config_file(config) if config else {}, given({**flags, "model": model}))
    values |= read_settings(TrainConfig, {name: values.get(name) for name in ("resume", *SPREAD, *MACHINES)})
    rank_info = current_rank_info(values)
    values = with_launcher_settings(values, values.get("accelerate_config"), rank_info)
    is_unnamed = model is None and config is None
    if rank_info:
        with as_rank(rank_info) as ranks:
            run = _settle(values, is_unnamed, ranks)
            code = _train(run, ranks) if run else 0
    elif (run := _settle(values, is_unnamed, None)) is None:
        code = 0
    elif run.settings.processes > 1:
        code = _launch(run, model, given({"config": config, **flags}))
    elif run.settings.parallel_config.is_single:
        code = _train(run, None)
    else:
        with as_rank(RankInfo()) as ranks:
            code = _train(run, ranks)
    raise typer.Exit(code)


class _Run(NamedTuple):
    settings: TrainConfig
    planning: dict[str, Any]
    earlier: "RunFolder | None"


def _settle(values: dict[str, Any], is_unnamed: bool, ranks: "Ranks | None") -> _Run | None:
    """None if the run has finished already."""
    from fp8cli.distributed.launch import default_processes

    earlier, machines = None, values.get("num_machines", 1)
    if values.get("resume"):
        from fp8cli.training.resuming import find_run, resumed_settings, world_size

        if earlier := find_run(values, ranks):
            processes = values.get("processes", default_processes(machines, world_size(earlier)))
            values = resumed_settings(earlier, values | {"processes": processes})
    is_quick_start = is_unnamed and earlier is None
    defaults = quick_start_defaults(values) if is_quick_start else {}
    settings, planning = merge_settings({"processes": default_processes(machines, None), **defaults}, values)
    is_main = ranks is None or ranks.is_main
    will_launch = ranks is None and settings.processes > 1 and not settings.dry_run
    if is_quick_start and is_main and not will_launch:
        tell(f"Quick start: a short run of {settings.model} on {values.get('data', 'a small bundled sample')}.", "bold")
        tell("For a run of your own: fp8 train MODEL --data FILE")
    if earlier and earlier.record.get("status") == "finished":
        if is_main:
            started = f" It was started at {earlier.record['started']}." if "started" in earlier.record else ""
            show(f"The run in {earlier.path} has finished already.{started}")
        return None
    return _Run(settings, planning, earlier)


def _launch(run: _Run, model: str | None, flags: dict[str, Any]) -> int:
    from fp8cli.distributed import launch

    settings = run.settings
    machines = launch.Launch(*(getattr(settings, name) for name in ("processes", "num_machines", *MACHINES)))
    machines.check(is_trial=settings.dry_run)
    # The launcher's own flags stay behind.
    flags = {name: value for name, value in flags.items() if name not in ("dry_run", "processes", *_LAUNCHERS)}
    named = [as_argument(model)] if model else []
    command = machines.command(["train", *named, *as_words(flags), *["--debug"] * is_debugging()])
    if not settings.dry_run:
        return launch.run(command, is_debugging())
    _train(run, None)
    show(f"\nLaunch    {shlex.join(command)}")
    return 0


def _train(run: _Run, ranks: "Ranks | None") -> int:
    from fp8cli.commands.views.dry_run import show_job
    from fp8cli.commands.views.training import show_run
    from fp8cli.distributed.ranks import Ranks
    from fp8cli.training.run import prepared, train

    ranks = ranks or Ranks()
    try:
        with prepared(*run, ranks) as (job, latest):
            if run.settings.dry_run:
                view = functools.partial(show_job, job, latest.state["step"] if latest else 0)
            else:
                progress = training_progress if ranks.is_main else no_progress
                view = functools.partial(show_run, train(job, run.earlier, latest, progress, ranks))
            if ranks.is_main:
                view()
    except Stopped as stopped:
        if ranks.is_main:
            tell(str(stopped), "yellow")
        return 128 + stopped.signal_number
    return 0
