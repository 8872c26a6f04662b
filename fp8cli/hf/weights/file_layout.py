"""How tensors are shared out among safetensors files, and what a Hugging Face folder calls those."""

import json
from collections.abc import Mapping

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def split_into_files(sizes: Mapping[str, int], limit: float) -> list[list[str]]:
    """The keys in their order. A tensor larger than `limit` bytes has a file to itself."""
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
    return f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"


def make_index(files: Mapping[str, str], total_bytes: int) -> bytes:
    """`files` has each key's file."""
    return (json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": files}, indent=2) + "\n").encode()
