"""A whole export: from a folder to another that serves without this package."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

from fp8cli.errors import UsageError, suggest
from fp8cli.export.aux_files import exported_companions
from fp8cli.export.base_check import require_same_base
from fp8cli.export.formats import FORMATS
from fp8cli.export.selection import Selection, select
from fp8cli.export.shards import Readback, ShardWriter
from fp8cli.export.source import Source
from fp8cli.hf.aux_files import write_companions
from fp8cli.hf.folder.replacing import replacing_model, require_empty, require_replaceable, writing_to

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    base: str | None  # that an adapter was merged into
    float8_layers: int
    float8_share: float  # of the weights
    bytes: int
    readback: Readback


def export(
    location: str,
    output: Path,
    name: str,
    *,
    base: str | None,
    allow_different_base: bool,
    overwrite: bool,
    trust_remote_code: bool,
) -> Exported:
    if name not in FORMATS:
        raise UsageError(f"--format cannot be '{name}'. {suggest(name, FORMATS)}")
    _require_another_folder(output, location)
    with writing_to(output):
        require_empty(output, overwrite)
        source = Source(location, base, trust_remote_code)
        _require_another_folder(output, source.base)
        require_same_base(source, only_warn=allow_different_base)
        return _write(source, output, name)


def _write(source: Source, output: Path, name: str) -> Exported:
    format = FORMATS[name]
    selection = select(source, name, format) if format else Selection(set(), [], [])
    for remark in selection.remarks:
        log.warning("%s", remark)
    quantization = format.describe(selection.left) if format else {}

    writer, companions = ShardWriter(source, format, selection.keys), exported_companions(source, quantization)
    require_replaceable(output, {**companions, **dict.fromkeys(writer.file_names)})
    with replacing_model(output) as staging:
        writer.write(staging, quantization, lambda *counts: log.info("Wrote and read back shard %d of %d.", *counts))
        write_companions(staging, companions)
    sizes = {key: math.prod(shape) for key, shape in source.shapes.items()}
    share = sum(sizes[key] for key in selection.keys) / sum(sizes.values())
    merged_into = source.base if source.adapter else None
    return Exported(merged_into, len(selection.keys), share, writer.bytes_written, writer.readback)


def _require_another_folder(output: Path, source: str) -> None:
    if output.resolve() == Path(source).resolve():
        raise UsageError(f"The export would replace {source}, which it is made from. Choose another -o.")
