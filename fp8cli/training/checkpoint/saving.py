"""Writes and prunes checkpoints in a background thread, one job after another."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fp8cli.distributed.ranks import Ranks
from fp8cli.errors import Fp8Error
from fp8cli.hf.folder.disk import sync_entry, write_failure
from fp8cli.hf.folder.manifest import sha256_of
from fp8cli.hf.weights.files import split_into_files
from fp8cli.plans.plan import PLAN_FILE, Plan
from fp8cli.training.checkpoint.folder import THREADS, CheckpointFolder
from fp8cli.training.checkpoint.shards import SavedShard, shard_file_name, write_shards
from fp8cli.training.checkpoint.staging import StagingBuffer
from fp8cli.training.checkpoint.state import optimizer_steps, own_shards
from fp8cli.training.step.stepper import Stepper

FILE_BYTES = 10**9


class CheckpointSaver:
    """Training waits only for the copy to host memory, and for the checkpoint before, if that is still being written.

    All ranks call `save`. Each rank of a sharded model writes its own shard, and under DDP rank 0 writes everything.
    """

    def __init__(self, stepper: Stepper, plan: Plan) -> None:
        parallel = stepper.parallel.config
        self._stepper, self._plan = stepper, plan.to_yaml()
        self._takes_part = parallel.shards > 1 or stepper.ranks.is_main
        self._ranks = stepper.ranks.for_another_thread() if parallel.shards > 1 else Ranks()
        local_ranks = min(parallel.shards, parallel.processes // parallel.machines)
        self._staging = StagingBuffer(stepper.parallel.device, local_ranks)
        self._thread, self._cancelled = ThreadPoolExecutor(1, "checkpoint"), threading.Event()
        self._last: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        """Let a checkpoint that is being written finish, unless the user has asked to stop at once."""
        if isinstance(error, KeyboardInterrupt):
            self._cancelled.set()
        self._thread.shutdown()

    def reserve(self) -> None:
        """Pin the host memory now, so that the first save takes no longer than the others."""
        self._staging.reserve(own_shards(self._stepper, optimizer_steps(self._stepper)))

    def save(
        self, folder: CheckpointFolder, facts: Mapping[str, Any], *, in_background: bool, with_moments: bool = True
    ) -> None:
        """Write a checkpoint, with `facts` in its checkpoint.json. The stepper must have been drained."""
        self.wait()
        self._stepper.converted.apply()  # Before a process's first step, this is a collective.
        if not self._takes_part:
            return
        counts = optimizer_steps(self._stepper) if with_moments else {}
        shards, state = own_shards(self._stepper, counts), {"step": self._stepper.steps_taken, **facts}
        if is_staged := in_background and self._staging.reserve(shards):
            shards = self._staging.copy(shards)
        self.then(functools.partial(self._write, folder, state | {"optimizer_steps": counts}, shards))
        if not is_staged:
            self.wait()

    def then(self, job: Callable[[], None]) -> None:
        """Run a job in the background after the earlier ones, unless one of those fails."""
        earlier = self._last

        def run() -> None:
            if earlier:
                earlier.result()
            job()

        self._last = self._thread.submit(run)

    def check(self) -> None:
        """Raise the error of a job that has failed, without waiting."""
        if self._last and self._last.done():
            self.wait()

    def wait(self) -> None:
        last, self._last = self._last, None
        if last:
            last.result()

    def _write(self, folder: CheckpointFolder, state: dict[str, Any], shards: Mapping[str, SavedShard]) -> None:
        ranks, checksums = self._ranks, dict[str, str]()
        try:
            adding = folder.adding(state, checksums) if ranks.is_main else contextlib.nullcontext(folder.draft)
            with contextlib.ExitStack() as stack:
                draft = _on_all(ranks, lambda: stack.enter_context(adding))[0]
                for own in _on_all(ranks, lambda: self._write_files(draft, shards)):
                    checksums.update(own)
                if ranks.is_main:
                    (draft / PLAN_FILE).write_text(self._plan, encoding="utf-8")
                _on_all(ranks, stack.close)
        except Exception as error:
            if not (cause := write_failure(error)):
                raise
            last = max(folder.steps(), default=None)
            left = f"The one of step {last} is whole" if last else "There is no earlier one"
            raise Fp8Error(
                f"Cannot write the checkpoint of step {state['step']} in {folder.path}: {cause}. "
                f"{left}. Free some space, then add --resume."
            ) from error

    def _write_files(self, folder: Path, shards: Mapping[str, SavedShard]) -> dict[str, str]:
        """Write this rank's files, and return their checksums by name."""
        groups = split_into_files({key: shard.values.nbytes for key, shard in shards.items()}, FILE_BYTES)

        def write(number: int, keys: list[str]) -> tuple[str, str]:
            path = folder / shard_file_name(self._ranks.rank, number, len(groups))
            write_shards(path, {key: shards[key] for key in keys}, self._cancelled)
            sync_entry(path)
            return path.name, sha256_of(path)

        with ThreadPoolExecutor(THREADS) as pool:
            return dict(pool.map(write, range(1, len(groups) + 1), groups))


def _on_all(ranks: Ranks, work: Callable[[], Any]) -> list[Any]:
    """Return each rank's result of `work`. If it fails on one rank, all raise its error, so none is left waiting."""
    outcome: tuple[Any, Exception | None]
    try:
        outcome = work(), None
    except Exception as error:
        outcome = None, error
    results, errors = zip(*ranks.each(outcome), strict=True)
    if failure := next(filter(None, errors), None):
        raise failure
    return list(results)
