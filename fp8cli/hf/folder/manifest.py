"""The manifest lists the files that we wrote in a folder. We replace or delete those, and no others."""

import fnmatch
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

from fp8cli.errors import Fp8Error, require_schema
from fp8cli.hf.folder.disk import write_atomically
from fp8cli.hf.folder.run_record import METRICS, RECORD, record_in
from fp8cli.limits import read_json
from fp8cli.plans.plan import PLAN_FILE

MANIFEST, SCHEMA = ".fp8-files.json", 1

# Loaders take any of these for part of the model in a folder. Releases without a manifest wrote them too.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors"),
    *("model.safetensors", "model.safetensors.index.json", "model-[0-9]*-of-[0-9]*.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", PLAN_FILE),
)
# A download or transformers' Trainer leaves these, and an export without a manifest has none.
_SIGNS_OF_OTHER_WRITERS = (".gitattributes", ".cache", "training_args.bin", "pytorch_model.bin")


class Manifest(NamedTuple):
    # Keyed by relative path. A file that is not part of the model has a SHA-256: once edited, it is the user's.
    files: dict[str, str | None]
    staging: str | None = None  # While a new model is being moved in, the subfolder that it comes from.
    stale: tuple[str, ...] = ()  # While a new model is being moved in, the old files that are to go.

    def save(self, folder: Path) -> None:
        content = {"schema": SCHEMA, **{name: value for name, value in self._asdict().items() if value}}
        write_atomically(folder / MANIFEST, json.dumps(content, indent=2) + "\n")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def is_model_file(name: str) -> bool:
    return "/" not in name and matches(name, _MODEL_FILES)


def is_relative(name: str) -> bool:
    """Return whether a path that was read from a file stays within its folder."""
    path = PurePath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def entry_for(folder: Path, name: str) -> str | None:
    """Return a file's value in the manifest: its SHA-256, or None if it stays ours even when edited."""
    is_always_ours = is_model_file(name) or name in (RECORD, METRICS) or name.endswith(".safetensors")
    return None if is_always_ours else sha256_of(folder / name)


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        content = read_json(path)
        require_schema(path, content["schema"], SCHEMA)
        manifest = Manifest(dict(content["files"]), content.get("staging"), tuple(content.get("stale", ())))
        for name in (*manifest.files, *manifest.stale, *filter(None, [manifest.staging])):
            if not is_relative(name):
                raise ValueError(name)
    except (ValueError, KeyError, TypeError) as error:
        raise Fp8Error(f"{path}, the list of fp8's files, is damaged. Delete it, or choose another -o.") from error
    return manifest


def is_under_link(folder: Path, name: str) -> bool:
    """Return whether the file lies in a symlinked subfolder, and so outside the folder."""
    return any((folder / parent).is_symlink() for parent in PurePath(name).parents[:-1])


def written_files(folder: Path) -> dict[str, str | None]:
    """Return the manifest's entries for the files that still exist and that the user has not edited."""
    manifest = read_manifest(folder)
    entries = manifest.files if manifest else dict.fromkeys(_written_without_manifest(folder))
    return {
        name: sha256
        for name, sha256 in entries.items()
        if (folder / name).is_file() and not is_under_link(folder, name)
        if sha256 is None or sha256 == sha256_of(folder / name)
    }


def keep_ownership(folder: Path) -> None:
    """Give a finished run without a manifest one, since its files would no longer be recognized once it runs again."""
    if read_manifest(folder) is None:
        Manifest(written_files(folder)).save(folder)


def _written_without_manifest(folder: Path) -> list[str]:
    """Recognize the output of a release that kept no manifest, by the files that its command always wrote."""
    is_finished_run = record_in(folder).get("status") == "finished"
    has_config = (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()
    if not (is_finished_run or (has_config and (folder / PLAN_FILE).is_file()) or _may_be_export(folder)):
        return []
    model = [path.name for path in folder.iterdir() if is_model_file(path.name)]
    return [*model, RECORD, METRICS] if is_finished_run else model


def _may_be_export(folder: Path) -> bool:
    """Guess whether a folder is an export from before manifests, which was a plain bf16 or FP8 model."""
    config = folder / "config.json"
    if config.is_symlink() or any((folder / name).exists() for name in _SIGNS_OF_OTHER_WRITERS):
        return False
    try:
        return bool(read_json(config)["dtype"] == "bfloat16") and any(folder.glob("model*.safetensors"))
    except (OSError, ValueError, KeyError, TypeError, Fp8Error):
        return False
