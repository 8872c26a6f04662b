"""Manages a run's folder: run.json, metrics and checkpoints while it runs, and the model at its end."""

import contextlib
import itertools
import json
import logging
import re
import shlex
import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fp8cli.errors import Fp8Error, require_schema
from fp8cli.hf.aux_files import write_aux_files
from fp8cli.hf.folder.disk import remove_if_empty, sync, write_atomically
from fp8cli.hf.folder.manifest import read_manifest
from fp8cli.hf.folder.metrics_file import append_lines, cut_metrics, cut_samples, read_metrics, write_lines
from fp8cli.hf.folder.replacing import contents_of, replacing_model, require_replaceable, writing_to
from fp8cli.hf.folder.run_record import METRICS, RECORD, REPLACEMENT, SAMPLES, is_record, logs_of, record_in
from fp8cli.hf.model_card import card_files
from fp8cli.limits import read_json
from fp8cli.training.checkpoint.folder import FOLDER, CheckpointFolder
from fp8cli.training.output.result import Output
from fp8cli.training.output.trackers import TRACKERS, move_logs, remove_curves

log = logging.getLogger(__name__)

SCHEMA = 1
DEFAULT_PARENT = Path("runs")
SECONDS_TO_APPEAR = 20  # A file that another machine wrote may take this long to show.


def check_output(path: Path, overwrite: bool) -> None:
    """Fail if a new run may not start in this folder."""
    if not contents_of(path):
        return
    status, step = record_in(path).get("status"), max(CheckpointFolder(path).steps(), default=None)
    if not overwrite and not (status in ("failed", "interrupted") and _holds_only_logs(path)):
        if status and status != "finished":
            held = f"holds a run that stopped{f', with a checkpoint at step {step}' if step else ''}"
            raise Fp8Error(f"{path} {held}. Add --resume to go on with it, or --overwrite to replace it.")
        held = "holds a finished run" if status else "is not empty"
        raise Fp8Error(f"{path} {held}. Choose another -o, or add --overwrite.")
    needed = [RECORD, METRICS, f"{REPLACEMENT}/{RECORD}", f"{REPLACEMENT}/{METRICS}"]
    needed += [FOLDER] * (path / FOLDER).is_file()
    ours = [*logs_in(path), *(f"{REPLACEMENT}/{name}" for name in logs_in(path / REPLACEMENT))]
    require_replaceable(path, dict.fromkeys(needed), ours)


def logs_in(folder: Path) -> tuple[str, ...]:
    """Return the names of run.json and the other logs, if the folder holds our run. They exist before any manifest."""
    return logs_of(record_in(folder))


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    try:
        record = read_json(path)
        require_schema(path, record["schema"], SCHEMA)
        if not is_record(record):
            raise KeyError("config")
    except (ValueError, KeyError, TypeError) as error:
        raise Fp8Error(
            f"{path} is not the record of a run, or is damaged. Restore it, or choose another -o."
        ) from error
    return record


def complete_finish(path: Path) -> None:
    """Finish the work of a run that was killed after it had written its whole model."""
    manifest = read_manifest(path)
    if (manifest and manifest.staging) or _is_replaced(path):
        with writing_to(path):
            if _is_replaced(path):
                RunFolder(path, path / REPLACEMENT, read_record(path)).tidy()


def _is_replaced(path: Path) -> bool:
    """Return whether an overwriting run has put its model in place, and has not yet removed its working subfolder."""
    record, replacement = record_in(path), record_in(path / REPLACEMENT)
    return record.get("status") == "finished" and "id" in record and record["id"] == replacement.get("id")


def folder_stem(model: str) -> str:
    return re.sub(r"[^\w.-]", "_", Path(model).resolve().name)


def fresh_folder(model: str) -> Path:
    numbered = (DEFAULT_PARENT / f"{folder_stem(model)}-{number}" for number in itertools.count(1))
    while True:
        with contextlib.suppress(FileExistsError):
            (path := next(numbered)).mkdir(parents=True)
            return path


def _holds_only_logs(folder: Path) -> bool:
    return (
        contents_of(folder) <= {RECORD, METRICS, *logs_in(folder), *TRACKERS, FOLDER}
        and not CheckpointFolder(folder).steps()
    )


def _remove_logs(folder: Path) -> None:
    """Remove the metrics and then run.json, which is what marks them as ours."""
    for name in reversed(logs_in(folder)):
        (folder / name).unlink(missing_ok=True)


class RunFolder:
    """A run's output folder `path`. Until it finishes, the run writes to `live`: a subfolder, if it overwrites."""

    def __init__(self, path: Path, live: Path, record: dict[str, Any]) -> None:
        self.path, self.live, self.record = path, live, record
        self._noting = threading.RLock()  # The watchdog's thread writes run.json when another rank dies.

    @classmethod
    def fresh(cls, path: Path) -> "RunFolder":
        live = path if _holds_only_logs(path) else path / REPLACEMENT
        if live != path:
            CheckpointFolder(live).remove_all()
            remove_curves(live, record_in(live))
            _remove_logs(live)
        elif (path / RECORD).exists():
            log.info("Starting again in %s, whose last run left no model.", path)
            _remove_logs(path)
        live.mkdir(parents=True, exist_ok=True)
        return cls(path, live, {"schema": SCHEMA})

    @property
    def checkpoints(self) -> CheckpointFolder:
        return CheckpointFolder(self.live)

    @property
    def is_finished(self) -> bool:
        return self.record.get("status") == "finished"

    @property
    def rows_per_step(self) -> int:
        """The global batch size. Old single-process runs did not record it."""
        config = self.record["config"]
        return int(self.record.get("global_batch_size") or config["batch_size"] * config["grad_accum"])

    @property
    def own_result(self) -> Path | None:
        """The folder itself, if it holds what the run saved when it last finished. An extension goes on from that."""
        return self.path if self.is_finished or "extensions" in self.record else None

    @property
    def extended_base(self) -> str | None:
        """The run's own result, if that is a whole model and so takes the place of MODEL."""
        return str(self.own_result) if self.own_result and not self.record["config"].get("lora") else None

    @property
    def resume_command(self) -> str:
        return shlex.join(["fp8", "train", "--resume", "-o", str(self.path)])

    def note(self, **facts: Any) -> None:
        """Add these keys to run.json."""
        with self._noting:
            self.record |= facts
            write_atomically(self.live / RECORD, json.dumps(self.record, indent=2) + "\n")

    def note_stop(self, status: str) -> None:
        """Record why a running run stopped. A failure to write is ignored, so that it cannot hide the first error."""
        with self._noting, contextlib.suppress(OSError):
            if self.record.get("status") == "running":
                self.note(status=status)

    def log_step(self, metrics: dict[str, Any]) -> None:
        append_lines(self.live / METRICS, [metrics])

    def amend_step(self, step: int, measures: Mapping[str, Any]) -> None:
        lines = [{**line, **measures} if line["step"] == step else line for line in self.metrics()]
        write_lines(self.live / METRICS, lines)

    def log_samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        if samples:
            append_lines(self.live / SAMPLES, samples)

    def cut_logs(self, steps: int) -> None:
        """Drop what was logged after this step. A run that starts again also evaluates the untrained model again."""
        cut_metrics(self.live / METRICS, steps)
        self.cut_samples(steps or -1)

    def cut_samples(self, steps: int) -> None:
        if SAMPLES in logs_of(self.record):
            cut_samples(self.live / SAMPLES, steps)

    def sync_logs(self) -> None:
        for name in logs_of(self.record)[1:]:
            sync(self.live / name)

    def metrics(self) -> Iterator[dict[str, Any]]:
        return read_metrics(self.live / METRICS)

    def finish(self, output: Output) -> None:
        """Put the model in place, together with a record that says `finished`."""
        replaced, finished = record_in(self.path), self.record | {"status": "finished"}
        with output.writing() as write, replacing_model(self.path, logs_in(self.path)) as staging:
            write(staging)
            write_aux_files(staging, card_files(finished, self.metrics(), output.aux_files))
            for name in logs_of(finished)[1:]:
                shutil.copy(self.live / name, staging)
            write_atomically(staging / RECORD, json.dumps(finished, indent=2) + "\n")
        self.record = finished
        if self.live != self.path:
            remove_curves(self.path, replaced)

    def tidy(self) -> None:
        """Once the model is in place, clear away what the run no longer needs, and what is left of the run before."""
        if not self.record["config"].get("save_every"):
            self.checkpoints.remove_all()
        if self.live == self.path:
            return
        CheckpointFolder(self.path).remove_all()  # They would pass for this run's.
        _remove_logs(self.live)
        with contextlib.suppress(Fp8Error, OSError):  # If files of the user's are in the way, ours stay where they are.
            self.checkpoints.move_to(CheckpointFolder(self.path))
        move_logs(self.live, self.path, self.record)
        remove_if_empty(self.live)
        self.live = self.path


class ReadOnlyRunFolder(RunFolder):
    """The run folder as ranks other than 0 see it. Only rank 0 writes run.json and the metrics."""

    def note(self, **facts: Any) -> None:
        self.record |= facts

    def log_step(self, metrics: dict[str, Any]) -> None:
        pass

    def amend_step(self, step: int, measures: Mapping[str, Any]) -> None:
        pass

    def log_samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        pass

    def cut_samples(self, steps: int) -> None:
        pass

    def sync_logs(self) -> None:
        pass

    def finish(self, output: Output) -> None:
        with output.writing():
            pass

    def tidy(self) -> None:
        pass

    def require_shared(self) -> None:
        """Raise unless this machine sees rank 0's folder, which would otherwise show only at the first checkpoint."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while record_in(self.live).get("id") != self.record["id"]:
            if time.monotonic() > deadline:
                raise Fp8Error(
                    f"This machine does not see the run in {self.path}, where each rank writes its shard. "
                    "Give -o a folder that all machines share."
                )
            time.sleep(0.2)
