"""Reads a checkpoint's tensors one at a time, or some rows of one. FP8 tensors come back multiplied by their scales."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from fp8cli.checkpoints.quantization import block_sizes
from fp8cli.errors import Fp8Error, first_line

# What a quantized model keeps for its activations and its cache, and scales of weights that were not cast.
_FOR_INFERENCE = re.compile(
    r"\.((input|output|activation|weight)_(scale(_inv|_ub)?|zero_point)|[qkv]_(scale|zero_point)|kv_scale)$"
)
_ALL_ROWS = slice(None)


class Weights:
    def __init__(self, model: str, quantization: dict[str, Any], files: Iterable[Path] | None = None) -> None:
        """`model` is a folder or a Hub id. Files are opened for each read, so that none stays mapped in memory."""
        self.model, self._blocks = model, block_sizes(quantization)
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        kinds: dict[str, str] = {}
        for path in _weight_files(model) if files is None else files:
            for key, shape, kind in _contents(path):
                self._files[key], self.shapes[key], kinds[key] = path, shape, kind
        self.scales: dict[str, str] = {}  # the key of each FP8 tensor's scale
        for key, kind in kinds.items():
            stem = key.removesuffix(".weight")
            candidates = (f"{key}_scale_inv", f"{key}_scale", f"{stem}.scale", f"{stem}.qscale_weight")
            scale = next((candidate for candidate in candidates if candidate in kinds), None)
            if kind.startswith(("F8_E4", "F8_E5")):
                if scale is None:
                    raise Fp8Error(f"{key} of {model} is in FP8 and has no scale. Check that all its files are there.")
                self.scales[key] = scale
            elif quantization and scale and kind.startswith(("I", "U", "F4")):
                raise Fp8Error(f"{key} of {model} is quantized, but not to FP8. Use the model that it was made from.")
        for key in {*self.scales.values(), *filter(_FOR_INFERENCE.search, kinds if quantization else ())}:
            del self.shapes[key]

    def read(self, key: str, rows: slice = _ALL_ROWS) -> torch.Tensor:
        """`rows` is of the first dimension. A dequantized tensor is float32."""
        data = self._stored(key, rows)
        if key not in self.scales:
            return data
        scale = self._stored(self.scales[key], _ALL_ROWS)
        # A byte holds a power of two.
        scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
        return data.float().mul_(self._spread(scale, key, rows))

    def _stored(self, key: str, rows: slice) -> torch.Tensor:
        path = self._files[key]
        if path.suffix == ".bin":
            tensor = _unpickled(path)[key]
            return (tensor if rows == _ALL_ROWS else tensor[rows]).clone()
        with safe_open(path, "pt") as file:
            return (file.get_tensor(key) if rows == _ALL_ROWS else file.get_slice(key)[rows]).clone()

    def _spread(self, scale: torch.Tensor, key: str, rows: slice) -> torch.Tensor:
        """The scale of each element in these rows, or one that broadcasts to it."""
        shape = self.shapes[key]
        if scale.numel() == 1:
            return scale.reshape(())
        grid = (*scale.shape, *[1] * (len(shape) - scale.ndim))
        if len(grid) == len(shape) and all(count in (1, size) for count, size in zip(grid, shape, strict=True)):
            return scale.reshape(grid)[rows if grid[0] > 1 else _ALL_ROWS]
        # The block's size is the config's, never shape / grid: the last block may be cut short.
        for block in self._blocks if len(shape) >= 2 else ():
            if grid == (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])):
                row_blocks, column_blocks = (torch.arange(shape[at]) // block[at] for at in (-2, -1))
                if len(shape) == 2:
                    return scale.reshape(grid)[row_blocks[rows]][:, column_blocks]
                return scale.reshape(grid)[rows][..., row_blocks, :][..., column_blocks]
        raise Fp8Error(
            f"The scale of {key} in {self.model} has the shape {tuple(scale.shape)}, which does not fit {shape}. "
            "Check that its config.json belongs to these weight files."
        )


def _weight_files(model: str) -> list[Path]:
    def find(name: str) -> Path | None:
        found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := find(name):
            return [single]
        if index := find(f"{name}.index.json"):
            try:
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise Fp8Error(f"{index} is broken ({first_line(error)}). Fetch the model again.") from error
            return [find(shard) or Path(model, shard) for shard in shards]
    raise Fp8Error(f"{model} has no weight files. Name a folder that holds model.safetensors, or its shards.")


def _contents(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    """Each tensor's key, shape, and type as safetensors names it."""
    try:
        if path.suffix == ".bin":
            kinds = {torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"}
            return [(key, tuple(value.shape), kinds.get(value.dtype, "")) for key, value in _unpickled(path).items()]
        with safe_open(path, "pt") as file:
            parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
            return [(key, tuple(part.get_shape()), part.get_dtype()) for key, part in parts.items()]
    except (OSError, SafetensorError, RuntimeError) as error:
        raise Fp8Error(f"Cannot read {path}: {first_line(error)}. Check that the file is there, and whole.") from error


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
