"""Identifies a model by its weights. Values are rounded to bf16 first, so that a CPU and a GPU agree."""

import hashlib
import logging
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from fp8cli.compat.key_mapping import key_groups
from fp8cli.compat.sharded_loading import sample_of
from fp8cli.errors import Fp8Error
from fp8cli.hf.weights.files import bytes_of
from fp8cli.hf.weights.reader import Weights, row_ranges

log = logging.getLogger(__name__)

# The entry in the metadata of an adapter's safetensors file that holds its base's `tensor_checksums`, as JSON.
BASE_CHECKSUMS = "fp8_base_checksums"
_THREADS = 8


def tensor_checksums(weights: Weights, base_model_prefix: str) -> dict[str, int]:
    """Return the CRC-32 of each floating-point tensor. Keys lose the base model's prefix, which files may omit."""

    def checksum(key: str) -> int:
        crc = 0
        for rows in row_ranges(weights.shapes[key]):
            crc = zlib.crc32(bytes_of(weights.read(key, rows).bfloat16()), crc)
        return crc

    keys = sorted(key for key in weights.shapes if weights.dtypes[key].is_floating_point or key in weights.scales)
    with ThreadPoolExecutor(min(_THREADS, torch.get_num_threads())) as pool:
        checksums = pool.map(checksum, keys)
        return {key.removeprefix(f"{base_model_prefix}."): crc for key, crc in zip(keys, checksums, strict=True)}


def model_fingerprint(model: nn.Module, leave_out: Collection[str]) -> str:
    """Hash a few values from every parameter. This is quick at any size, and works on a model loaded by shards."""
    return _hash({name: sample_of(x) for name, x in model.named_parameters() if name not in leave_out})


def stored_fingerprint(model: PreTrainedModel, weights: Weights) -> str:
    """Return the `model_fingerprint` that a model on the meta device would have with these weights."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    samples = {}
    for group in key_groups(model, weights.shapes):
        loaded = group.to_model({key: weights.read(key) for key in group.keys}) if group.name in parameters else {}
        for name, tensor in loaded.items():
            if name in parameters and parameters[name].shape == tensor.shape:
                samples[first_names[parameters[name]]] = sample_of(tensor)
    return _hash(samples)


def is_conclusive(record: Mapping[str, Any]) -> bool:
    """Return whether a run's fingerprint can be compared with one made now.

    It follows the order of the model's names, which transformers changes between releases.
    """
    return bool(record.get("versions", {}).get("transformers") == transformers.__version__)


def refuse_other_base(problem: str, only_warn: bool) -> None:
    if not only_warn:
        raise Fp8Error(f"{problem}. Name that model with --base, or add --allow-different-base to merge all the same.")
    log.warning("%s. Merging all the same.", problem)


def _hash(samples: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(samples):
        digest.update(samples[name].bfloat16().float().numpy().tobytes())
    return digest.hexdigest()
