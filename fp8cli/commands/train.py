"""`fp8 train`: resolves the options, then trains in this process, joins a launcher's ranks, or launches them."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from fp8cli.commands.options import MODEL_ARGUMENT, as_argument, as_words, given, with_flags
from fp8cli.commands.output import is_debugging, show, tell
from fp8cli.commands.rank import as_rank
from fp8cli.distributed.rank_info import RankInfo, current_rank_info, with_launcher_settings
from fp8cli.errors import Fp8Error, OutOfMemory, is_out_of_memory
from fp8cli.settings import options_of, read_settings, subset, without
from fp8cli.signals import Stopped
from fp8cli.training import config as configuration
from fp8cli.training.config import PLANNING_OPTIONS, TRAIN_OPTIONS, TrainConfig, merge_settings, overlay

if TYPE_CHECKING:
    from fp8cli.distributed.ranks import Ranks
    from fp8cli.hf.hub import HubRepo
    from fp8cli.training.job import Job
    from fp8cli.training.output.run_folder import RunFolder


@with_flags(PLANNING_OPTIONS, TRAIN_OPTIONS)
def train(
    model: Annotated[str | None, MODEL_ARGUMENT] = None,
    config: Annotated[Path | None, typer.Option(help="YAML with the flags as keys; flags win.", metavar="FILE")] = None,
    **flags: Any,
) -> None:
    """Convert a model and train it. With no model and no config, run a quick start."""
    values = overlay(configuration.read_config_file(config) if config else {}, given({**flags, "model": model}))
    values |= read_settings(TrainConfig, subset(values, ["resume", *options_of(TrainConfig, panel="Scale")]))
    rank_info = current_rank_info(values)
    values = with_launcher_settings(values, values.get("accelerate_config"), rank_info)
    is_unnamed = model is None and config is None
    if rank_info:
        with as_rank(rank_info) as ranks:
            run = _resolve_run(values, is_unnamed, ranks)
            code = _train(run, ranks) if run else 0
    elif (run := _resolve_run(values, is_unnamed, None)) is None:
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
    earlier: "RunFolder | None"  # The run to resume.


def _resolve_run(values: dict[str, Any], is_unnamed: bool, ranks: "Ranks | None") -> _Run | None:
    """Merge the options with a resumed run's or the quick start's. Return None if the run has already finished."""
    from fp8cli.distributed.launch import default_processes

    earlier, machines = None, values.get("num_machines", 1)
    if values.get("resume"):
        from fp8cli.training.resuming import find_run, is_extended, resumed_settings, world_size

        if earlier := find_run(values, ranks):
            processes = values.get("processes", default_processes(machines, world_size(earlier)))
            values = resumed_settings(earlier, values | {"processes": processes})
    is_quick_start = is_unnamed and earlier is None
    defaults = configuration.quick_start_defaults(values) if is_quick_start else {}
    settings, planning = merge_settings({"processes": default_processes(machines, None), **defaults}, values)
    is_main = ranks is None or ranks.is_main
    will_launch = ranks is None and settings.processes > 1 and not settings.dry_run
    if is_quick_start and is_main and not will_launch:
        data = ", ".join(str(each.path) for each in settings.data) if "data" in values else "a small bundled sample"
        tell(f"Quick start: a short run of {settings.model} on {data}.", "bold")
        tell("For a run of your own: fp8 train MODEL --data FILE")
    if earlier and earlier.is_finished and not is_extended(earlier, settings):
        if is_main:
            started = f" It was started at {earlier.record['started']}." if "started" in earlier.record else ""
            show(f"The run in {earlier.path} has finished already.{started} More --steps or --epochs extend it.")
            is_wanted = settings.push_to_hub != earlier.record.get("uploaded_to") and not settings.dry_run
            if is_wanted and (repo := _hub_repo(settings)):
                repo.create()
                _upload(repo, earlier)
        return None
    return _Run(settings, planning, earlier)


def _launch(run: _Run, model: str | None, flags: dict[str, Any]) -> int:
    """Start the ranks through accelerate and return the exit code. A dry run only prints the command."""
    from fp8cli.distributed import launch

    config = run.settings
    address = config.main_process_ip, config.main_process_port
    sizes = config.processes, config.num_machines
    machines = launch.Launch(*sizes, config.machine_rank, *address, config.accelerate_config)
    machines.check(config.dry_run)
    flags = without(flags, "dry_run", *options_of(TrainConfig, launcher_only=True))
    named = [as_argument(model)] if model else []
    command = machines.command(["train", *named, *as_words(flags), *["--debug"] * is_debugging()])
    if not config.dry_run:
        return launch.run(command, is_debugging())
    _train(run, None)
    show(f"\nLaunch    {shlex.join(command)}")
    return 0


def _train(run: _Run, ranks: "Ranks | None") -> int:
    from fp8cli.commands.views.dry_run import show_job
    from fp8cli.commands.views.training import no_progress, show_run, training_progress
    from fp8cli.distributed.ranks import Ranks
    from fp8cli.training.run import prepared, train

    ranks = ranks or Ranks()
    repo = _hub_repo(run.settings) if ranks.is_main else None
    try:
        with prepared(*run, ranks) as (job, latest):
            if run.settings.dry_run:
                if ranks.is_main:
                    show_job(job, run.earlier.record if run.earlier else {}, latest)
                return 0
            if repo:
                repo.create()
            with _advising_on_memory(job):
                folder = train(job, run.earlier, latest, training_progress if ranks.is_main else no_progress, ranks)
            if ranks.is_main:
                show_run(folder)
            if repo:
                _upload(repo, folder)
    except Stopped as stopped:
        if ranks.is_main:
            tell(str(stopped), "yellow")
        return 128 + stopped.signal_number
    return 0


@contextlib.contextmanager
def _advising_on_memory(job: "Job") -> Iterator[None]:
    from fp8cli.commands.views.fit import out_of_memory_advice

    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(out_of_memory_advice(job)) from error


def _hub_repo(settings: TrainConfig) -> "HubRepo | None":
    from fp8cli.hf.hub import HubRepo

    return None if settings.push_to_hub is None else HubRepo(settings.push_to_hub, settings.public)


def _upload(repo: "HubRepo", folder: "RunFolder") -> None:
    """Upload a finished run, and note that in run.json, so that `--resume` retries only an upload that failed."""
    if folder.record["config"].get("lora") and Path(folder.record.get("base", "")).is_absolute():
        tell(f"The adapter names its base as the local folder {folder.record['base']}.", "yellow")
    try:
        address = repo.upload(folder.path)
    except Fp8Error as error:
        retry = f"{folder.resume_command} --push-to-hub {repo.name}"
        raise Fp8Error(f"The model is saved in {folder.path}. {error} To upload it: {retry}") from error
    folder.note(uploaded_to=repo.given_name)
    show(f"Uploaded to {address}")
