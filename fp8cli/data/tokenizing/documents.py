"""Splits plain texts into samples. A long text is tokenized in pieces, and never truncated."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8cli.data.examples import NO_TEXT, Document, Sample
from fp8cli.data.report import DataReport
from fp8cli.data.tokenizing.plain import PlainTokenizer, to_array

TOO_SHORT = "which are under two tokens long"


class Piece(NamedTuple):
    location: str
    text: str
    is_first: bool
    is_last: bool


def pieces_of(document: Document, report: DataReport) -> Iterator[Piece]:
    location, texts = document
    for index, (text, following) in enumerate(itertools.pairwise(itertools.chain(texts, [None]))):
        if not index and following is None and not (text or "").strip():
            report.drop(location, NO_TEXT)
        else:
            yield Piece(location, text or "", is_first=not index, is_last=following is None)


class DocumentSplitter:
    def __init__(self, plain: PlainTokenizer, seq_len: int, is_causal: bool) -> None:
        self._plain, self._is_causal = plain, is_causal
        # A causal model's text has its special tokens once. An encoder's has them in each sample.
        self._prefix, self._suffix = (to_array([] if is_causal else ids) for ids in (plain.prefix, plain.suffix))
        self._size = seq_len - len(self._prefix) - len(self._suffix)
        self._pending = to_array([])  # the tokens that do not yet fill a sample
        self._has_sample = False

    def tokenize(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """Return each piece's tokens. This keeps no state, so any process may do it."""
        arrays = []
        for piece, ids in zip(pieces, self._plain.ids([piece.text for piece in pieces]), strict=True):
            if self._is_causal:
                ids = self._plain.with_prefix(ids) if piece.is_first else ids
                ids = self._plain.with_eos(ids) if piece.is_last else ids
            arrays.append(to_array(ids))
        return arrays

    def samples(self, piece: Piece, tokens: np.ndarray, report: DataReport) -> Iterator[Sample]:
        """Yield the samples that a piece's tokens complete. Pieces must come in order."""
        if piece.is_first:
            self._has_sample = False
        else:
            tokens = np.concatenate([self._pending, tokens])
        # The last token waits for the next piece. Alone in a causal sample, it would have nothing to predict.
        size = self._size
        end = len(tokens) - self._is_causal if piece.is_last else max(len(tokens) - 1, 0) // size * size
        for start in range(0, end, size):
            self._has_sample, own = True, tokens[start : start + size]
            yield Sample(piece.location, own if self._is_causal else np.concatenate([self._prefix, own, self._suffix]))
        self._pending = tokens[end:]
        if piece.is_last and not self._has_sample:
            report.drop(piece.location, TOO_SHORT)
