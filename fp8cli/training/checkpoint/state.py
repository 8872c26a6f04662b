"""Names the tensors that a checkpoint holds, and restores them through torch.distributed.checkpoint.

Each is keyed by its name, and records where it lies in the whole tensor, so that any number of ranks can read it.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from fp8cli.compat.fsdp import is_shard, local_shard, shard_offset
from fp8cli.compat.fsdp_internals import sharded_like
from fp8cli.errors import Fp8Error, first_line
from fp8cli.training.batching.batches import Position
from fp8cli.training.checkpoint import moment_scales
from fp8cli.training.checkpoint.folder import Checkpoint
from fp8cli.training.checkpoint.shards import SavedShard
from fp8cli.training.optim.adamw import MOMENTS
from fp8cli.training.step.stepper import Stepper

MODEL = "model."  # This starts the keys of the model's own tensors.


def optimizer_steps(stepper: Stepper) -> dict[str, int]:
    """Return AdamW's step count for each parameter that has moments."""
    states = ((name, stepper.adamw.state.get(parameter)) for name, parameter in _trained(stepper).items())
    return {name: state["step"] for name, state in states if state}


def own_shards(stepper: Stepper, stepped: Iterable[str]) -> dict[str, SavedShard]:
    """Return views of what this rank saves. The first replica saves the shards, and rank 0 also what is not sharded."""
    ranks, trained, stepped = stepper.ranks, _trained(stepper), list(stepped)
    if ranks.rank >= stepper.parallel.config.shards:
        return {}
    tensors = _tensors(stepper, stepped).items()
    shards = {
        key: SavedShard(local_shard(x), shard_offset(x) // x.shape[1:].numel())
        for key, x in tensors
        if is_shard(x) or ranks.is_main
    }
    for name in stepped:
        if is_shard(trained[name]) or ranks.is_main:
            scales = moment_scales.to_save(f"optimizer.{name}", trained[name], stepper.adamw)
            shards |= {key: SavedShard(values) for key, values in scales.items()}
    return {key: shard for key, shard in shards.items() if shard.values.numel()}


def restore(checkpoint: Checkpoint, stepper: Stepper) -> Position:
    """Load the checkpoint into the stepper, and return the position in the data. Each rank reads only its shard."""
    state, trained = checkpoint.state, _trained(stepper)
    with _reading(checkpoint) as reader:
        for name, count in state["optimizer_steps"].items():
            stepper.adamw.state_of(trained[name])["step"] = int(count)
        tensors = _tensors(stepper, state["optimizer_steps"])
        stepped = {f"optimizer.{name}": trained[name] for name in state["optimizer_steps"]}
        with moment_scales.loading(reader, stepped, stepper.adamw) as scales:
            dcp.load(tensors | scales, storage_reader=reader, no_dist=True)
    stepper.steps_taken = state["step"]
    return Position(**state["position"])


def restore_weights(checkpoint: Checkpoint, stepper: Stepper) -> None:
    """Load only the model's own tensors."""
    with _reading(checkpoint) as reader:
        tensors = {key: x for key, x in _tensors(stepper, ()).items() if key.startswith(MODEL)}
        dcp.load(tensors, storage_reader=reader, no_dist=True)


def checkpoint_bytes(stepper: Stepper) -> int:
    return stepper.adamw.state_bytes() + trained_bytes(stepper)


def trained_bytes(stepper: Stepper) -> int:
    return sum(p.numel() * p.itemsize for p in _trained(stepper).values())


def _trained(stepper: Stepper) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in stepper.model.named_parameters() if parameter.requires_grad}


def _tensors(stepper: Stepper, stepped: Iterable[str]) -> dict[str, torch.Tensor]:
    """Return views of the tensors to save or load, by key. Frozen weights stay in the model's own files."""
    trained, stored = _trained(stepper), stepper.model.state_dict().keys()
    buffers = {name: buffer for name, buffer in stepper.model.named_buffers() if name in stored}
    tensors = {MODEL + name: tensor for name, tensor in (trained | buffers).items()}
    tensors |= {f"scaling.{name}": history for name, history in stepper.converted.apply().items()}
    for name in stepped:
        state = stepper.adamw.state[trained[name]]
        tensors |= {f"optimizer.{name}.{part}": sharded_like(trained[name], state[part]) for part in MOMENTS}
    return {key: x.detach() if x.ndim else x.detach()[None] for key, x in tensors.items() if x.numel()}


@contextlib.contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[Any]:
    """Yield a reader, and explain any failure. torch's CheckpointException is no Exception, and wraps the cause."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that it loads in a single process.
            yield dcp.HuggingFaceStorageReader(str(checkpoint.path))
    except (Exception, dcp.CheckpointException) as failure:
        is_wrapped = isinstance(failure, dcp.CheckpointException)
        error = next(iter(failure.failures.values()))[0] if is_wrapped else failure  # type: ignore[union-attr]
        if isinstance(error, torch.OutOfMemoryError | KeyboardInterrupt):
            raise error from None
        raise Fp8Error(
            f"{checkpoint.path} is damaged, or does not fit this model ({first_line(error)}). "
            "Move it away to resume from the one before."
        ) from error
