"""Packs stored samples into rows, and shuffles the rows.

A checkpoint holds a position in this order. A change to the packing or the shuffle needs a new checkpoint schema.
"""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Sequence

from fp8cli.data.examples import Sample
from fp8cli.data.store import SampleStore, ScratchFile

Row = list[Sample]

WINDOW = 2**15  # samples that are packed together
_FEISTEL_ROUNDS = 8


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
    """The rows of a store: one sample each or, with `packed_to`, as many as fit in that many tokens."""

    def __init__(self, store: SampleStore, packed_to: int | None = None) -> None:
        self._store, self._count = store, store.count
        self._members, self._starts = ScratchFile(store.folder), ScratchFile(store.folder)
        if packed_to:
            self._count = placed = 0
            self._starts.append_numbers(0)
            for first, lengths in store.lengths(WINDOW):
                for row in pack(lengths, packed_to):
                    self._members.append_numbers(*(first + index for index in row))
                    placed += len(row)
                    self._starts.append_numbers(placed)
                    self._count += 1

    @property
    def is_packed(self) -> bool:
        return self._count < self._store.count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        if not self._members.size:
            return [self._store[index]]
        start, end = self._starts.read_numbers(index, 2)
        return [self._store[member] for member in self._members.read_numbers(start, end - start)]

    def close(self) -> None:
        self._members.close()
        self._starts.close()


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
