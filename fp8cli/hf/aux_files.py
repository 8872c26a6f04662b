"""Carries a model's auxiliary files (config, tokenizer, licence and so on) over to a new folder, as bytes."""

import itertools
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_tree
from transformers.utils import cached_file

from fp8cli.errors import Fp8Error, first_and_count, first_line
from fp8cli.hf.folder.disk import LOCK_FILE
from fp8cli.hf.folder.manifest import MANIFEST, matches
from fp8cli.hf.folder.run_record import METRICS, RECORD, REPLACEMENT, data_paths, logs_of, record_in
from fp8cli.hf.weights.reader import Weights
from fp8cli.plans.plan import PLAN_FILE
from fp8cli.settings import subset, without

log = logging.getLogger(__name__)

# Contents by relative path. Files are read up front, as the source may be gone when a run ends. Above
# `_MOST_BYTES_HELD` in total, the largest stay on disk and only their paths are held.
AuxFiles = dict[str, bytes | Path]
_MOST_BYTES_HELD = 256 * 2**20

# These folders and files belong to one training run, and not to the model.
_RUN_FOLDERS = (".*", "__pycache__", "checkpoints", "checkpoint-[0-9]*", REPLACEMENT, "runs", "tensorboard", "wandb")
_RUN_FILES = (RECORD, METRICS, PLAN_FILE, "adapter_config.json", "adapter_model.*")
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".npz")
# These hold the same model for another runtime. They would keep the old weights, and some servers prefer them.
_OTHER_FORMATS = (
    *("consolidated*", "openvino_model*", "*.gguf", "*.llamafile", "*.onnx", "*.onnx[._]data*", "*.h5", "*.msgpack"),
    *("*.ot", "*.tflite", "*.mlmodel", "*.nemo", "*.ckpt*"),
)
_OTHER_VARIANTS = ("model.*", "model-*", "pytorch_model*")
# A folder's other tensor files count as a copy of the model if they reach this share of its size, as 4-bit ones would.
_SHARE_OF_A_COPY = 0.2
# Servers read these beside config.json's quantization_config.
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json")
_TOKENIZER_CONFIG = "tokenizer_config.json"
# These would override, or add to, the settings of an adapter's own tokenizer.
_TOKENIZER_SETTINGS = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)
_OF_THE_TEXT_MODEL = ("pad_token_id", "vocab_size", "tie_word_embeddings")
_FILES_WITH_TEMPLATES = ("tokenizer_config.json", "processor_config.json", "chat_template.json")


def read_aux_files(weights: Weights, leave_out: Collection[Path] = (), model_bytes: int = 0) -> AuxFiles:
    """Read the files beside these weights.

    `leave_out` has files and subfolders to skip, such as the training data. `model_bytes` is the size of the whole
    model, if the weights are only an adapter's.
    """
    folder = Path(weights.model) if Path(weights.model).is_dir() else _fetch_snapshot(weights)
    inputs = record_in(folder).get("paths", {})  # If the folder is a run's, its data may lie there too.
    leave_out = [*leave_out, *(Path(x) for name in ("data", "eval_data") for x in data_paths(inputs.get(name)))]
    leave_out += [folder / name for name in logs_of(record_in(folder))]
    paths = _files_in(folder, {path.resolve() for path in leave_out})
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    carried, copies = _split_off_copies(sizes, weights, model_bytes or weights.nbytes)
    if copies:
        log.warning("Leaving out %s of %s, as other copies of the weights.", first_and_count(copies), weights.model)
    carried.sort(key=sizes.__getitem__)
    totals = zip(carried, itertools.accumulate(sizes[name] for name in carried), strict=True)
    return {name: paths[name].read_bytes() if total <= _MOST_BYTES_HELD else paths[name] for name, total in totals}


def with_adapters_files(base: AuxFiles, adapter: AuxFiles) -> AuxFiles:
    """Lay an adapter's files over its base's, since it may have its own chat template or tokens."""
    adapter.pop("config.json", None)
    card = adapter.get("README.md")
    if isinstance(card, bytes) and b"library_name: peft" in card:  # It describes an adapter, and not a merged model.
        del adapter["README.md"]
    if _TOKENIZER_CONFIG not in adapter:
        return base | adapter
    # An adapter's folder has to name its tokenizer's class, which the export's config.json makes needless again.
    own, bases = (parse_json(files, _TOKENIZER_CONFIG) | {"tokenizer_class": None} for files in (adapter, base))
    if own == bases:
        del adapter[_TOKENIZER_CONFIG]
    return {name: content for name, content in base.items() if not matches(name, _TOKENIZER_SETTINGS)} | adapter


def write_aux_files(folder: Path, files: AuxFiles) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, folder / name)
        else:
            (folder / name).write_bytes(content)


def parse_json(files: AuxFiles, name: str) -> dict[str, Any]:
    """Return the JSON object in one of the files, or an empty dict if there is no such file."""
    content = files.get(name, b"{}")
    try:
        return dict(json.loads(content.read_bytes() if isinstance(content, Path) else content))
    except (ValueError, TypeError, RecursionError) as error:
        raise Fp8Error(f"The model's {name} is broken ({first_line(error)}). Fix it, or fetch it again.") from error


def edit_json(files: AuxFiles, name: str, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Change a JSON file. If the edit changes no value, the file keeps its bytes."""
    text = json.dumps(edit(parse_json(files, name)), indent=2)
    if json.loads(text) != parse_json(files, name):
        files[name] = f"{text}\n".encode()


def edit_config(files: AuxFiles, changes: Mapping[str, Any]) -> None:
    """Apply changes, such as a new head's, to config.json. Drop its quantization, as weights are read dequantized."""

    def edit(config: dict[str, Any]) -> dict[str, Any]:
        for part in config_parts(config):
            if part.get("quantization_config"):
                del part["quantization_config"]
        if "id2label" in changes:
            config = {name: value for name, value in config.items() if name not in ("num_labels", "_num_labels")}
        if isinstance(config.get("text_config"), dict):
            config["text_config"] |= subset(changes, _OF_THE_TEXT_MODEL)
            return config | without(changes, *{"vocab_size"} - config.keys())
        return config | dict(changes)

    edit_json(files, "config.json", edit)


def config_parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the config and its sub-configs, such as those of a vision tower and a text model."""
    towers = (x for name, x in config.items() if isinstance(x, dict) and ("model_type" in x or name == "text_config"))
    return [config, *towers]


def replace_tokenizer(files: AuxFiles, saved: Mapping[str, bytes]) -> None:
    """Take the files of a tokenizer that was saved anew, and keep the chat template that saving drops from them."""
    template = subset(parse_json(files, _TOKENIZER_CONFIG), ["chat_template"])
    files.pop("added_tokens.json", None)
    files |= saved
    edit_json(files, _TOKENIZER_CONFIG, lambda config: config | template)


def set_chat_template(files: AuxFiles, template: str | Mapping[str, str]) -> None:
    """Replace the template, or the named ones, in every file that a tokenizer, a processor or a server may read."""
    for name in [name for name in files if name.startswith("additional_chat_templates/")]:
        del files[name]
    named = {"default": template} if isinstance(template, str) else dict(template)
    default = named.pop("default", None) or next(iter(named.values()))
    files["chat_template.jinja"] = default.encode()
    files |= {f"additional_chat_templates/{Path(name).name}.jinja": text.encode() for name, text in named.items()}
    for name in _FILES_WITH_TEMPLATES:
        edit_json(files, name, lambda old: old | {"chat_template": default} if old.get("chat_template") else old)


def _files_in(folder: Path, leave_out: Collection[Path]) -> dict[str, Path]:
    """Return every regular file by relative path, skipping subfolders that a run or another fp8 command wrote."""
    found: dict[str, Path] = {}
    for parent, subfolders, names in os.walk(folder):
        here = Path(parent)
        subfolders[:] = [
            name
            for name in subfolders
            if not matches(name, _RUN_FOLDERS) and (here / name).resolve() not in leave_out
            if not any((here / name / mark).exists() for mark in (MANIFEST, LOCK_FILE, RECORD, PLAN_FILE))
        ]
        paths = [path for name in names if (path := here / name).is_file() and path.resolve() not in leave_out]
        found |= {path.relative_to(folder).as_posix(): path for path in paths}
    return dict(sorted(found.items()))


def _split_off_copies(sizes: Mapping[str, int], weights: Weights, model_bytes: int) -> tuple[list[str], list[str]]:
    """Return the names of the files to carry over, and of those that are other copies of the weights."""
    skipped = (*_RUN_FILES, *(_QUANTIZATION_FILES if weights.scales else ()))
    paths = [
        path
        for path in map(PurePosixPath, sorted(sizes.keys() - {*weights.files, *weights.indexes}))
        if not matches(str(path), skipped) and not any(matches(part, _RUN_FOLDERS) for part in path.parts[:-1])
        if path.name == ".gitattributes" or not path.name.startswith(".")
    ]
    tensor_files = [path for path in paths if path.suffix in _TENSOR_SUFFIXES or path.name.endswith(".index.json")]
    copies = {path for path in paths if matches(path.name, _OTHER_FORMATS)}
    copies |= {path for path in tensor_files if matches(str(path), _OTHER_VARIANTS) and len(path.parts) == 1}
    by_folder: Counter[PurePosixPath] = Counter()
    for path in set(tensor_files) - copies:
        by_folder[path.parent] += sizes[str(path)]
    copies |= {path for path in tensor_files if by_folder[path.parent] >= _SHARE_OF_A_COPY * model_bytes}
    return [str(path) for path in paths if path not in copies], sorted(map(str, copies))


def _fetch_snapshot(weights: Weights) -> Path:
    """Download a Hub model's auxiliary files, and return its folder in the cache. Offline, use what is cached."""
    snapshot = Path(cached_file(weights.model, "config.json") or "").parent
    try:
        entries = list_repo_tree(weights.model, revision=snapshot.name, recursive=True)
        sizes = {entry.path: size for entry in entries if (size := getattr(entry, "size", None)) is not None}
        for name in _split_off_copies(sizes, weights, weights.nbytes)[0]:
            hf_hub_download(weights.model, name, revision=snapshot.name)
    except Exception as error:
        log.warning(
            "Only the cached files of %s are carried over, which may lack its licence. The Hub gave no others: %s.",
            *(weights.model, first_line(error)),
        )
    return snapshot
