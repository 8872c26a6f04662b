"""Turns SIGTERM and Ctrl-C into a request that the loop answers between steps."""

import contextlib
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass

from fp8cli.signals import handling_stop_signals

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
