"""A whole export: from a folder to another that serves without this package."""

import json
import logging
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from fp8cli.checkpoints.saving import replacing_model, require_empty
from fp8cli.errors import UsageError, suggest
from fp8cli.export.formats import FORMATS
from fp8cli.export.selection import Selection, select
from fp8cli.export.shards import Readback, ShardWriter
from fp8cli.export.source import Source

log = logging.getLogger(__name__)

_TOKENIZER_FILES = (
    *("tokenizer*", "*.model", "*.spm", "*.tiktoken", "vocab*", "merges.txt", "bpe.codes"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*"),
)
_OTHER_FILES = ("generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*")


class Exported(NamedTuple):
    base: str | None  # that an adapter was merged into
    float8_layers: int
    float8_share: float  # of the weights
    bytes: int
    readback: Readback


def export(
    location: str, output: Path, name: str, *, base: str | None, overwrite: bool, trust_remote_code: bool
) -> Exported:
    if name not in FORMATS:
        raise UsageError(f"--format cannot be '{name}'. {suggest(name, FORMATS)}")
    _require_another_folder(output, location)
    require_empty(output, overwrite)
    source, format = Source(location, base, trust_remote_code), FORMATS[name]
    _require_another_folder(output, source.base)
    selection = select(source, name, format) if format else Selection(set(), [], [])
    for remark in selection.remarks:
        log.warning("%s", remark)
    quantization = format.describe(selection.left) if format else {}

    writer = ShardWriter(source, format, selection.keys)
    with replacing_model(output) as staging:
        writer.write(staging, quantization, lambda *counts: log.info("Wrote and read back shard %d of %d.", *counts))
        config = _config(source, quantization)
        (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        _copy_companions(source, staging)
    sizes = {key: math.prod(shape) for key, shape in source.shapes.items()}
    share = sum(sizes[key] for key in selection.keys) / sum(sizes.values())
    merged_into = source.base if source.adapter else None
    return Exported(merged_into, len(selection.keys), share, writer.bytes_written, writer.readback)


def _require_another_folder(output: Path, source: str) -> None:
    if output.resolve() == Path(source).resolve():
        raise UsageError(f"The export would replace {source}, which it is made from. Choose another -o.")


def _config(source: Source, quantization: dict[str, Any]) -> dict[str, Any]:
    """The source's own file, so that servers with an older transformers read it as they did."""
    config = json.loads(Path(cached_file(source.base, "config.json") or "").read_bytes()) | source.config_changes
    for part in (config, *(value for value in config.values() if isinstance(value, dict) and "model_type" in value)):
        part.pop("quantization_config", None)
        part.update({name: "bfloat16" for name in ("dtype", "torch_dtype") if name in part})
    if "id2label" in source.config_changes:
        config = {name: value for name, value in config.items() if name not in ("num_labels", "_num_labels")}
    return config | {"dtype": "bfloat16"} | ({"quantization_config": quantization} if quantization else {})


def _copy_companions(source: Source, staging: Path) -> None:
    """The tokenizer is the adapter's where it has one, as its chat template may differ."""
    patterns = (*_TOKENIZER_FILES, *_OTHER_FILES, "*.py")
    base = Path(source.base)
    if not base.is_dir():
        base = Path(snapshot_download(source.base, allow_patterns=list(patterns)))
    has_own = source.adapter and (source.adapter.folder / "tokenizer_config.json").is_file()
    folders = dict.fromkeys(_OTHER_FILES, base)
    folders |= dict.fromkeys(_TOKENIZER_FILES, source.adapter.folder if source.adapter and has_own else base)
    if any(b"auto_map" in path.read_bytes() for path in base.glob("*config.json")):
        folders["*.py"] = base
    for pattern, folder in folders.items():
        for path in filter(Path.is_file, folder.glob(pattern)):
            copy = staging / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
