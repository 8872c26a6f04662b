"""Holds out a seeded share of each source's records, for `--eval-fraction`."""

import hashlib
from dataclasses import replace

import numpy as np

from fp8cli.data.corpus import Corpus, TokenizedSource
from fp8cli.data.examples import Sample
from fp8cli.data.report import DataReport
from fp8cli.data.rows import shuffled
from fp8cli.data.store import NUMBER, SampleStore
from fp8cli.errors import Fp8Error


class _Subset(SampleStore):
    """The samples of a store that have the sorted `indices` or, with `is_rest`, all the others."""

    def __init__(self, whole: SampleStore, indices: np.ndarray, is_rest: bool) -> None:
        self._whole, self._indices, self._is_rest = whole, indices, is_rest
        self._kept_before = indices - np.arange(len(indices))  # how many of the others lie before each of them
        self.count = whole.count - len(indices) if is_rest else len(indices)
        self.longest, self.longest_labels = whole.longest, whole.longest_labels
        contents = f"{whole.fingerprint} {is_rest}".encode() + indices.astype(NUMBER).tobytes()
        self.fingerprint = hashlib.sha256(contents).hexdigest()

    def __getitem__(self, index: int) -> Sample:
        return self._whole[int(self._in_whole(np.array([index]))[0])]

    def lengths(self, first: int, count: int) -> np.ndarray:
        indices = self._in_whole(np.arange(first, min(first + count, self.count)))
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        return np.concatenate([self._whole.lengths(int(run[0]), len(run)) for run in runs])

    def _in_whole(self, indices: np.ndarray) -> np.ndarray:
        if self._is_rest:
            return indices + np.searchsorted(self._kept_before, indices, side="right")
        return np.asarray(self._indices[indices])


def split_corpus(corpus: Corpus, fraction: float, seed: int) -> tuple[Corpus, Corpus]:
    """Return the training and the held-out corpus. The split comes before weights, so no record is in both."""
    splits = [_split_source(part, fraction, seed) for part in corpus.parts]
    held_out = [part for _, part in splits if part]
    if not held_out:
        raise Fp8Error(f"{corpus.name} has too little to split for --eval-fraction. Give more data, or --eval-data.")
    return Corpus([part for part, _ in splits]), Corpus(held_out)


def _split_source(part: TokenizedSource, fraction: float, seed: int) -> tuple[TokenizedSource, TokenizedSource | None]:
    """A record's samples stay together. A source that is one long text has no records, and is split by sample."""
    store, report = part.store, part.report
    starts = np.append(store.record_starts(), store.count)
    is_one_text = len(starts) == 2 and store[0].labels is None
    starts = np.arange(store.count + 1) if is_one_text else starts
    records = len(starts) - 1
    count = min(max(round(fraction * records), 1), records - 1)
    if not count:
        return part, None
    chosen = sorted(shuffled(position, records, f"held out {seed}") for position in range(count))
    indices = np.concatenate([np.arange(starts[record], starts[record + 1]) for record in chosen])
    kept = replace(report, records=report.records - count * (not is_one_text))
    held_out = DataReport(1 if is_one_text else count, report.layouts)
    return (
        replace(part, store=_Subset(store, indices, is_rest=True), report=kept),
        replace(part, store=_Subset(store, indices, is_rest=False), report=held_out, is_weighted=False),
    )
