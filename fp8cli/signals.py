"""Handles the signals that ask a command to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
