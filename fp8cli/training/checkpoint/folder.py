"""Manages a run's checkpoints on disk. Each is renamed into place once it is complete, so a kill leaves no half one."""

import contextlib
import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from fp8cli.distributed.ranks import Ranks
from fp8cli.errors import Fp8Error, require_schema
from fp8cli.hf.folder.disk import remove_if_empty, sync, sync_entry
from fp8cli.hf.folder.manifest import matches, sha256_of
from fp8cli.limits import LimitError, read_json
from fp8cli.plans.plan import PLAN_FILE

log = logging.getLogger(__name__)

SCHEMA = 1
FOLDER, STATE = "checkpoints", "checkpoint.json"

_NAME = re.compile(r"step-([0-9]{6,})")
_WRITING, _REMOVING = ".writing", ".removing"
_OWN_FILES = ("shard-[0-9]*-model-[0-9]*-of-[0-9]*.safetensors", STATE, PLAN_FILE)
_KEYS = {"step", "position", "rows", "optimizer_steps", "files"}
THREADS = 8


class Checkpoint(NamedTuple):
    path: Path
    state: dict[str, Any]


class Damaged(Exception):
    """The message says what is wrong with the checkpoint."""


class CheckpointFolder:
    def __init__(self, run: Path) -> None:
        self.path = run / FOLDER
        self.draft = self.path / _WRITING

    def steps(self) -> dict[int, Path]:
        """Return our checkpoints by step, oldest first. Other programs use such folder names too, and are left out."""
        named = ((step_named(path), path) for path in self.path.glob("step-*") if _is_ours(path))
        return dict(sorted((step, path) for step, path in named if step is not None))

    def latest(self, run_id: str | None, ranks: Ranks) -> Checkpoint | None:
        """Return the newest checkpoint that matches its checksums. Each rank checks a share of its files."""
        steps = self.steps()
        for step in reversed(steps):
            if checkpoint := self.checked(step, run_id, ranks):
                return checkpoint
        if steps:
            raise Fp8Error(f"No checkpoint in {self.path} is whole. Restore one, or start again with --overwrite.")
        return None

    def checked(self, step: int, run_id: str | None, ranks: Ranks) -> Checkpoint | None:
        """Return this step's checkpoint if it matches its checksums, and else warn."""
        path = self.steps().get(step, self.path / f"step-{step:06}")
        try:
            state, damage = checked_state(path, step, run_id, ranks), None
        except Damaged as error:
            state, damage = {}, str(error)
        if not (damage := next(filter(None, ranks.each(damage)), None)):
            return Checkpoint(path, state)
        log.warning("%s is damaged, and is passed over: %s.", path, damage)
        return None

    @contextlib.contextmanager
    def adding(self, state: dict[str, Any], checksums: dict[str, str]) -> Iterator[Path]:
        """Yield a folder to write a checkpoint in, then commit it. Files that `checksums` lacks by then are hashed."""
        self._clear_leftovers()
        draft, step = self.draft, state["step"]
        try:
            draft.mkdir(parents=True)
            yield draft
            files = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
            checksums = checksums | checksums_of(draft / name for name in files.keys() - checksums.keys())
            content = {"schema": SCHEMA, **state, "files": files, "checksums": dict(sorted(checksums.items()))}
            (draft / STATE).write_text(json.dumps(content | {"checksum": _own_checksum(content)}, indent=2) + "\n")
            sync(draft)
            self.remove_from(step)  # These are damaged, or the run would not have come to this step again.
            _move(draft, self.path / f"step-{step:06}")
            sync_entry(self.path)
        finally:
            self._clear_leftovers()

    def prune(self, keep: int, good_until: int, keeps_best: bool = False) -> None:
        """Remove all but the newest `keep` checkpoints, the newest one up to step `good_until`, and maybe the best."""
        steps = self.steps()
        kept = {*list(steps)[-keep:], max((step for step in steps if step <= good_until), default=None)}
        for step in [x for x in steps if x in kept and keeps_best]:  # A run may resume from any of them.
            with contextlib.suppress(OSError, ValueError, AttributeError, LimitError):
                kept.add(best_step_of(read_json(steps[step] / STATE)))
        for step in sorted(steps.keys() - kept):
            self._remove(steps[step])

    def remove_from(self, first_step: int) -> None:
        for step, path in self.steps().items():
            if step >= first_step:
                self._remove(path)

    def remove_all(self) -> None:
        self.remove_from(0)
        self._clear_leftovers()

    def move_to(self, other: "CheckpointFolder") -> None:
        for path in self.steps().values():
            other.path.mkdir(exist_ok=True)
            _move(path, other.path / path.name)
        self._clear_leftovers()

    def _remove(self, path: Path) -> None:
        """Remove a checkpoint. If the user has put files of their own in its folder, those stay."""
        if path.is_symlink():
            path.unlink()
        elif set(own := _own_files(path)) == set(path.iterdir()):
            shutil.rmtree(self.path / _REMOVING, ignore_errors=True)
            shutil.rmtree(path.rename(self.path / _REMOVING))
        else:
            for file in own:
                file.unlink()
        remove_if_empty(self.path)

    def _clear_leftovers(self) -> None:
        for name in (_WRITING, _REMOVING):
            shutil.rmtree(self.path / name, ignore_errors=True)
        remove_if_empty(self.path)


def best_step_of(state: dict[str, Any]) -> int:
    """Return the step with the lowest held-out loss up to a checkpoint, or 0."""
    return int(state.get("evaluations", {}).get("best_step", 0))


def step_named(path: Path) -> int | None:
    name = _NAME.fullmatch(path.name)
    return int(name[1]) if name else None


def checksums_of(paths: Iterable[Path]) -> dict[str, str]:
    """Return the SHA-256 of each file, by name."""
    paths = list(paths)
    with ThreadPoolExecutor(THREADS) as pool:
        return {path.name: checksum for path, checksum in zip(paths, pool.map(sha256_of, paths), strict=True)}


def _own_checksum(content: dict[str, Any]) -> str:
    """Return the SHA-256 of everything in checkpoint.json except its own checksum."""
    others = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()


def _own_files(path: Path) -> list[Path]:
    """Return the checkpoint's own files, in the order to remove them. The plan is last, as it marks them as ours."""
    files = (file for file in path.iterdir() if matches(file.name, _OWN_FILES) and file.is_file())
    return sorted(files, key=lambda file: (file.name == PLAN_FILE, file.name == STATE))


def _is_ours(path: Path) -> bool:
    """Return whether we wrote this folder, by its plan or its checkpoint.json. A damaged one may lack either."""
    if (path / PLAN_FILE).is_file() and not any(path.glob("*config.json")):  # With a config, it is a saved model.
        return True
    try:
        return bool(read_json(path / STATE).keys() >= _KEYS)
    except (OSError, ValueError, AttributeError, LimitError):
        return False


def _move(checkpoint: Path, target: Path) -> None:
    """Rename a checkpoint, or move its files in beside the user's if a folder of that name exists."""
    if not target.exists():
        checkpoint.rename(target)
        return
    if not target.is_dir() or _own_files(target):
        raise Fp8Error(f"{target} is not fp8's, and a checkpoint needs its name. Move it away, then add --resume.")
    for file in _own_files(checkpoint):
        file.rename(target / file.name)
    remove_if_empty(checkpoint)


def checked_state(path: Path, step: int, run_id: str | None, ranks: Ranks) -> dict[str, Any]:
    """Read checkpoint.json, and check this rank's share of the files against it."""
    try:
        state = read_json(path / STATE)
        require_schema(path, state["schema"], SCHEMA)
        has_checksums = "checksum" in state or "checksums" in state  # The first releases wrote none.
        if not state.keys() >= _KEYS or (has_checksums and state["checksum"] != _own_checksum(state)):
            raise Damaged(f"{STATE} is not as it was written")
        if state["step"] != step:
            raise Damaged(f"its {STATE} is of step {state['step']}")
        if state.get("run", run_id) != run_id:
            raise Damaged("it belongs to another run")
        for name, size in state["files"].items():
            if not (path / name).is_file() or (path / name).stat().st_size != size:
                raise Damaged(f"{name} is missing, or of another size than it was written")
        if extra := {file.name for file in path.glob("shard-*.safetensors")} - state["files"].keys():
            raise Damaged(f"{min(extra)} was not written with it")
        share = sorted(state.get("checksums", ()))[ranks.rank :: ranks.size]
        for name, checksum in checksums_of(path / name for name in share).items():
            if checksum != state["checksums"][name]:
                raise Damaged(f"{name} does not match its checksum")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, LimitError) as error:
        raise Damaged(f"{STATE}, or a file that it lists, cannot be read") from error
    return state
