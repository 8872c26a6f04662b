"""Maps a function over a stream of tasks on all cores, in order and in bounded memory.

The tokenizer has threads of its own, but rendering chats is Python, so this uses processes. They are forked, as a new
Python would spend seconds and half a gigabyte on importing torch.
"""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from accelerate.utils import patch_environment

from fp8cli.errors import Fp8Error

Task = TypeVar("Task")
Result = TypeVar("Result")

TASKS_WITHOUT_WORKERS = 4  # A small file is done before workers would have started.
MOST_WORKERS = 32  # One process reads for all of them, and cannot feed more.
_TASKS_AHEAD = 3  # for each worker

_function: Callable[[Any], Any]  # This is set in a worker.


def count_workers() -> int:
    """Return the number of cores that this process may use. Only Linux forks safely, so elsewhere that is one."""
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS) if sys.platform == "linux" else 1


def map_on_all_cores(function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    tasks, workers = iter(tasks), count_workers()
    yield from map(function, itertools.islice(tasks, TASKS_WITHOUT_WORKERS if workers > 1 else None))
    pending: deque[Future[Result]] = deque()
    # The pool forks at its first task. The tokenizer's threads do not survive that, so it must not wait for them.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    try:
        for task in tasks:
            with patch_environment(TOKENIZERS_PARALLELISM="false"):
                pending.append(pool.submit(_run, task))
            if len(pending) >= _TASKS_AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise Fp8Error(
            "A process that tokenizes the data was killed, as happens when a machine runs out of memory. "
            "Free some, or give this command fewer cores with taskset."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # A collection would write to every object of the parent, and so copy its memory.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker if its parent is killed. It would otherwise live on, and hold the parent's locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Any) -> Any:
    return _function(task)
