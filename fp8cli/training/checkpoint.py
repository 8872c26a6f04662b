"""Saves and restores a run's tensors through torch.distributed.checkpoint.

They are written as safetensors, since the default format keeps its index in a pickle. Each is keyed by its name, and
records where it lies in the whole tensor, so that any number of ranks can read it.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed.checkpoint as dcp

from fp8cli.checkpoints.saving import split_into_files, write_failure
from fp8cli.errors import Fp8Error, first_line
from fp8cli.planning.plan import PLAN_FILE, Plan
from fp8cli.training.batches import Position
from fp8cli.training.checkpoint_folder import Checkpoint, CheckpointFolder
from fp8cli.training.step import Stepper

FILE_BYTES = 10**9  # the writer holds a whole file in memory


def save(folder: CheckpointFolder, stepper: Stepper, plan: Plan, position: Position, rows: int, keep: int) -> None:
    """The stepper must have been drained."""
    counts = {name: state["step"] for name, p in _trained(stepper).items() if (state := stepper.adamw.state.get(p))}
    state = {"step": stepper.steps_taken, "position": position._asdict(), "rows": rows, "optimizer_steps": counts}
    tensors = _tensors(stepper, counts)
    try:
        with folder.adding(state, keep) as draft, _plain_errors():
            writer = dcp.HuggingFaceStorageWriter(str(draft), _file_numbers(tensors), save_distributed=True)
            dcp.save(tensors, storage_writer=writer)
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
    state, trained = checkpoint.state, _trained(stepper)
    try:
        for name, count in state["optimizer_steps"].items():
            stepper.adamw.state_of(trained[name])["step"] = int(count)
        with _plain_errors():
            tensors = _tensors(stepper, state["optimizer_steps"])
            dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint.path)))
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
    return stepper.adamw.state_bytes() + sum(parameter.nbytes for parameter in _trained(stepper).values())


def _trained(stepper: Stepper) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in stepper.model.named_parameters() if parameter.requires_grad}


def _tensors(stepper: Stepper, stepped: Iterable[str]) -> dict[str, torch.Tensor]:
    """Views of the live tensors. Frozen weights are left out, as the model's own files have them."""
    trained, stored = _trained(stepper), stepper.model.state_dict().keys()
    buffers = {name: buffer for name, buffer in stepper.model.named_buffers() if name in stored}
    tensors = {f"model.{name}": tensor for name, tensor in (trained | buffers).items()}
    tensors |= {f"scaling.{name}": history for name, history in stepper.convert().items()}
    for name in stepped:
        state = stepper.adamw.state[trained[name]]
        tensors |= {f"optimizer.{name}.{part}": tensor for part, tensor in state.items() if part != "step"}
    return {key: torch.atleast_1d(tensor.detach()) for key, tensor in tensors.items() if tensor.numel()}


def _file_numbers(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    files = split_into_files({key: tensor.nbytes for key, tensor in tensors.items()}, FILE_BYTES)
    return {key: number for number, keys in enumerate(files, start=1) for key in keys}


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps each rank's error in one that is no Exception, and warns when there is only one process."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise error from None
