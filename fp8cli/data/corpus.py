"""The samples of all the sources of `--data` or of `--eval-data`, each as often as its weight says."""

import bisect
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fp8cli.data.examples import Sample
from fp8cli.data.report import DataReport
from fp8cli.data.sources import DataSource
from fp8cli.data.store import SampleStore

# run.json records this. It changes whenever the same files would give other tokens or another order, and the code
# for the format before is then kept for the runs that began with it.
DATA_FORMAT = 2

_READ_AT_ONCE = 2**15  # samples' lengths
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class SampleLengths(NamedTuple):
    indices: np.ndarray  # [N]
    lengths: np.ndarray  # [N], in tokens


@dataclass(frozen=True)
class TokenizedSource:
    source: DataSource
    store: SampleStore
    report: DataReport
    digests: Sequence[str] = ()  # of its files' contents
    is_weighted: bool = True  # Records that are held out of a source count once.

    @property
    def weight(self) -> float:
        return self.source.weight if self.is_weighted else 1.0

    def epoch(self) -> Iterator[SampleLengths]:
        """Yield an epoch's samples: all of them for each whole unit of the weight, and a share for its fraction."""
        count = self.store.count
        passes, rest = divmod(max(round(self.weight * count), 1), count)
        for share in [count] * passes + [rest] * bool(rest):
            for first in range(0, count, _READ_AT_ONCE):
                lengths = self.store.lengths(first, _READ_AT_ONCE)
                indices = first + np.arange(len(lengths))
                kept = _is_drawn(indices, share, count)
                yield SampleLengths(indices[kept], lengths[kept])

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """The counts that run.json keeps. Those of samples and tokens are an epoch's."""
        sizes = np.sum([(len(lengths), lengths.sum()) for _, lengths in self.epoch()], axis=0).tolist()
        counts = {"records": self.report.records, **{x: self.report.total(x) for x in ("dropped", "truncated")}}
        return counts | {"samples": sizes[0], "tokens": sizes[1]}


def _is_drawn(indices: np.ndarray, share: int, count: int) -> np.ndarray:
    """Tell which indices are among `share` of `count`: one in each of `share` equal ranges, at an irregular offset."""
    ranges = ((indices + 1) * share - 1) // count
    starts, ends = ranges * count // share, (ranges + 1) * count // share
    return np.asarray(indices == starts + (ranges * _GOLDEN_RATIO % 1 * (ends - starts)).astype(np.int64))


class Corpus:
    """Its sources' samples are numbered one source after the other."""

    def __init__(self, parts: Sequence[TokenizedSource], fingerprint: str | None = None) -> None:
        self.parts, self.name = parts, ", ".join(part.source.name for part in parts)
        self.starts = list(itertools.accumulate((part.store.count for part in parts), initial=0))
        self.longest = max(part.store.longest for part in parts)
        self.longest_labels = max(part.store.longest_labels for part in parts)
        self.report = DataReport()
        for part in parts:
            self.report.add(part.report)
        contents = json.dumps([(part.store.fingerprint, float(part.weight)) for part in parts])
        self.fingerprint = fingerprint or hashlib.sha256(contents.encode()).hexdigest()

    def __getitem__(self, index: int) -> Sample:
        store, own = self._locate(index)
        return store[own]

    def length(self, index: int) -> int:
        store, own = self._locate(index)
        return int(store.lengths(own, 1)[0])

    def epoch(self, window: int) -> Iterator[SampleLengths]:
        """Yield the samples of an epoch, `window` at a time."""
        pending = np.empty((2, 0), np.int64)
        for part, start in zip(self.parts, self.starts, strict=False):
            for indices, lengths in part.epoch():
                pending = np.concatenate([pending, [start + indices, lengths]], axis=1)
                while pending.shape[1] >= window:
                    yield SampleLengths(*pending[:, :window])
                    pending = pending[:, window:]
        if pending.size:
            yield SampleLengths(*pending)

    def facts(self) -> dict[str, Any]:
        """Return the corpus's entry in run.json."""
        totals = {name: sum(part.facts[name] for part in self.parts) for name in self.parts[0].facts}
        sources = [
            {"path": x.source.name, "weight": x.weight, **x.facts} | ({} if x.source.files else {"is_on_the_hub": True})
            for x in self.parts
        ]
        notes = [{**note._asdict(), **count._asdict()} for note, count in self.report.notes.items()]
        details = {"fingerprint": self.fingerprint, "sources": sources, "notes": notes}
        return {"layouts": self.report.layouts, **totals, **details}

    def _locate(self, index: int) -> tuple[SampleStore, int]:
        part = bisect.bisect_right(self.starts, index) - 1
        return self.parts[part].store, index - self.starts[part]
