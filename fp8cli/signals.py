"""Handles the signals that ask a command to stop. A training run defers them, to stop between steps."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A launcher passes on the Ctrl-C that the terminal has already sent to its whole group.
_ECHO_SECONDS = 1.0


class Stopped(Exception):
    """The run was told to stop, and did."""

    def __init__(self, signal_number: int, message: str = "") -> None:
        super().__init__(message)
        self.signal_number = signal_number


@dataclass
class StopRequest:
    signal_number: int = 0  # This stays 0 until a signal comes.
    since: float = 0.0


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[int, object], None]) -> Iterator[None]:
    """Handle SIGINT and SIGTERM within the block. Outside the main thread, Python allows no handler, so do nothing."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


def exiting_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, so that half-written files are removed."""

    def handle(number: int, _frame: object) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    return handling_stop_signals(handle)


@contextlib.contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Note stop signals in the yielded request, and go on. A second Ctrl-C raises KeyboardInterrupt at once."""
    request = StopRequest()

    def handle(number: int, _frame: object) -> None:
        if not request.signal_number:
            request.signal_number, request.since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - request.since > _ECHO_SECONDS:
            raise KeyboardInterrupt

    with handling_stop_signals(handle):
        yield request
