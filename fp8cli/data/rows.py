"""Packs stored samples into rows, and orders the rows.

A checkpoint holds a position in this order. A change to the packing or the order needs a new `DATA_FORMAT`.
"""

import bisect
import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import IO

import numpy as np

from fp8cli.data.cache import TokenCache
from fp8cli.data.corpus import Corpus
from fp8cli.data.examples import Sample
from fp8cli.data.store import NUMBER, read_numbers

Row = list[Sample]

WINDOW = 2**15  # samples that are packed together
_FEISTEL_ROUNDS = 8
# Rows are sorted by length within this many steps, or within fewer if those would have over this many rows.
_SORTED_STEPS, _SORTED_ROWS = 64, 2**13


def pack(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Pack whole samples into rows of `seq_len` tokens by best-fit decreasing. Return each row's sample indices."""
    rows: list[list[int]] = []
    rows_by_space: dict[int, list[list[int]]] = defaultdict(list)
    spaces: list[int] = []  # the sorted amounts of free space that some row has
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect.bisect_left(spaces, lengths[index])
        if at == len(spaces):
            rows.append([])
            row, space = rows[-1], seq_len
        else:
            space = spaces[at]
            row = rows_by_space[space].pop()
            if not rows_by_space[space]:
                del spaces[at]
        row.append(index)
        space -= lengths[index]
        if not rows_by_space[space]:
            bisect.insort(spaces, space)
        rows_by_space[space].append(row)
    return rows


class Rows:
    """The rows of an epoch: one sample each or, with `packed_to`, as many as fit in that many tokens."""

    def __init__(self, corpus: Corpus, cache: TokenCache, packed_to: int | None = None) -> None:
        self._corpus = corpus

        def build(files: list[IO[bytes]]) -> tuple[int, int]:
            """Write the indices of all rows' samples, and where each row ends among them, after a zero."""
            (members, ends), rows, samples = files, 0, 0
            ends.write(bytes(NUMBER.itemsize))
            for indices, lengths in corpus.epoch(WINDOW):
                packed = pack(lengths.tolist(), packed_to) if packed_to else [[at] for at in range(len(indices))]
                members.write(indices[list(itertools.chain.from_iterable(packed))].astype(NUMBER).tobytes())
                ends.write((samples + np.cumsum(list(map(len, packed)))).astype(NUMBER).tobytes())
                rows, samples = rows + len(packed), samples + len(indices)
            return rows, samples

        key = corpus.fingerprint, packed_to, WINDOW
        (self._members, self._ends), (self._count, samples) = cache.entry(key, ("members", "ends"), build)
        self.is_packed: bool = self._count < samples

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        return [self._corpus[member] for member in self._members_of(index)]

    def length(self, index: int) -> int:
        """Return a row's number of tokens."""
        return sum(map(self._corpus.length, self._members_of(index)))

    def _members_of(self, index: int) -> list[int]:
        start, end = read_numbers(self._ends, index, 2).tolist()
        return list(read_numbers(self._members, start, end - start).tolist())


class RowOrder:
    """The order of rows in each epoch. It does not depend on how a step is divided into ranks and micro-batches.

    With `rows_per_step`, each step gets rows of about one length, so that they need little padding: the shuffled rows
    of some steps are sorted by length and cut into steps again, and those steps are shuffled.
    """

    def __init__(self, rows: Rows, rows_per_step: int | None = None) -> None:
        self._rows, self._step = rows, rows_per_step
        self._sorted_window = functools.lru_cache(maxsize=1)(self._sort_window)

    def __call__(self, position: int, seed: int, epoch: int) -> int:
        """Return the row at a position of an epoch."""
        key = f"{seed} {epoch}"
        if not self._step:
            return shuffled(position, len(self._rows), key)
        size = self._step * min(max(_SORTED_ROWS // self._step, 1), _SORTED_STEPS)
        start = position // size * size
        return self._sorted_window(range(start, min(start + size, len(self._rows))), self._step, key)[position - start]

    def _sort_window(self, positions: range, step: int, key: str) -> list[int]:
        rows = [shuffled(position, len(self._rows), key) for position in positions]
        steps = len(rows) // step
        # The rows of an epoch's short last step stay as drawn, or they would always be the longest.
        by_length, rest = sorted(rows[: steps * step], key=self._rows.length), rows[steps * step :]
        starts = (step * shuffled(at, steps, f"{key} {positions.start}") for at in range(steps))
        return [row for start in starts for row in by_length[start : start + step]] + rest


def shuffled(position: int, count: int, key: str) -> int:
    """Return the item at `position` in the permutation of `range(count)` that `key` seeds, without building it.

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = position >> bits, position & mask
        for round_ in range(_FEISTEL_ROUNDS):
            noise = hashlib.blake2b(f"{key} {round_} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) & mask
        position = left << bits | right
        if position < count:
            return position
