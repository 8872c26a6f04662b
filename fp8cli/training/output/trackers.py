"""Logs to TensorBoard and Weights & Biases, through accelerate's trackers."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from fp8cli.errors import Fp8Error, first_line
from fp8cli.hf.folder.disk import remove_if_empty

log = logging.getLogger(__name__)

TRACKERS = ("tensorboard", "wandb")  # Each logs to the run's subfolder of its name.
# This matches TensorBoard's files. Its hyperparameters go to a subfolder that is named for the time.
_EVENTS = re.compile(r"(\d+\.\d+/)?events\.out\.tfevents\.\d+\.[^/]+")


def remove_curves(folder: Path, record: Mapping[str, Any]) -> None:
    """Remove the TensorBoard events of the run with this record, which would show as part of the next run's curves."""
    logs = folder / "tensorboard"
    for path in list(logs.rglob("events.*")) if "tensorboard" in _trackers_of(record) else ():
        if _EVENTS.fullmatch(path.relative_to(logs).as_posix()):
            path.unlink()
            remove_if_empty(path.parent, logs)


def move_logs(source: Path, target: Path, record: Mapping[str, Any]) -> None:
    """Move a run's logs to another folder. Nothing there is replaced, except W&B's links to its latest run."""
    for name in _trackers_of(record):
        for entry in list((source / name).glob("*")):
            destination = target / name / entry.name
            if not destination.exists() or (destination.is_symlink() and entry.is_symlink()):
                with contextlib.suppress(OSError):
                    destination.parent.mkdir(exist_ok=True)
                    entry.replace(destination)
        remove_if_empty(source / name)


def _trackers_of(record: Mapping[str, Any]) -> list[str]:
    return [name for name in TRACKERS if name in (record.get("config", {}).get("tracker") or ())]


class Trackers:
    """The running trackers. A failure to start stops the run, and a later one only drops that tracker."""

    def __init__(self) -> None:
        self._running: list[GeneralTracker] = []

    def start(self, name: str, folder: Path, record: Mapping[str, Any], done: int) -> None:
        """Start the tracker `name` for a run that has taken `done` steps."""
        if name == "tensorboard":
            tracker = TensorBoardTracker(name, folder, purge_step=done + 1)  # The purge hides steps that are redone.
        else:
            title = os.environ.get("WANDB_NAME", Path(record["config"]["output"]).resolve().name)
            identity = {"id": record["id"], "resume": "allow", "name": title, "dir": str(folder)}
            tracker = WandBTracker(os.environ.get("WANDB_PROJECT", "fp8"), **identity)
        settings = {**record["config"], "recipe": record["recipe"], "arch": record["arch"]}
        try:
            tracker.start()
            self._running.append(tracker)
            if not done:
                tracker.store_init_configuration({key: _scalar(value) for key, value in settings.items()})
        except Exception as error:
            remedy = "Run wandb login, or set WANDB_MODE=offline" if name == "wandb" else "Check the disk"
            raise Fp8Error(f"--tracker {name} cannot start ({first_line(error)}). {remedy}.") from error

    def log(self, values: Mapping[str, float | None], step: int) -> None:
        for tracker in list(self._running):
            try:
                tracker.log({name: x for name, x in values.items() if x is not None}, step=step)
            except Exception as error:
                log.warning("Going on without %s, which failed: %s.", tracker.name, first_line(error))
                self._running.remove(tracker)

    def close(self) -> None:
        while self._running:
            with contextlib.suppress(Exception):
                self._running.pop().finish()


def _scalar(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else str(value)
