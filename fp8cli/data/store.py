"""Keeps samples on disk. The files are unnamed, so even a killed process leaves none behind.

They are read and not memory-mapped, since mapped pages would count as the process's memory.
"""

import hashlib
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fp8cli.data.examples import Sample

# A sample starts with four lengths: its location in bytes, then its tokens, labels and segments (0 for None).
_HEADER = struct.Struct("<4I")
_TOKEN, _NUMBER = np.dtype("<i4"), np.dtype("<i8")


class ScratchFile:
    """An unnamed temporary file. All appends must come before the first read."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, prefix=".fp8-tokens-")  # noqa: SIM115 (see `close`)
        self.size = 0

    def append(self, data: bytes) -> None:
        self.size += self._file.write(data)

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)

    def append_numbers(self, *numbers: int) -> None:
        self.append(struct.pack(f"<{len(numbers)}q", *numbers))

    def read_numbers(self, start: int, count: int) -> list[int]:
        return np.frombuffer(self.read(start * _NUMBER.itemsize, count * _NUMBER.itemsize), _NUMBER).tolist()

    def close(self) -> None:
        self._file.close()


class SampleStore:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._data = ScratchFile(folder)
        self._index = ScratchFile(folder)  # each sample's offset in `_data`, and its number of tokens
        self._hash = hashlib.sha256()
        self.count = self.tokens = self.longest = self.longest_labels = 0

    @property
    def fingerprint(self) -> str:
        """A hash of the tokens and labels in order. The files' paths and formats do not change it."""
        return self._hash.hexdigest()

    def append(self, sample: Sample) -> None:
        location = sample.location.encode(errors="backslashreplace")
        arrays = [np.empty(0) if array is None else array for array in sample[1:]]
        lengths, body = [len(array) for array in arrays], np.concatenate(arrays).astype(_TOKEN).tobytes()
        self._index.append_numbers(self._data.size, lengths[0])
        self._data.append(_HEADER.pack(len(location), *lengths) + location + body)
        self._hash.update(_HEADER.pack(0, *lengths) + body)
        self.count += 1
        self.tokens += lengths[0]
        self.longest, self.longest_labels = max(self.longest, lengths[0]), max(self.longest_labels, lengths[1])

    def __getitem__(self, index: int) -> Sample:
        start, _ = self._index.read_numbers(2 * index, 2)
        location_size, *lengths = _HEADER.unpack(self._data.read(start, _HEADER.size))
        body = self._data.read(start + _HEADER.size, location_size + sum(lengths) * _TOKEN.itemsize)
        tokens, *others = np.split(np.frombuffer(body[location_size:], _TOKEN), np.cumsum(lengths[:2]))
        return Sample(body[:location_size].decode(), tokens, *(array if len(array) else None for array in others))

    def lengths(self, window: int) -> Iterator[tuple[int, list[int]]]:
        """Yield the first index and the token counts of each run of `window` samples."""
        for first in range(0, self.count, window):
            yield first, self._index.read_numbers(2 * first, 2 * window)[1::2]

    def close(self) -> None:
        self._data.close()
        self._index.close()
