"""Writes a Hugging Face folder, so that a failure leaves what was there before."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from fp8cli.errors import Fp8Error
from fp8cli.planning.plan import PLAN_FILE, Plan

# An earlier model's files, which loaders would mix with the new one's or prefer to them.
_MODEL_FILES = (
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
    "run.json",
    "metrics.jsonl",
)


def contents_of(folder: Path) -> set[str]:
    if folder.exists() and not folder.is_dir():
        raise Fp8Error(f"{folder} is a file. Give -o a folder.")
    return {path.name for path in folder.iterdir()} if folder.exists() else set()


def save_model(
    folder: Path, model: PreTrainedModel, plan: Plan, preprocessor: Any | None, extra_files: Iterable[Path] = ()
) -> None:
    """`preprocessor` is a tokenizer or processor. Files in `folder` that belong to no model are left alone."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        staging = Path(temporary)
        model.save_pretrained(staging)
        if preprocessor is not None:
            preprocessor.save_pretrained(staging)
        plan.save(staging / PLAN_FILE)
        for path in extra_files:
            shutil.copy(path, staging)

        # Everything is on disk by now; the rest only renames and removes.
        written = {path.name for path in staging.iterdir()}
        for name in written:
            if (folder / name).is_dir():
                shutil.rmtree(folder / name)
            (staging / name).replace(folder / name)
        for pattern in _MODEL_FILES:
            for stale in folder.glob(pattern):
                if stale.name not in written:
                    stale.unlink()
