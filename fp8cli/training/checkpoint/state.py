"""Saves and restores a run's tensors through torch.distributed.checkpoint.

They are written as safetensors, since the default format keeps its index in a pickle. Each is keyed by its name, and
records where it lies in the whole tensor, so that any number of ranks can read it.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from fp8cli.compat.fsdp import local_shard
from fp8cli.compat.fsdp_internals import sharded_like
from fp8cli.distributed.ranks import Ranks
from fp8cli.errors import Fp8Error, first_line
from fp8cli.hf.folder.disk import write_failure
from fp8cli.hf.weights.files import split_into_files
from fp8cli.plans.plan import PLAN_FILE, Plan
from fp8cli.training.batching.batches import Position
from fp8cli.training.checkpoint import moment_scales
from fp8cli.training.checkpoint.folder import Checkpoint, CheckpointFolder, checksums_of
from fp8cli.training.optim.adamw import MOMENTS
from fp8cli.training.step.stepper import Stepper

FILE_BYTES = 10**9  # The writer holds a whole file in memory.


def save(
    folder: CheckpointFolder, stepper: Stepper, plan: Plan, facts: Mapping[str, Any], with_moments: bool = True
) -> None:
    """Write a checkpoint, with `facts` in its checkpoint.json. The stepper must have been drained.

    Each rank of a sharded model writes its own shard. Under DDP, rank 0 writes everything.
    """
    ranks = stepper.ranks if stepper.parallel.config.shards > 1 else Ranks()
    if ranks.size == 1 and not stepper.ranks.is_main:
        return
    trained = _trained(stepper)
    states = {name: stepper.adamw.state.get(p) for name, p in trained.items()} if with_moments else {}
    counts = {name: state["step"] for name, state in states.items() if state}
    tensors = _tensors(stepper, counts)
    for name in counts:
        tensors |= moment_scales.to_save(f"optimizer.{name}", trained[name], stepper.adamw)
    files = _file_numbers(tensors, ranks)
    state, checksums = {"step": stepper.steps_taken, **facts, "optimizer_steps": counts}, dict[str, str]()
    try:
        adding = folder.adding(state, checksums) if ranks.is_main else contextlib.nullcontext(folder.draft)
        with adding as draft, _plain_errors():
            ranks.wait()
            writer = dcp.HuggingFaceStorageWriter(str(draft), files, save_distributed=True)
            dcp.save(tensors, storage_writer=writer, process_group=ranks.host_group, no_dist=ranks.size == 1)
            # Each rank hashes its own files, which are still in its machine's page cache.
            for part in ranks.each(checksums_of(draft.glob(f"shard-{ranks.rank + 1:05}-*"))):
                checksums.update(part)
            if ranks.is_main:
                plan.save(draft / PLAN_FILE)
    except Exception as error:
        if not (cause := write_failure(error)):
            raise
        last = max(folder.steps(), default=None)
        left = f"The one of step {last} is whole" if last else "There is no earlier one"
        raise Fp8Error(
            f"Cannot write the checkpoint of step {stepper.steps_taken} in {folder.path}: {cause}. "
            f"{left}. Free some space, then add --resume."
        ) from error


def restore(checkpoint: Checkpoint, stepper: Stepper) -> Position:
    """Load the checkpoint into the stepper, and return the position in the data. Each rank reads only its shard."""
    state, trained = checkpoint.state, _trained(stepper)
    try:
        for name, count in state["optimizer_steps"].items():
            stepper.adamw.state_of(trained[name])["step"] = int(count)
        with _plain_errors():
            tensors = _tensors(stepper, state["optimizer_steps"])
            reader = dcp.HuggingFaceStorageReader(str(checkpoint.path))
            stepped = {f"optimizer.{name}": trained[name] for name in state["optimizer_steps"]}
            with moment_scales.loading(reader, stepped, stepper.adamw) as scales:
                dcp.load(tensors | scales, storage_reader=reader, no_dist=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Fp8Error(
            f"{checkpoint.path} is damaged, or does not fit this model ({first_line(error)}). "
            "Move it away to resume from the one before."
        ) from error
    stepper.steps_taken = state["step"]
    return Position(**state["position"])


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
    tensors = {f"model.{name}": tensor for name, tensor in (trained | buffers).items()}
    tensors |= {f"scaling.{name}": history for name, history in stepper.converted.apply().items()}
    for name in stepped:
        state = stepper.adamw.state[trained[name]]
        tensors |= {f"optimizer.{name}.{part}": sharded_like(trained[name], state[part]) for part in MOMENTS}
    return {key: x.detach() if x.ndim else x.detach()[None] for key, x in tensors.items() if x.numel()}


def _file_numbers(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> dict[str, int]:
    """Assign each key of every rank to a numbered file of about `FILE_BYTES`."""
    sizes = {key: local_shard(tensor).nbytes for key, tensor in tensors.items()}
    known = ranks.broadcast(sizes)
    for others in ranks.each(sizes.keys() - known.keys()):
        known |= dict.fromkeys(sorted(others), 0)
    return {key: number for number, keys in enumerate(split_into_files(known, FILE_BYTES), start=1) for key in keys}


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Unwrap torch's CheckpointException, which `except Exception` misses, and hide its single-process warning."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise error from None
