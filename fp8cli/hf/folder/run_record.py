"""Reads a folder's run.json, for commands that use the model beside it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp8cli.errors import Fp8Error
from fp8cli.limits import read_json

log = logging.getLogger(__name__)

RECORD, METRICS, SAMPLES = "run.json", "metrics.jsonl", "samples.jsonl"
# A run that overwrites keeps its files in this subfolder, so that the old run stays whole until the new one finishes.
REPLACEMENT = "in-progress"
_SETTINGS = {"model", "data", "steps", "batch_size", "grad_accum"}


def is_record(content: Any) -> bool:
    """Return whether parsed JSON is one of our run records. Other programs write a run.json too."""
    config = content.get("config") if isinstance(content, dict) else None
    return isinstance(config, dict) and "schema" in content and config.keys() >= _SETTINGS


def record_in(folder: Path) -> dict[str, Any]:
    """Return the folder's run.json, or an empty dict if it is missing, unreadable or not ours."""
    try:
        content = read_json(folder / RECORD)
    except (OSError, ValueError, Fp8Error):
        return {}
    return content if is_record(content) else {}


def logs_of(record: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of the files that a run writes as it goes. run.json, which marks them as ours, comes first."""
    return (RECORD, METRICS, *[SAMPLES] * bool(record["config"].get("sample_prompts"))) if record else ()


def data_paths(value: Any) -> list[str]:
    """Return the paths in run.json's entry for `data` or `eval_data`: one path, or a list of paths with weights."""
    return [item["path"] for item in value] if isinstance(value, list) else [value] if value else []


def warn_if_superseded(folder: Path) -> None:
    """Warn that a folder still holds its old model, if a run that was to overwrite it has not finished."""
    earlier = record_in(folder)
    later = record_in(folder / REPLACEMENT) or earlier
    is_finished = earlier.get("status") == "finished"
    if not later or (is_finished and later.get("id") == earlier.get("id")):
        return
    if later is earlier and earlier.get("extensions"):
        step = earlier["extensions"][-1]["saved_step"]
        log.warning("Using the model of step %d in %s, as the run's extension has not finished.", step, folder)
        return
    log.warning(
        "Using the earlier model in %s%s. The --overwrite run started at %s has not finished (%s), so none of its "
        "training is in that model. To finish it: fp8 train --resume -o %s",
        folder,
        f", from the run started at {earlier['started']}" if is_finished and "started" in earlier else "",
        *(later.get("started"), later.get("status"), folder),
    )
