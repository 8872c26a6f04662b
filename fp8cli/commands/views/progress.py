"""Shows a run's progress: a bar on a terminal, or a line every few seconds in a log."""

import contextlib
import datetime
import time
from collections import deque
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TextColumn

from fp8cli.commands.output import stderr, tell

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def training_progress(done: int, steps: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield a function to call with each step's metrics."""
    bar = Progress(BarColumn(20), TextColumn("{task.description}"), console=stderr, disable=not stderr.is_terminal)
    task = bar.add_task(f"step {done}/{steps}", total=steps, completed=done)
    finished: deque[float] = deque(maxlen=50)  # Recent steps' end times, which leave out the first compilation.
    last_line = 0.0

    def report(metrics: dict[str, float]) -> None:
        nonlocal last_line
        step, now = int(metrics["step"]), time.monotonic()
        finished.append(now)
        text = f"step {step}/{steps}  loss {metrics['loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s"
        if len(finished) > 1:
            seconds = (steps - step) * (now - finished[0]) / (len(finished) - 1)
            text += f"  {datetime.timedelta(seconds=round(seconds))} left"
        bar.update(task, completed=step, description=text)
        if bar.disable and (step in (done + 1, steps) or now - last_line >= _SECONDS_BETWEEN_LINES):
            last_line = now
            tell(text)

    with contextlib.nullcontext() if bar.disable else bar:
        yield report


@contextlib.contextmanager
def no_progress(_done: int, _steps: int) -> Iterator[Callable[[dict[str, float]], None]]:
    yield lambda _metrics: None
