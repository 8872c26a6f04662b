"""Saves a run's result. If that fails, it keeps the trained weights, so that no step has to be taken again."""

import shutil
import tempfile
from pathlib import Path

from fp8cli.errors import Fp8Error, explanation
from fp8cli.hf.folder.replacing import WriteError
from fp8cli.training.checkpoint.folder import CheckpointFolder
from fp8cli.training.checkpoint.state import trained_bytes
from fp8cli.training.loop import Loop
from fp8cli.training.output.result import Output
from fp8cli.training.output.run_folder import RunFolder


def save_output(folder: RunFolder, output: Output, loop: Loop) -> None:
    """Save the trained model, or else a checkpoint of it. All ranks call this; rank 0 writes, and raises on failure."""
    ranks, failure = loop.stepper.ranks, None
    try:
        folder.finish(output)
    except Exception as error:
        if not ranks.is_main:
            raise
        failure = error
    problem = ranks.broadcast(failure and _problem(failure))
    if not problem:
        folder.tidy()
        return
    is_kept, advice = _keep_weights(folder, loop)
    if ranks.is_main or not is_kept:
        raise Fp8Error(f"{problem} {advice}: {folder.resume_command}") from failure


def _problem(error: Exception) -> str:
    return f"{error.problem}. Free some space there." if isinstance(error, WriteError) else explanation(error)


def _keep_weights(folder: RunFolder, loop: Loop) -> tuple[bool, str]:
    """Write a last checkpoint wherever there is room. Return whether that worked, and advice for the user."""
    if loop.is_saved or _try_checkpoint(loop, folder.checkpoints):
        return True, "The trained weights are in a checkpoint. To save the model without training again"
    # The shards of a checkpoint must all be in one folder, and other machines do not see this one's temporary folder.
    if loop.stepper.parallel.config.shards == 1 and (spare := _spare_folder(trained_bytes(loop.stepper))):
        if _try_checkpoint(loop, CheckpointFolder(spare)):
            return True, (
                f"The trained weights are in {spare}. To save the model without training again, "
                f"copy the folder in it into {folder.live}, and run"
            )
        shutil.rmtree(spare, ignore_errors=True)
    last = max(folder.checkpoints.steps(), default=0)
    start = f"go on from the checkpoint of step {last}" if last else "start again, as there is no checkpoint"
    return False, f"There was no room for the trained weights either. To {start}"


def _try_checkpoint(loop: Loop, folder: CheckpointFolder) -> bool:
    """Write a checkpoint, and return whether that worked. The moments are left out, since no step remains."""
    try:
        loop.write_checkpoint(folder, with_moments=False)
    except Fp8Error:
        return False
    return True


def _spare_folder(needed_bytes: int) -> Path | None:
    try:
        has_room = shutil.disk_usage(tempfile.gettempdir()).free > needed_bytes
        return Path(tempfile.mkdtemp(prefix="fp8-weights-")) if has_room else None
    except OSError:
        return None
