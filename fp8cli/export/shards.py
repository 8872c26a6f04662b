"""Writes the tensors a shard at a time, and reads each shard back against the exact values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from fp8cli.checkpoints.file_layout import file_name, split_into_files, write_index
from fp8cli.checkpoints.weights import Weights
from fp8cli.errors import Fp8Error
from fp8cli.export.formats import BLOCK, FLOAT8, Float8Format
from fp8cli.export.source import Source

SHARD_BYTES = 10**9
CHUNK_ELEMENTS = 2**22  # worked on at once, in float32


@dataclass
class Readback:
    """Sums of squares over the weights that the format rounds: those in float8, or for bf16 all."""

    exact: float = 0.0
    error: float = 0.0
    worst: tuple[float, str] = (0.0, "")
    change: float = 0.0  # what the adapter adds
    change_kept: float = 0.0

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error / self.exact) if self.exact else 0.0


class ShardWriter:
    def __init__(self, source: Source, format: Float8Format | None, float8_keys: set[str]) -> None:
        self.source, self.format, self.float8_keys = source, format, float8_keys
        self.readback = Readback()
        self.bytes_written = 0
        self._keep_float32 = getattr(source.outline, "_keep_in_fp32_modules_strict", None) or ()

    def write(self, folder: Path, quantization: dict[str, Any], report: Callable[[int, int], None]) -> None:
        sizes = {key: math.prod(x) * (1 if key in self.float8_keys else 2) for key, x in self.source.shapes.items()}
        shards = split_into_files(sizes, SHARD_BYTES)
        files: dict[str, str] = {}
        for number, keys in enumerate(shards, start=1):
            name = file_name(number, len(shards))
            files |= dict.fromkeys(self._write_shard(folder / name, keys), name)
            written = Weights(str(folder), quantization, [folder / name])
            for key in keys:
                self._compare(key, written)
            report(number, len(shards))
        write_index(folder, files, self.bytes_written)

    def _write_shard(self, path: Path, keys: list[str]) -> list[str]:
        tensors = {name: tensor for key in keys for name, tensor in self._stored(key).items()}
        save_file(tensors, path, metadata={"format": "pt"})
        self.bytes_written += sum(tensor.nbytes for tensor in tensors.values())
        return list(tensors)

    def _stored(self, key: str) -> dict[str, torch.Tensor]:
        shape, data, scales = self.source.shapes[key], None, []
        for rows in _chunks(shape):
            values, _ = self.source.read(key, rows)
            if self.format and key in self.float8_keys:
                values, scale = self.format.quantize(values.float())
                if not scale.isfinite().all():
                    raise Fp8Error(f"{key} is not finite, so it has no scale. Export a model that trained well.")
                scales.append(scale)
            elif values.is_floating_point() and not any(part in key for part in self._keep_float32):
                values = values.bfloat16()
            if data is None:
                data = torch.empty(shape, dtype=values.dtype)
            data[rows if shape else ...] = values
        assert data is not None
        return {key: data, key + self.format.scale_suffix: torch.cat(scales)} if self.format and scales else {key: data}

    def _compare(self, key: str, written: Weights) -> None:
        exact_sum = error_sum = 0.0
        for rows in _chunks(self.source.shapes[key]):
            exact, change = self.source.read(key, rows)
            exact, found = exact.float(), written.read(key, rows).float()
            # Masks may hold infinities, or numbers whose squares overflow.
            error = torch.where(found == exact, 0.0, found - exact)
            exact_sum += _sum_of_squares(exact.nan_to_num(0.0, 0.0, 0.0))
            error_sum += _sum_of_squares(error)
            if change is not None:
                self.readback.change += _sum_of_squares(change)
                self.readback.change_kept += torch.sum((change + error) * change).item()
        relative = math.sqrt(error_sum / exact_sum) if exact_sum else error_sum
        # Rounding is off by half a step at most, so a whole step is a fault.
        if not relative <= torch.finfo(FLOAT8 if key in self.float8_keys else torch.bfloat16).eps:
            raise Fp8Error(f"{key} reads back with an error of {relative:.1%}. Look for NaN in it, and check the disk.")
        if key in self.float8_keys or not self.format:
            self.readback.exact += exact_sum
            self.readback.error += error_sum
            self.readback.worst = max(self.readback.worst, (relative, key))


def _sum_of_squares(values: torch.Tensor) -> float:
    return torch.linalg.vector_norm(values, dtype=torch.float64).item() ** 2


def _chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Ranges of the first dimension. A matrix's are whole blocks."""
    if math.prod(shape) <= CHUNK_ELEMENTS:
        yield slice(None)
        return
    multiple = BLOCK if len(shape) == 2 else 1
    step = max(CHUNK_ELEMENTS // math.prod(shape[1:]) // multiple, 1) * multiple
    yield from (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
