"""The tensor files of a checkpoint, in the format that torch.distributed.checkpoint's HuggingFaceStorageReader reads.

Each is a safetensors file whose metadata says where its tensors lie in the whole ones. torch's own writer holds the
GIL while it serializes a file, which would stall training from a background thread.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import CancelledError
from pathlib import Path
from typing import NamedTuple

import torch

from fp8cli.hf.weights.files import SafetensorsFile, SafetensorsWriter, TensorSpec, make_header

_SHARDING, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"


class SavedShard(NamedTuple):
    """The rows of a tensor that one rank saves."""

    values: torch.Tensor
    first_row: int = 0


def shard_file_name(rank: int, number: int, count: int) -> str:
    return f"shard-{rank + 1:05}-model-{number:05}-of-{count:05}.safetensors"


def write_shards(path: Path, shards: Mapping[str, SavedShard], cancelled: threading.Event) -> None:
    specs = {key: TensorSpec(x.values.dtype, tuple(x.values.shape)) for key, x in shards.items()}
    offsets = {key: {_OFFSETS: [x.first_row, *[0] * (x.values.ndim - 1)]} for key, x in shards.items()}
    writer = SafetensorsWriter(path, make_header(specs, {_SHARDING: json.dumps(offsets), "DCP_VERSION": "1.0"}))
    for key, shard in shards.items():
        if cancelled.is_set():
            raise CancelledError
        writer.write(key, shard.values.cpu())


class WholeTensors:
    """Reads a checkpoint's tensors whole, one at a time. The files stay open, as a live run may remove them."""

    def __init__(self, folder: Path) -> None:
        self._parts: dict[str, dict[int, SafetensorsFile]] = defaultdict(dict)  # by key, and then by first row
        for file in map(SafetensorsFile, sorted(folder.glob("shard-*.safetensors"))):
            for key, sharding in json.loads(file.metadata[_SHARDING]).items():
                if file.specs[key].nbytes:
                    self._parts[key][sharding[_OFFSETS][0]] = file

    def __contains__(self, key: str) -> bool:
        return key in self._parts

    def read(self, key: str) -> torch.Tensor:
        return torch.cat([file.read(key) for _, file in sorted(self._parts[key].items())])
