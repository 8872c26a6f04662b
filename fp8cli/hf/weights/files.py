"""Weight files that are read and written one tensor at a time.

The safetensors library maps a file to read it, and needs all of a file's tensors in memory to write it. A checkpoint
may be larger than a rank's memory, so tensors are read and written here at their offsets.
"""

import json
import math
import threading
import weakref
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # This ends the key of whole rows, despite its name.
ALL_ROWS = slice(None)

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# A safetensors file is the length of its JSON header in 8 bytes, the header, and then the tensors' bytes.
_LENGTH_BYTES = 8


def split_into_files(sizes: Mapping[str, int], limit: float) -> list[list[str]]:
    """Split keys, in order, into files of at most `limit` bytes. A larger tensor gets a file to itself."""
    files: list[list[str]] = []
    filled = 0
    for key, size in sizes.items():
        if not files or filled + size > limit:
            files.append([])
            filled = 0
        files[-1].append(key)
        filled += size
    return files


def file_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE


def make_index(files: Mapping[str, str], total_bytes: int) -> bytes:
    """Return the contents of model.safetensors.index.json. `files` maps each key to its file's name."""
    return (json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": files}, indent=2) + "\n").encode()


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class SafetensorsFile:
    """A safetensors file that stays open, so it can still be read after it is deleted or replaced."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "pt") as checked:  # The library validates the header.
            self.metadata: dict[str, str] = checked.metadata() or {}
        self._file, self._reading = path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)
        length = self._file.read(_LENGTH_BYTES)
        self.header = length + self._file.read(int.from_bytes(length, "little"))
        self.specs, self._offsets = _parse_header(self.header)

    def read(self, key: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Read a tensor, or a range of its first dimension."""
        (dtype, shape), offset = self.specs[key], self._offsets[key]
        if shape:
            start, stop, _ = rows.indices(shape[0])
            offset += TensorSpec(dtype, (start, *shape[1:])).nbytes
            shape = (stop - start, *shape[1:])
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        with self._reading:
            self._file.seek(offset)
            if self._file.readinto(bytes_of(tensor)) != tensor.nbytes:
                raise EOFError(f"{self._file.name} was cut short while it was in use")
        return tensor


class PickleFile:
    """A `pytorch_model.bin`, with the attributes of a `SafetensorsFile`."""

    def __init__(self, path: Path) -> None:
        # Only the zip format, which torch has written since 1.6, can be mapped.
        self._tensors = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
        self.specs = {key: TensorSpec(tensor.dtype, tuple(tensor.shape)) for key, tensor in self._tensors.items()}
        self.metadata: dict[str, str] = {}

    def read(self, key: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        tensor = self._tensors[key].detach()
        return (tensor[rows] if tensor.ndim else tensor).clone(memory_format=torch.contiguous_format)


TensorFile = SafetensorsFile | PickleFile


class SafetensorsWriter:
    """Creates a file from its header, and then takes its tensors in any order."""

    def __init__(self, path: Path, header: bytes) -> None:
        self.path, (self.specs, self._offsets) = path, _parse_header(header)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(header)

    def write(self, key: str, tensor: torch.Tensor, first_row: int = 0) -> None:
        """Write a tensor, or some rows of it."""
        dtype, shape = self.specs[key]
        assert (tensor.dtype, tensor.shape[1:]) == (dtype, shape[1:]), key
        with self.path.open("r+b") as file:
            file.seek(self._offsets[key] + TensorSpec(dtype, (first_row, *shape[1:])).nbytes)
            file.write(bytes_of(tensor))


def make_header(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> bytes:
    """Return a safetensors header for these tensors. The widest dtypes go first, which keeps every tensor aligned."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key in sorted(specs, key=lambda key: (-specs[key].dtype.itemsize, key)):
        (dtype, shape), start, end = specs[key], end, end + specs[key].nbytes
        entries[key] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _parse_header(header: bytes) -> tuple[dict[str, TensorSpec], dict[str, int]]:
    """Return each tensor's spec, and the offset in the file at which its bytes begin."""
    entries = {key: entry for key, entry in json.loads(header[_LENGTH_BYTES:]).items() if key != "__metadata__"}
    if unknown := {entry["dtype"] for entry in entries.values()} - _DTYPES.keys():
        raise ValueError(f"it holds tensors of the type {min(unknown)}, which cannot be trained or exported")
    specs = {key: TensorSpec(_DTYPES[entry["dtype"]], tuple(entry["shape"])) for key, entry in entries.items()}
    return specs, {key: len(header) + entry["data_offsets"][0] for key, entry in entries.items()}


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a view of a CPU tensor's bytes, in row-major order."""
    flat = tensor.contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, and only a stride of 1 can be viewed as bytes.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
