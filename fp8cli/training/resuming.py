"""Finds the run that `--resume` means, and checks that the new command agrees with it."""

import glob
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fp8cli.data.corpus import DATA_FORMAT
from fp8cli.distributed.ranks import Ranks
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.hf.folder.run_record import RECORD, REPLACEMENT
from fp8cli.model.layers import find_layers
from fp8cli.planner.saved import fit_to_model
from fp8cli.plans.plan import Plan
from fp8cli.plans.saved import read_plan
from fp8cli.settings import flag, options_of, plain, read_settings, subset, without
from fp8cli.training.adapters.settings import lora_settings
from fp8cli.training.config import TRAIN_OPTIONS, TrainConfig
from fp8cli.training.extending import steps_wanted
from fp8cli.training.job import Earlier
from fp8cli.training.output.run_folder import DEFAULT_PARENT, RunFolder, complete_finish, folder_stem, read_record

log = logging.getLogger(__name__)

INPUTS = tuple(options_of(TrainConfig, resume="input"))


def absolute(name: str | Path) -> str:
    """Return the absolute path of a file, folder or glob. A Hub id is returned unchanged."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() or glob.has_magic(str(name)) else str(name)


def absolute_input(value: Any) -> Any:
    """Apply `absolute` to an input as run.json holds it: a path, or a list of paths with weights."""
    return [item | {"path": absolute(item["path"])} for item in value] if isinstance(value, list) else absolute(value)


def find_run(given: Mapping[str, Any], ranks: Ranks | None) -> RunFolder | None:
    """Return the run in -o, or else the last one written under runs/. Return None if a new run is to start."""
    settings = read_settings(TrainConfig, subset(given, ["output", "model"]))
    path = settings.get("output")
    if path is None:
        stem = re.escape(folder_stem(settings["model"])) if "model" in settings else ".+"
        numbered = [x for x in DEFAULT_PARENT.glob(f"*/{RECORD}") if re.fullmatch(rf"{stem}-\d+", x.parent.name)]
        path = max(numbered, key=lambda record: record.stat().st_mtime, default=DEFAULT_PARENT / RECORD).parent
    ranks = ranks or Ranks()
    if ranks.is_main:
        complete_finish(path)
    ranks.wait()
    for live in (path / REPLACEMENT, path):
        if (live / RECORD).is_file():
            run = RunFolder(path, live, read_record(live))
            is_replaced = given.get("overwrite") and run.is_finished and _conflicts(run, given)
            return None if is_replaced else run
    if not {"model", "data"} <= given.keys():
        raise UsageError(f"{path} holds no run to resume. Name a run's folder with -o.")
    log.info("%s holds no run to resume, so this one starts at step 1.", path)
    return None


def resumed_settings(run: RunFolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run's saved settings with the changes that a resume allows. Raise an error for any other change."""
    steps = steps_wanted(run, subset(_plain(given), ["steps", "epochs"]))
    is_longer = steps > run.record["config"]["steps"]
    if conflicts := _conflicts(run, given, is_extended=is_longer and run.is_finished):
        hint = " Once it has finished, more --steps or --epochs extend it." * (is_longer and not run.is_finished)
        raise UsageError(f"{conflict(run, *conflicts)}{hint}")
    saved = _saved_config(run) | {"steps": steps}
    settings = without(subset(saved, TRAIN_OPTIONS), *_options_with_rule("not_inherited"))
    settings |= {name: _located(saved[name], path) for name, path in run.record.get("paths", {}).items()}
    settings |= subset(given, [*INPUTS, *_may_change(run)])
    batch = {"batch_size": _batch_size(run, _plain(given)), "grad_accum": None, "global_batch_size": run.rows_per_step}
    return settings | batch | {"epochs": None, "output": run.path}


def conflict(run: RunFolder, *differences: str) -> UsageError:
    return UsageError(
        f"Cannot resume {run.path}: {'; '.join(differences)}. Resume it as it was, or start a new run with another -o."
    )


def is_extended(run: RunFolder, config: TrainConfig) -> bool:
    """Return whether these resumed settings take a finished run further."""
    return run.is_finished and (config.steps or 0) > run.record["config"]["steps"]


def earlier_choices(run: RunFolder, config: TrainConfig) -> Earlier:
    settings = run.record.get("lora_settings", {})
    if config.lora_config and lora_settings(config.model, config.lora_config) != settings:
        raise conflict(run, f"--lora-config {config.lora_config} has other settings than it began with")
    return Earlier(_data_format_of(run), settings, run.extended_base)


def _data_format_of(run: RunFolder) -> int:
    """Return the data format that a run began with. Those from before it was recorded have the first."""
    found = run.record.get("data_format", 1)
    if found not in range(1, DATA_FORMAT + 1):
        raise Fp8Error(
            f"{run.path} has the data format {found!r}; this release reads up to {DATA_FORMAT}. Upgrade fp8cli."
        )
    return int(found)


def require_same_data(run: RunFolder, name: str, now: Mapping[str, Any] | None) -> None:
    """Refuse to resume if the tokens of `name` (data or eval_data) have changed. `now` describes them as just read."""
    was = run.record.get(name)
    if "data" not in run.record or (was and was["fingerprint"]) == (now and now["fingerprint"]):
        return

    def size(facts: Mapping[str, Any] | None) -> str:
        return f"{facts['records']:,} records of {facts['tokens']:,} tokens" if facts else "not given"

    change = f"was {size(was)}, and is now {size(now)}" if size(was) != size(now) else "now gives other tokens"
    raise conflict(run, f"{flag(name)} {change} (the files, their weights, the tokenizer or the chat template changed)")


def with_own_numerics(run: RunFolder, plan: Plan) -> Plan:
    """Return the plan without the head's centering, if the run began without it and is yet to finish."""
    if run.is_finished or run.record.get("centers_head"):
        return plan
    if any(layer.kind == "head" and not layer.products.forward for layer in plan.float8_layers):
        log.warning("This run began without centering its head's weight, and goes on so. A new run is more accurate.")
    return replace(plan, centers_head=False)


def require_same_plan(run: RunFolder, model: nn.Module, plan: Plan, given: Path) -> None:
    layers = fit_to_model(read_plan(given).for_any_vocabulary(), find_layers(model))
    for was, now in zip(plan.layers, layers, strict=True):
        if was.products != now.products:
            raise conflict(run, f"--plan {given} runs {now.name} differently from the run")


def _saved_config(run: RunFolder) -> dict[str, Any]:
    """Return the run's settings. A run that does not record `lora_experts` has no adapters on its experts."""
    return {"lora_experts": False} | run.record["config"]


def _options_with_rule(*rules: str) -> list[str]:
    return [name for name, option in TRAIN_OPTIONS.items() if option.resume in rules]


def _may_change(run: RunFolder) -> list[str]:
    """Return the options that the new command may set freely. Unchanged, a diverged run would diverge again."""
    after_divergence = ["may_change_after_divergence"] if "diverged_at" in run.record else []
    return _options_with_rule("may_change", "not_inherited", *after_divergence)


def _located(written: Any, resolved: Any) -> Any:
    """Return an input's absolute path, which works from anywhere, or the written one if the project has moved."""
    if isinstance(written, list):
        return [x | {"path": _located(x["path"], y["path"])} for x, y in zip(written, resolved, strict=True)]
    exists = Path(resolved).exists() or any(glob.iglob(resolved, recursive=True))  # noqa: PTH207
    return resolved if exists and absolute(written) != resolved else written


def _plain(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given options as run.json would hold them. Lower bounds are checked once the settings are merged."""
    options = without(TRAIN_OPTIONS, "plan", "emulate")
    return {name: plain(replace(options[name], ge=None).read(value)) for name, value in subset(given, options).items()}


def world_size(run: RunFolder) -> int:
    return run.record.get("world_size", 1)


def _batch_size(run: RunFolder, given: Mapping[str, Any]) -> int:
    """Return the micro-batch size to resume with: the given one, or one that keeps the global batch size."""
    rows, size, processes = (
        run.rows_per_step,
        run.record["config"]["batch_size"],
        given.get("processes", world_size(run)),
    )
    if given.get("grad_accum", 0) > 0:
        size = rows // max(given["grad_accum"] * processes, 1)
    elif processes != world_size(run):  # Take the largest size that leaves no rank idle, if there is one.
        size = next((each for each in range(size, 0, -1) if rows % max(each * processes, 1) == 0), size)
    return max(given.get("batch_size", size), 1)


def _conflicts(run: RunFolder, given: Mapping[str, Any], is_extended: bool = False) -> list[str]:
    """Describe each given option that differs from the run's and may not."""
    saved, values = _saved_config(run), _plain(given)
    differences = []
    for name, value in values.items():
        was = saved.get(name, plain(TRAIN_OPTIONS[name].default))
        if name in INPUTS:
            # Inputs are compared by content later. A finished run reads nothing, so its paths are compared.
            was, value = run.record.get("paths", {}).get(name, was and absolute_input(was)), absolute_input(value)
            agrees = value == was or not run.is_finished or is_extended
        elif name in ("steps", "epochs"):
            agrees = value == was or is_extended or steps_wanted(run, {name: value}) == saved["steps"]
        else:
            agrees = value == was or name in (*_options_with_rule("batch"), *_may_change(run))
            agrees = agrees or (name, value) in (("task", "auto"), ("recipe", run.record.get("recipe")))
        if not agrees:
            label = "the model" if name == "model" else flag(name)
            differences.append(f"{label} was {_shown(was)}, not {_shown(value)}")
    rows, size, processes = run.rows_per_step, _batch_size(run, values), values.get("processes", world_size(run))
    now = size * values["grad_accum"] * processes if "grad_accum" in values else size * max(rows // size, 1)
    if (now := values.get("global_batch_size") or now) != rows:
        factors = "--batch-size times --grad-accum" + " times --processes" * (max(processes, world_size(run)) > 1)
        differences.append(f"--global-batch-size ({factors}) was {rows}, not {now}")
    return differences


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{path} (weight {weight:g})".format(**value)
    return (
        "not given" if value in (None, []) else " ".join(map(_shown, value)) if isinstance(value, list) else str(value)
    )
