"""Writes the tensors a shard at a time, and reads each shard back against the exact values."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from fp8cli.errors import Fp8Error
from fp8cli.export.formats import BLOCK, FLOAT8, Float8Format
from fp8cli.export.source import ExportSource
from fp8cli.hf.weights.files import INDEX, file_name, make_index, split_into_files
from fp8cli.hf.weights.finite import require_finite
from fp8cli.hf.weights.reader import Weights, row_ranges

log = logging.getLogger(__name__)

SHARD_BYTES = 10**9
CHUNK_ELEMENTS = 2**22  # This many values at a time are held in float32.


@dataclass
class Readback:
    """Sums of squares over the weights that the format rounds: the float8 ones, or all of them for bf16."""

    exact: float = 0.0
    error: float = 0.0
    worst: tuple[float, str] = (0.0, "")
    change: float = 0.0  # what the adapter adds
    change_kept: float = 0.0

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error / self.exact) if self.exact else 0.0


class ShardWriter:
    def __init__(self, source: ExportSource, format: Float8Format | None, float8_keys: set[str]) -> None:
        self.source, self.format, self.float8_keys = source, format, float8_keys
        self.readback = Readback()
        self.bytes_written = 0
        sizes = {key: math.prod(shape) * self._dtype_of(key).itemsize for key, shape in source.shapes.items()}
        shards = split_into_files(dict(sorted(sizes.items())), SHARD_BYTES)
        self._shards = {file_name(number, len(shards)): keys for number, keys in enumerate(shards, start=1)}

    @property
    def file_names(self) -> list[str]:
        return [*self._shards, INDEX] if len(self._shards) > 1 else list(self._shards)

    def write(self, folder: Path, quantization: dict[str, Any]) -> None:
        files: dict[str, str] = {}
        for number, (name, keys) in enumerate(self._shards.items(), start=1):
            files |= dict.fromkeys(self._write_shard(folder / name, keys), name)
            written = Weights(str(folder), quantization, {name: folder / name})
            for key in keys:
                self._compare(key, written)
            log.info("Wrote and read back shard %d of %d.", number, len(self._shards))
        if INDEX in self.file_names:
            (folder / INDEX).write_bytes(make_index(files, self.bytes_written))

    def _dtype_of(self, key: str) -> torch.dtype:
        return FLOAT8 if key in self.float8_keys else self.source.dtype_of(key)

    def _write_shard(self, path: Path, keys: list[str]) -> list[str]:
        tensors = {name: tensor for key in keys for name, tensor in self._stored(key).items()}
        save_file(tensors, path, metadata={"format": "pt"})
        self.bytes_written += sum(tensor.nbytes for tensor in tensors.values())
        return list(tensors)

    def _stored(self, key: str) -> dict[str, torch.Tensor]:
        shape, scales = self.source.shapes[key], []
        data = torch.empty(shape, dtype=self._dtype_of(key))
        for rows in _chunks(shape):
            values, _ = self.source.read(key, rows)
            is_float8 = self.format and key in self.float8_keys
            values = values.float() if is_float8 else values.to(data.dtype)
            if is_float8 or self.source.is_weight(key):
                require_finite(key, values, self.source.description)
            if self.format and is_float8:
                values, scale = self.format.quantize(values)
                scales.append(scale)
            data[rows if shape else ...] = values
        return {key: data, key + self.format.scale_suffix: torch.cat(scales)} if self.format and scales else {key: data}

    def _compare(self, key: str, written: Weights) -> None:
        exact_sum = error_sum = 0.0
        for rows in _chunks(self.source.shapes[key]):
            exact, change = self.source.read(key, rows)
            exact, found = exact.float(), written.read(key, rows).float()
            # Masks may hold infinities, or numbers whose squares overflow.
            error = torch.where((found == exact) | (found.isnan() & exact.isnan()), 0.0, found - exact)
            exact_sum += _sum_of_squares(exact.nan_to_num(0.0, 0.0, 0.0))
            error_sum += _sum_of_squares(error)
            if change is not None:
                self.readback.change += _sum_of_squares(change)
                self.readback.change_kept += torch.sum((change + error) * change).item()
        relative = math.sqrt(error_sum / exact_sum) if exact_sum else error_sum
        # Rounding is off by half a step at most, so a whole step is a fault.
        if not relative <= torch.finfo(FLOAT8 if key in self.float8_keys else torch.bfloat16).eps:
            raise Fp8Error(f"{key} reads back with an error of {relative:.1%}. Check the disk.")
        if key in self.float8_keys or not self.format:
            self.readback.exact += exact_sum
            self.readback.error += error_sum
            self.readback.worst = max(self.readback.worst, (relative, key))


def _sum_of_squares(values: torch.Tensor) -> float:
    return torch.linalg.vector_norm(values, dtype=torch.float64).item() ** 2


def _chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Yield slices of the first dimension. A matrix's slices hold whole blocks of scales."""
    return row_ranges(shape, CHUNK_ELEMENTS, BLOCK if len(shape) == 2 else 1)
