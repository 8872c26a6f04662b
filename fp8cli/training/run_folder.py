"""A run's folder: metrics and the record while it runs, and the model at its end."""

import itertools
import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from fp8cli.checkpoints.saving import contents_of, save_model
from fp8cli.errors import Fp8Error
from fp8cli.planning.plan import Plan

log = logging.getLogger(__name__)

SCHEMA = 1
RECORD, METRICS = "run.json", "metrics.jsonl"
# Where a run that overwrites keeps its two files, so that the old run stays whole until the new one has finished.
REPLACEMENT = "in-progress"


def check_output(path: Path | None, overwrite: bool) -> None:
    contents = set() if path is None else contents_of(path)
    if path is None or overwrite or not contents:
        return
    status = _status(path)
    if status in ("failed", "interrupted") and contents <= {RECORD, METRICS}:
        log.info("Starting again in %s, whose last run left no model.", path)
        return
    holds = {"finished": "holds a finished run", "running": "holds a run that may still be going"}
    raise Fp8Error(f"{path} {holds.get(str(status), 'is not empty')}. Choose another -o, or add --overwrite.")


def _status(path: Path) -> str | None:
    try:
        return json.loads((path / RECORD).read_text(encoding="utf-8"))["status"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _fresh_folder(model: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", Path(model).resolve().name)
    for number in itertools.count(1):
        path = Path("runs", f"{name}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        return path
    raise AssertionError


class RunFolder:
    def __init__(self, path: Path | None, model: str) -> None:
        self.path = path or _fresh_folder(model)
        self.live = self.path if contents_of(self.path) <= {RECORD, METRICS} else self.path / REPLACEMENT
        self.live.mkdir(parents=True, exist_ok=True)
        (self.live / METRICS).write_text("")
        self.record: dict[str, Any] = {"schema": SCHEMA}

    def note(self, **facts: Any) -> None:
        """Adds to run.json."""
        self.record |= facts
        draft = self.live / f".{RECORD}"
        draft.write_text(json.dumps(self.record, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.live / RECORD)

    def log_step(self, metrics: dict[str, float]) -> None:
        with (self.live / METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def finish(self, model: PreTrainedModel, preprocessor: Any, plan: Plan) -> None:
        save_model(self.path, model, plan, preprocessor, extra_files=[self.live / RECORD, self.live / METRICS])
        if self.live != self.path:
            shutil.rmtree(self.live)
            self.live = self.path
        self.note(status="finished")
