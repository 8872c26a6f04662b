"""A run's folder: metrics, the record and checkpoints while it runs, and the model at its end."""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8cli.checkpoints.saving import (
    METRICS,
    RECORD,
    contents_of,
    help_to_write,
    record_in,
    replacing_model,
    sync,
    write_model,
)
from fp8cli.errors import Fp8Error, require_schema
from fp8cli.planning.plan import Plan
from fp8cli.training.checkpoint_folder import FOLDER, CheckpointFolder

log = logging.getLogger(__name__)

SCHEMA = 1
DEFAULT_PARENT = Path("runs")
# Where a run that overwrites keeps its files, so that the old run stays whole until the new one has finished.
REPLACEMENT = "in-progress"

SECONDS_TO_APPEAR = 20  # for a file that another machine has written

_DRAFT = f".{RECORD}"
_TRACKED = ("tensorboard", "wandb")


def check_output(path: Path | None, overwrite: bool) -> None:
    """For a run that starts afresh."""
    if path is None or not contents_of(path) - {_DRAFT}:
        return
    with locked(path):
        status, step = record_in(path).get("status"), max(CheckpointFolder(path).steps(), default=None)
    if overwrite or (status in ("failed", "interrupted") and _holds_only_logs(path)):
        return
    if status and status != "finished":
        held = f"holds a run that stopped{f', with a checkpoint at step {step}' if step else ''}"
        raise Fp8Error(f"{path} {held}. Add --resume to go on with it, or --overwrite to replace it.")
    held = "holds a finished run" if status else "is not empty"
    raise Fp8Error(f"{path} {held}. Choose another -o, or add --overwrite.")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system lets go when the process ends, however it ends. Where there are no locks, there is no check."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError as error:
                    raise Fp8Error(f"A run is still going in {path}. Stop it, or choose another -o.") from error
        yield


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes())
        require_schema(path, record["schema"], SCHEMA)
        if not record["config"].keys() >= {"model", "data", "steps", "batch_size", "grad_accum"}:
            raise KeyError("config")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Fp8Error(
            f"{path} is not the record of a run, or is damaged. Restore it, or choose another -o."
        ) from error
    return record


def folder_stem(model: str) -> str:
    return re.sub(r"[^\w.-]", "_", Path(model).resolve().name)


def fresh_folder(model: str) -> Path:
    for number in itertools.count(1):
        path = DEFAULT_PARENT / f"{folder_stem(model)}-{number}"
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        return path
    raise AssertionError


def _holds_only_logs(folder: Path) -> bool:
    return contents_of(folder) <= {RECORD, _DRAFT, METRICS, *_TRACKED, FOLDER} and not CheckpointFolder(folder).steps()


class RunFolder:
    def __init__(self, path: Path, live: Path, record: dict[str, Any]) -> None:
        """`live` is where the run writes until it has finished."""
        self.path, self.live, self.record = path, live, record
        self._noting = threading.RLock()  # when another rank dies, a second thread notes it and ends the process

    @classmethod
    def fresh(cls, path: Path) -> "RunFolder":
        live = path if _holds_only_logs(path) else path / REPLACEMENT
        if live != path:
            # The record goes first: without it, nothing else here is taken for a run.
            (live / RECORD).unlink(missing_ok=True)
            CheckpointFolder(live).remove_all()
        elif (path / RECORD).exists():
            log.info("Starting again in %s, whose last run left no model.", path)
        live.mkdir(parents=True, exist_ok=True)
        return cls(path, live, {"schema": SCHEMA})

    @property
    def checkpoints(self) -> CheckpointFolder:
        return CheckpointFolder(self.live)

    def note(self, **facts: Any) -> None:
        """Adds to run.json."""
        with self._noting:
            self.record |= facts
            with (self.live / _DRAFT).open("w", encoding="utf-8") as draft:
                draft.write(json.dumps(self.record, indent=2) + "\n")
                draft.flush()
                os.fsync(draft.fileno())
            (self.live / _DRAFT).replace(self.live / RECORD)

    def note_stop(self, status: str) -> None:
        """Unless the run has ended already. A full disk must not hide the first error."""
        with self._noting, contextlib.suppress(OSError):
            if self.record.get("status") == "running":
                self.note(status=status)

    def cut_metrics(self, steps: int) -> None:
        """Later lines are of steps that will be taken again, and the last may be half written."""
        with (self.live / METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in itertools.islice(file, steps) if line.endswith(b"\n")))

    def log_step(self, metrics: dict[str, float]) -> None:
        with (self.live / METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def sync_metrics(self) -> None:
        sync(self.live / METRICS)

    def metrics(self) -> Iterator[dict[str, float]]:
        with (self.live / METRICS).open() as file:
            yield from map(json.loads, file)

    def finish(self, model: Any, preprocessor: Any, plan: Plan, keep_checkpoints: bool) -> None:
        """Until the record says `finished`, the checkpoints are there and a resumed run does all this again."""
        old = self.live
        with replacing_model(self.path) as staging:
            write_model(staging, model, plan, preprocessor)
            for name in (RECORD, METRICS):
                shutil.copy(old / name, staging)
            if old != self.path:
                self._remove_replaced_run()
        self.live = self.path
        self.note(status="finished")
        if old != self.path:
            (old / RECORD).unlink()
        if not keep_checkpoints:
            CheckpointFolder(old).remove_all()
        if old != self.path:
            for entry in [entry for name in (FOLDER, *_TRACKED) for entry in (old / name).glob("*")]:
                (self.path / entry.parent.name).mkdir(exist_ok=True)
                entry.replace(self.path / entry.relative_to(old))
            shutil.rmtree(old)

    def _remove_replaced_run(self) -> None:
        """Its checkpoints and curves would pass for the new run's."""
        CheckpointFolder(self.path).remove_all()
        config = record_in(self.path).get("config")  # the file may be another program's
        if isinstance(config, dict) and "tensorboard" in (config.get("tracker") or ()):
            shutil.rmtree(self.path / "tensorboard", ignore_errors=True)


class FollowedFolder(RunFolder):
    """The folder to every rank but the first, which alone keeps the record and the metrics."""

    def note(self, **facts: Any) -> None:
        self.record |= facts

    def log_step(self, metrics: dict[str, float]) -> None:
        pass

    def sync_metrics(self) -> None:
        pass

    def finish(self, model: Any, preprocessor: Any, plan: Plan, keep_checkpoints: bool) -> None:
        help_to_write(model)

    def require_shared(self) -> None:
        """Now, and not at the first checkpoint."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while record_in(self.live).get("id") != self.record["id"]:
            if time.monotonic() > deadline:
                raise Fp8Error(
                    f"This machine does not see the run in {self.path}, where each rank writes its shard. "
                    "Give -o a folder that all machines share."
                )
            time.sleep(0.2)
