"""Reads and writes a run's metrics.jsonl, which has a line for each optimizer step, and its samples.jsonl."""

import contextlib
import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8cli.hf.folder.disk import write_atomically

log = logging.getLogger(__name__)

_NEEDED = ("step", "loss", "tokens", "tokens_per_second")


def append_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a") as file:
        file.write(_as_text(lines))


def write_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, _as_text(lines))


def _as_text(lines: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines that are valid and in step order. A kill may cut the last one short, and an editor spoil any."""
    last_step = 0
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            metrics = json.loads(line)
            is_sound = all(math.isfinite(metrics[name]) for name in _NEEDED) and metrics["step"] > last_step
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            continue
        if is_sound:
            last_step = metrics["step"]
            yield metrics


def cut_metrics(path: Path, steps: int) -> None:
    """Keep the lines of the first `steps` steps. The later steps will be taken again."""
    kept = [metrics for metrics in read_metrics(path) if metrics["step"] <= steps]
    if (lost := steps - len(kept)) > 0:
        log.warning("%s is damaged: %d of its first %d steps are lost. Training is not affected.", path, lost, steps)
    write_lines(path, kept)


def cut_samples(path: Path, steps: int) -> None:
    """Keep the whole lines of the evaluations up to this step."""
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            kept += [sample] if (sample := json.loads(line))["step"] <= steps else []
    write_lines(path, kept)
