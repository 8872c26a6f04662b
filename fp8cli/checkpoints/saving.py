"""Writes a Hugging Face folder, so that a failure leaves what was there before."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from fp8cli.checkpoints.gathered import gather_adapters, is_sharded, write_gathered
from fp8cli.errors import Fp8Error, first_line
from fp8cli.planning.plan import PLAN_FILE, Plan

RECORD, METRICS = "run.json", "metrics.jsonl"
_STAGING = ".saving-"

# An earlier model's files, which loaders would mix with the new one's or prefer to them.
_MODEL_FILES = (
    "config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    PLAN_FILE,
    RECORD,
    METRICS,
)


def contents_of(folder: Path) -> set[str]:
    if folder.exists() and not folder.is_dir():
        raise Fp8Error(f"{folder} is a file. Give -o a folder.")
    return {path.name for path in folder.iterdir()} if folder.exists() else set()


def require_empty(folder: Path, overwrite: bool) -> None:
    if contents_of(folder) and not overwrite:
        raise Fp8Error(f"{folder} is not empty. Choose another -o, or add --overwrite.")


def record_in(folder: Path) -> dict[str, Any]:
    """Empty where there is none that can be read."""
    try:
        return dict(json.loads((folder / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_model(folder: Path, model: Any, plan: Plan, preprocessor: Any | None) -> None:
    """`model` is a transformers or a PEFT model, and `preprocessor` a tokenizer or processor.

    If the model is sharded, the other ranks must be in `help_to_write`.
    """
    if isinstance(model, PreTrainedModel) and is_sharded(model):
        _save_pretrained(model, folder, state_dict={})
        write_gathered(model, folder)
    elif isinstance(model, PreTrainedModel):
        _save_pretrained(model, folder)
    else:
        state = gather_adapters(model) if is_sharded(model) else None
        model.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form, which would replace the user's own
    if preprocessor is not None:
        preprocessor.save_pretrained(folder)
    plan.save(folder / PLAN_FILE)


def help_to_write(model: Any) -> None:
    if is_sharded(model):
        write_gathered(model, None) if isinstance(model, PreTrainedModel) else gather_adapters(model)


@contextlib.contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yields where to write the model. Files in `folder` that belong to no model are left alone."""
    for abandoned in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as temporary:
            staging = Path(temporary)
            try:
                yield staging
                sync(staging)
            except Exception as error:
                if cause := write_failure(error):
                    raise Fp8Error(f"Cannot write the model to {folder}: {cause}. Free some space there.") from error
                raise
            _move_in(staging, folder)
    finally:
        if is_new and not contents_of(folder):
            folder.rmdir()


def sync(path: Path) -> None:
    """Returns once a file, or a folder and the files in it, would outlast a power cut."""
    for each in [*(path.iterdir() if path.is_dir() else ()), path]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
                raise
        finally:
            os.close(descriptor)


def write_failure(error: BaseException) -> str | None:
    """The system's reason, if a write failed. Libraries written in Rust give it as text."""
    if isinstance(error, OSError):
        return error.strerror or first_line(error)
    match = re.search(r"\(os error (\d+)\)", str(error))
    return os.strerror(int(match[1])) if match else None


def _save_pretrained(model: PreTrainedModel, folder: Path, state_dict: dict[str, Any] | None = None) -> None:
    """Some releases of transformers load sampling settings that they then refuse to save, after the whole run."""
    if not model.can_generate():
        model.save_pretrained(folder, state_dict=state_dict)
        return
    settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=state_dict)
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json", use_diff=True)


def _move_in(staging: Path, folder: Path) -> None:
    """Everything is on disk by now; this only renames and removes."""
    written = {path.name for path in staging.iterdir()}
    for name in written:
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        (staging / name).replace(folder / name)
    for pattern in _MODEL_FILES:
        for stale in folder.glob(pattern):
            if stale.name not in written:
                stale.unlink()
