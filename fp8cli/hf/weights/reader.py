"""Reads a checkpoint's tensors one at a time, or some rows of one. FP8 and MXFP4 tensors come back dequantized."""

import copy
import math
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from fp8cli.errors import Fp8Error, first_line
from fp8cli.hf.folder.manifest import is_relative
from fp8cli.hf.quantization import block_sizes, is_mxfp4, quantization_of
from fp8cli.hf.weights import mxfp4
from fp8cli.hf.weights.files import ALL_ROWS, INDEX, SINGLE_FILE, PickleFile, SafetensorsFile, TensorFile
from fp8cli.limits import read_json

# These keys hold a quantized model's scales for activations, for the KV cache, and for weights that were not cast.
_FOR_INFERENCE = re.compile(
    r"\.((input|output|activation|weight)_(scale(_inv|_ub)?|zero_point)|[qkv]_(scale|zero_point)|kv_scale)$"
)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# transformers looks for the weights in this order.
_ENTRY_FILES = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


class Weights:
    def __init__(self, model: str, quantization: dict[str, Any], files: Mapping[str, Path]) -> None:
        """Open a checkpoint. `files` has its weight files and any index, by their names in the model's folder."""
        self.model, self._blocks = model, block_sizes(quantization)
        self.indexes = {name: path.read_bytes() for name, path in files.items() if name.endswith(".index.json")}
        self.files = {name: _open(path) for name, path in files.items() if name not in self.indexes}
        self._file_of = {key: file for file in self.files.values() for key in file.specs}
        self.dtypes = {key: file.specs[key].dtype for key, file in self._file_of.items()}  # as stored
        self.shapes = {key: file.specs[key].shape for key, file in self._file_of.items()}
        self.scales: dict[str, str] = {}  # the key of each quantized tensor's scale
        self.packed: dict[str, str] = {}  # the key of each MXFP4 tensor's blocks
        self._edits: dict[str, Callable[[slice], torch.Tensor]] = {}
        if is_mxfp4(quantization):
            self._find_mxfp4()
        for key, dtype in self.dtypes.items():
            stem = key.removesuffix(".weight")
            candidates = (f"{key}_scale_inv", f"{key}_scale", f"{stem}.scale", f"{stem}.qscale_weight")
            scale = next((candidate for candidate in candidates if candidate in self.dtypes), None)
            if dtype in _FLOAT8:
                if scale is None:
                    raise Fp8Error(f"{key} of {model} is in FP8 and has no scale. Check that all its files are there.")
                self.scales[key] = scale
            elif quantization and scale and key not in self.packed and not dtype.is_floating_point:
                raise Fp8Error(f"{key} of {model} is quantized, but not to FP8. Use the model that it was made from.")
        for key in {*self.scales.values(), *filter(_FOR_INFERENCE.search, self.dtypes if quantization else ())}:
            del self.shapes[key]

    def _find_mxfp4(self) -> None:
        """List each MXFP4 tensor under the key that it has when it is not quantized."""
        for blocks in [key for key in self.shapes if key.endswith(mxfp4.BLOCKS)]:
            key = blocks.removesuffix(mxfp4.BLOCKS)
            scales = key + mxfp4.SCALES
            shape = mxfp4.decoded_shape(self.shapes.pop(blocks), self.shapes.get(scales, ()))
            if shape is None or {self.dtypes[blocks], self.dtypes[scales]} != {torch.uint8}:
                raise Fp8Error(f"{blocks} of {self.model} has no scales that fit. Check that all its files are there.")
            self.shapes[key], self.dtypes[key], self.scales[key], self.packed[key] = shape, torch.uint8, scales, blocks

    @classmethod
    def of_model(cls, model: str, config: PreTrainedConfig) -> "Weights":
        """Open the files that transformers would load. `model` is a folder or a Hub id."""
        return cls(model, quantization_of(config), _weight_files(model, config))

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for file in self.files.values() for spec in file.specs.values())

    @cached_property
    def main_dtype(self) -> torch.dtype:
        """The dtype that most values are stored in, leaving quantized ones aside."""
        counts = Counter({torch.bfloat16: 0})
        for key, shape in self.shapes.items():
            if self.dtypes[key].is_floating_point and key not in self.scales:
                counts[self.dtypes[key]] += math.prod(shape)
        return counts.most_common(1)[0][0]

    def unquantized_dtype(self, key: str) -> torch.dtype:
        """Return the dtype that a tensor is stored in, or `main_dtype` for one that is quantized or absent."""
        return self.main_dtype if key in self.scales or key not in self.dtypes else self.dtypes[key]

    def with_tensor(self, key: str, shape: tuple[int, ...], read: Callable[[slice], torch.Tensor]) -> "Weights":
        """Return a view of the checkpoint in which `read` gives this key's rows. The files stay as they are."""
        view = copy.copy(self)
        view.shapes, view._edits = self.shapes | {key: shape}, self._edits | {key: read}
        return view

    def with_tensor_of(self, key: str, other: "Weights", other_key: str) -> "Weights":
        return self.with_tensor(key, other.shapes[other_key], partial(other.read, other_key))

    def read(self, key: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Read a tensor, or a range of its first dimension. FP8 is dequantized to float32, and MXFP4 to bf16."""
        if key in self._edits:
            return self._edits[key](rows)
        if key in self.packed:
            return mxfp4.decode(*(self._file_of[x].read(x, rows) for x in (self.packed[key], self.scales[key])))
        data = self._file_of[key].read(key, rows)
        if key not in self.scales:
            return data
        scale = self._file_of[self.scales[key]].read(self.scales[key])
        # A uint8 scale is e8m0: the biased exponent of a power of two.
        scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
        return data.float().mul_(self._expand_scale(scale, key, rows))

    def _expand_scale(self, scale: torch.Tensor, key: str, rows: slice) -> torch.Tensor:
        """Expand a tensor's scales so that they broadcast against these rows of it."""
        shape = self.shapes[key]
        if scale.numel() == 1:
            return scale.reshape(())
        grid = (*scale.shape, *[1] * (len(shape) - scale.ndim))
        if len(grid) == len(shape) and all(count in (1, size) for count, size in zip(grid, shape, strict=True)):
            return scale.reshape(grid)[rows if grid[0] > 1 else ALL_ROWS]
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


def row_ranges(shape: tuple[int, ...], elements: int = 2**22, multiple: int = 1) -> Iterator[slice]:
    """Split the first dimension into slices of about `elements` values, each a multiple of `multiple` rows."""
    if math.prod(shape) <= elements:
        yield slice(0, None)
        return
    step = max(elements // math.prod(shape[1:]) // multiple, 1) * multiple
    yield from (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def _weight_files(model: str, config: PreTrainedConfig) -> dict[str, Path]:
    def find(name: str) -> Path | None:
        if not is_relative(name):
            raise Fp8Error(f"{model} names the weight file {name}, which lies outside its folder. Fix the name.")
        found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    named = getattr(config, "transformers_weights", None)
    for name in [named] if named else _ENTRY_FILES:
        if not (path := find(name)):
            continue
        # A few architectures keep a head in a file of its own.
        files = {name: path} | {x: found for x in getattr(type(config), "extra_files", ()) if (found := find(x))}
        try:
            shards = sorted(set(read_json(path)["weight_map"].values())) if name.endswith(".index.json") else []
            return files | {shard: find(shard) or Path(model, shard) for shard in shards}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Fp8Error(f"{path} is broken ({first_line(error)}). Fetch the model again.") from error
    raise Fp8Error(f"{model} has no weight files. Name a folder that holds model.safetensors, or its shards.")


def _open(path: Path) -> TensorFile:
    try:
        return PickleFile(path) if path.suffix == ".bin" else SafetensorsFile(path)
    except (OSError, SafetensorError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise Fp8Error(f"Cannot read {path}: {first_line(error)}. Check that the file is there, and whole.") from error
