"""Prints a run: its progress while it trains, and then its loss curve and a short summary."""

import contextlib
import datetime
import shlex
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from rich.progress import BarColumn, Progress, TextColumn

from fp8cli.commands.output import show, stderr, stdout, tell
from fp8cli.hf.folder.run_record import SAMPLES
from fp8cli.training.output.run_folder import RunFolder

_COLUMNS, _ROWS = 60, 8
_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def training_progress(done: int, steps: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield a function that shows a step's metrics: as a bar on a terminal, or as a line now and then in a log."""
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


def show_run(folder: RunFolder) -> None:
    record, losses, speeds, tokens, seconds = folder.record, [], [], 0.0, 0.0
    for line in folder.metrics():
        losses.append(line["loss"])
        speeds.append(line["tokens_per_second"])
        tokens += line["tokens"]
        seconds += line["tokens"] / max(line["tokens_per_second"], 0.1)
    if losses:
        for row in loss_curve(losses, "•" if stdout.encoding.startswith("utf") else "*"):
            show(row)
        show(f"Training loss: {losses[0]:.4f} at the first step, {losses[-1]:.4f} at the last")
        time, speed = datetime.timedelta(seconds=round(seconds)), statistics.median(speeds)
        show(f"Steps: {len(losses):,}, with {tokens:,.0f} tokens in {time}; median {speed:,.0f} tokens/s")
    for name, style in (("loss", ".4f"), ("accuracy", ".1%")):
        if f"eval_{name}" in record:
            before, after = (record.get(f"{prefix}_{name}") for prefix in ("initial_eval", "eval"))
            show(f"Held-out {name}: {float('nan') if before is None else before:{style}} before, {after:{style}} after")
    saved, best = record.get("saved_step"), record.get("best_step")
    if record["config"].get("eval_every") and best:
        verdict = "its weights are the ones saved" if saved == best else "--keep-best would have saved its weights"
        show(f"Best step: {best:,}, with a held-out loss of {record['best_eval_loss']:.4f}; {verdict}")
    if record["config"].get("sample_prompts"):
        show(f"Answers to the prompts: {folder.path / SAMPLES}")
    if record["data"]["dropped"] or record["data"]["truncated"]:
        show("Records: {dropped:,} dropped and {truncated:,} truncated, of {records:,}".format(**record["data"]))
    if kept := folder.checkpoints.steps():
        show(f"Checkpoints: {len(kept)} in {folder.checkpoints.path}, to export or to extend the run from")
    show(f"To serve it: {shlex.join(['fp8', 'export', str(folder.path), '-o', 'DIR', '--format', 'fp8-dynamic'])}")
    float8 = f"{record['fp8_layers']} layers in float8 ({record['arch']}{', emulated' if record['emulated'] else ''})"
    result = "adapter" if record["config"]["lora"] else "model"
    show(f"Trained with {float8 if record['fp8_layers'] else 'no float8'}. The {result} is in {folder.path}")


def loss_curve(losses: Sequence[float], dot: str) -> list[str]:
    """Draw the losses as lines of text. A column is the mean of its steps; in a short run, a step spans several."""
    count = len(losses)
    if count < 2:
        return []
    edges = [column * count // _COLUMNS for column in range(_COLUMNS + 1)]
    means = [statistics.fmean(losses[edges[at] : max(edges[at + 1], edges[at] + 1)]) for at in range(_COLUMNS)]
    low, high = min(means), max(means)
    levels = [round((mean - low) / (high - low or 1) * (_ROWS - 1)) for mean in means]
    lines = []
    for row in reversed(range(_ROWS)):
        label = {0: f"{low:.4g}", _ROWS - 1: f"{high:.4g}"}.get(row, "")
        lines.append(f"{label:>9} |{''.join(dot if level == row else ' ' for level in levels)}".rstrip())
    return [*lines, f"{'loss':>9} +{'-' * _COLUMNS}", f"{'step':>9}  1{count:>{_COLUMNS - 1},}"]
