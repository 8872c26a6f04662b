"""Keeps samples on disk, in three files.

They are read and not memory-mapped, since mapped pages would count as the process's memory.
"""

import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from fp8cli.data.examples import Sample

# samples: for each sample, the lengths of its tokens, labels and segments (0 for None), and then those arrays.
# locations: each sample's location, as UTF-8.
# index: for each sample, where it ends in `samples` and in `locations`, and its number of tokens. Zeros come first.
FILES = ("samples", "locations", "index")
TOKEN, NUMBER = np.dtype("<i4"), np.dtype("<i8")

_READ_AT_ONCE = 2**15  # samples
_NOTHING = np.empty(0, TOKEN)


def read_numbers(file: IO[bytes], start: int, count: int) -> np.ndarray:
    return np.frombuffer(os.pread(file.fileno(), count * NUMBER.itemsize, start * NUMBER.itemsize), NUMBER)


class SampleBlock(NamedTuple):
    """N samples as the files hold them. A worker makes these, so that the writer does no work for each sample."""

    samples: bytes
    locations: bytes
    entries: np.ndarray  # [N, 3], for the index, with ends that count from the block's start
    longest_labels: int

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "SampleBlock":
        arrays = [[_NOTHING if array is None else array for array in sample[1:]] for sample in samples]
        lengths = np.array([list(map(len, own)) for own in arrays], TOKEN).reshape(-1, 3)
        parts = [part for header, own in zip(lengths, arrays, strict=True) for part in (header, *own) if len(part)]
        locations = [sample.location.encode(errors="backslashreplace") for sample in samples]
        sizes = (lengths.sum(1) + 3) * TOKEN.itemsize, np.array(list(map(len, locations)), NUMBER)
        index = np.stack([*map(np.cumsum, sizes), lengths[:, 0]], 1).astype(NUMBER)
        data = np.concatenate([_NOTHING, *parts], dtype=TOKEN).tobytes()
        return cls(data, b"".join(locations), index, int(lengths[:, 1].max(initial=0)))


class SampleWriter:
    def __init__(self, files: Sequence[IO[bytes]]) -> None:
        self._samples, self._locations, self._index = files
        self._index.write(np.zeros(3, NUMBER).tobytes())
        self._hash = hashlib.sha256()
        self.count = self.tokens = self._longest = self._longest_labels = 0

    def append(self, block: SampleBlock) -> None:
        offsets = np.array([self._samples.tell(), self._locations.tell(), 0], NUMBER)
        self._index.write((block.entries + offsets).tobytes())
        self._samples.write(block.samples)
        self._locations.write(block.locations)
        self._hash.update(block.samples)
        lengths = block.entries[:, 2]
        self.count, self.tokens = self.count + len(lengths), self.tokens + int(lengths.sum())
        self._longest = max(self._longest, int(lengths.max(initial=0)))
        self._longest_labels = max(self._longest_labels, block.longest_labels)

    def totals(self) -> dict[str, Any]:
        """Return the fields of the `SampleStore` that reads these files."""
        sizes = {"count": self.count, "tokens": self.tokens, "longest": self._longest}
        return sizes | {"longest_labels": self._longest_labels, "fingerprint": self._hash.hexdigest()}


class SampleStore:
    def __init__(
        self, files: Sequence[IO[bytes]], totals: dict[str, Any], relocate: Callable[[str], str] = str
    ) -> None:
        """`relocate` updates a sample's location, as the data's files may have moved since it was written."""
        self._samples, self._locations, self._index = files
        self._relocate = relocate
        self.count: int = totals["count"]
        self.tokens: int = totals["tokens"]
        self.longest: int = totals["longest"]
        self.longest_labels: int = totals["longest_labels"]
        self.fingerprint: str = totals["fingerprint"]  # The files' paths and formats do not change it.

    def __getitem__(self, index: int) -> Sample:
        start, location_start, _, end, location_end, _ = read_numbers(self._index, 3 * index, 6).tolist()
        location = os.pread(self._locations.fileno(), location_end - location_start, location_start).decode()
        values = np.frombuffer(os.pread(self._samples.fileno(), end - start, start), TOKEN)
        tokens, *others = np.split(values[3:], np.cumsum(values[:2]))
        return Sample(self._relocate(location), tokens, *(array if len(array) else None for array in others))

    def record_starts(self) -> np.ndarray:
        """Return the index of each record's first sample. A record's samples follow each other, with one location."""
        starts, previous = [], None
        for first in range(0, self.count, _READ_AT_ONCE):
            edges = read_numbers(self._index, 3 * first, 3 * (_READ_AT_ONCE + 1))[1::3]
            text = os.pread(self._locations.fileno(), edges[-1] - edges[0], edges[0])
            locations = [previous, *(text[a:b] for a, b in itertools.pairwise((edges - edges[0]).tolist()))]
            starts.append(first + np.flatnonzero([a != b for a, b in itertools.pairwise(locations)]))
            previous = locations[-1]
        return np.concatenate(starts)

    def lengths(self, first: int, count: int) -> np.ndarray:
        """Return the numbers of tokens of `count` samples, or of as many as are left."""
        return read_numbers(self._index, 3 * (first + 1), 3 * count)[2::3]
