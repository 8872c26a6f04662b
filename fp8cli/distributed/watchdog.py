"""Ends every rank once one has failed or died, with that rank's error. The others would hang in a collective."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

LAUNCHER_VARIABLE = "FP8_LAUNCHER_PID"
_SECONDS_BETWEEN_BEATS = 0.2
_LOST = "Another rank has died, or cannot be reached. Add --resume to go on from the last checkpoint."


class Failure(NamedTuple):
    message: str  # empty if there is nothing to say
    exit_code: int


def follow_launcher() -> None:
    """Exit this rank when its launcher dies. Ranks have their own sessions, so a killed launcher cannot end them."""
    launcher = int(os.environ.get(LAUNCHER_VARIABLE) or os.getppid())  # Our launcher may be dead already.

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(_SECONDS_BETWEEN_BEATS)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()


class Watchdog:
    """A thread that exchanges heartbeats with the other ranks, over a gloo group of its own."""

    def __init__(self, group: Any, before_exit: Callable[[Failure], None]) -> None:
        self._group, self._before_exit = group, before_exit
        self._failure: tuple[float, Failure] | None = None  # with the time at which it happened
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def end(self, failure: Failure | None) -> None:
        """Report that this rank has ended, and wait for the others. If any rank failed, exit the process."""
        self._failure = failure and (time.time(), failure)
        self._has_ended.set()
        while self._thread.is_alive():
            with contextlib.suppress(KeyboardInterrupt):
                self._thread.join()

    def _run(self) -> None:
        try:
            failure = self._first_failure()
        except RuntimeError:
            self._exit(Failure(_LOST, 1))
        if failure:
            self._exit(failure)

    def _first_failure(self) -> Failure | None:
        import torch
        import torch.distributed as dist

        while True:
            is_running = not self._has_ended.wait(_SECONDS_BETWEEN_BEATS)
            counts = torch.tensor([self._failure is not None, is_running], dtype=torch.int32, device="cpu")
            dist.all_reduce(counts, group=self._group)
            failed, running = counts.tolist()
            if failed:
                failures: list[Any] = [None] * self._group.size()
                dist.all_gather_object(failures, self._failure, self._group)
                return min(filter(None, failures))[1]
            if not running:
                return None

    def _exit(self, failure: Failure) -> NoReturn:
        import torch.distributed as dist

        try:
            self._before_exit(failure)
            sys.stdout.flush()
            sys.stderr.flush()
            if failure.message != _LOST:
                dist.barrier(self._group)  # The launcher kills the other ranks as soon as one exits.
        finally:
            os._exit(failure.exit_code)
