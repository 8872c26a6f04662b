"""A run's checkpoints on disk. One has its name only while it is whole, whenever the process is killed."""

import contextlib
import json
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp8cli.checkpoints.saving import sync
from fp8cli.errors import Fp8Error, require_schema

log = logging.getLogger(__name__)

SCHEMA = 1
FOLDER, STATE = "checkpoints", "checkpoint.json"

_NAME = re.compile(r"step-([0-9]+)")
_WRITING, _REMOVING = ".writing", ".removing"
_KEYS = {"step", "position", "rows", "optimizer_steps", "files"}


class Checkpoint(NamedTuple):
    path: Path
    state: dict[str, Any]


class CheckpointFolder:
    def __init__(self, run: Path) -> None:
        self.path = run / FOLDER
        self.draft = self.path / _WRITING

    def steps(self) -> dict[int, Path]:
        """Oldest first."""
        names = (_NAME.fullmatch(path.name) for path in self.path.glob("step-*"))
        return dict(sorted((int(name[1]), self.path / name[0]) for name in names if name))

    def latest(self) -> Checkpoint | None:
        """Passes over those that were damaged after they were written, as by a copy that was cut short."""
        paths = list(self.steps().values())
        for path in reversed(paths):
            if state := _state_if_whole(path):
                return Checkpoint(path, state)
            log.warning("%s is damaged: a file is missing, or not as it was written.", path)
        if paths:
            raise Fp8Error(f"No checkpoint in {self.path} is whole. Restore one, or start again with --overwrite.")
        return None

    @contextlib.contextmanager
    def adding(self, state: dict[str, Any], keep: int) -> Iterator[Path]:
        """Yields where to write. Older checkpoints go only once the new one is safely on disk."""
        self._clear_leftovers()
        draft, step = self.draft, state["step"]
        try:
            draft.mkdir(parents=True)
            yield draft
            files = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
            (draft / STATE).write_text(json.dumps({"schema": SCHEMA, **state, "files": files}, indent=2) + "\n")
            sync(draft)
            for damaged in [path for at, path in self.steps().items() if at >= step]:
                self._remove(damaged)
            draft.rename(self.path / f"step-{step:06}")
            sync(self.path)
        finally:
            self._clear_leftovers()
        for old in list(self.steps().values())[:-keep]:
            self._remove(old)

    def remove_all(self) -> None:
        self._clear_leftovers()
        for path in self.steps().values():
            self._remove(path)
        self._clear_leftovers()

    def _remove(self, path: Path) -> None:
        shutil.rmtree(path.rename(self.path / _REMOVING))

    def _clear_leftovers(self) -> None:
        for name in (_WRITING, _REMOVING):
            shutil.rmtree(self.path / name, ignore_errors=True)
        with contextlib.suppress(OSError):  # unless it is empty
            self.path.rmdir()


def _state_if_whole(path: Path) -> dict[str, Any] | None:
    try:
        state = json.loads((path / STATE).read_bytes())
        require_schema(path, state["schema"], SCHEMA)
        is_whole = all((path / name).stat().st_size == size for name, size in state["files"].items())
        return state if is_whole and state.keys() >= _KEYS else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
