"""Runs a command as one rank among several. Only rank 0 logs, and an error on any rank ends them all."""

import contextlib
import logging
import os
import signal
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fp8cli.commands.output import is_debugging, stderr, tell
from fp8cli.compat.shutdown import wait_for_gloo_at_exit
from fp8cli.distributed.rank_info import RankInfo
from fp8cli.distributed.watchdog import Failure, follow_launcher
from fp8cli.errors import exit_code, explanation

if TYPE_CHECKING:
    from fp8cli.distributed.ranks import Ranks


@contextlib.contextmanager
def as_rank(rank_info: RankInfo) -> Iterator["Ranks"]:
    """Join the process group for the length of the block."""
    follow_launcher()  # This comes before the imports, which take seconds.
    if rank_info.rank and not is_debugging():
        logging.getLogger("fp8cli").setLevel(logging.ERROR)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from fp8cli.distributed.ranks import joined

    wait_for_gloo_at_exit()
    with joined(rank_info, _failure, _print_error) as ranks:
        yield ranks


def _failure(error: BaseException) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return Failure("", 128 + signal.SIGINT)
    if is_debugging():
        traceback.print_exception(error)
    return Failure(explanation(error), exit_code(error))


def _print_error(message: str) -> None:
    stderr.show_cursor()  # The process exits before the progress bar can restore it.
    tell(f"Error: {message}", "red")
