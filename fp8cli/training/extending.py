"""Extends a finished run, when `--resume` comes with more steps or epochs."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fp8cli.training.evaluation.history import EvaluationHistory
from fp8cli.training.output.run_folder import RunFolder
from fp8cli.training.schedule import Schedule

log = logging.getLogger(__name__)


def steps_wanted(run: RunFolder, given: Mapping[str, Any]) -> int:
    """Return the run's length under the given `steps` or `epochs`."""
    record = run.record
    if given.get("epochs") in (None, record["config"].get("epochs")) or "data" not in record:
        return int(given.get("steps", record["config"]["steps"]))
    return math.ceil(given["epochs"] * -(-record["data"]["rows"] // run.rows_per_step))


def extensions_of(run: RunFolder | None, has_checkpoint: bool) -> list[dict[str, Any]]:
    """Return run.json's `extensions`, with a new one if the run has finished. Each keeps what the old result was."""
    record = run.record if run else {}
    if not run or not run.is_finished:
        return list(record.get("extensions", ()))
    steps = record["config"]["steps"]
    saved_step = record.get("saved_step", steps)
    after = record.get("last_step", steps) if has_checkpoint else saved_step
    history = asdict(EvaluationHistory.of_finished(record, saved_step))
    earlier = [each for each in record.get("extensions", ()) if each["after"] < after]
    return [*earlier, {"after": after, "steps": steps, "saved_step": saved_step, "evaluations": history}]


def announce_extension(schedule: Schedule, has_moments: bool) -> None:
    log.info("Extending the run from %d to %d steps.", schedule.extensions[-1]["steps"], schedule.steps)
    log.info("%s.", schedule.describe_extension())
    if not has_moments:
        log.warning("AdamW's moments start from zero. A finished run keeps them only with --save-every.")
