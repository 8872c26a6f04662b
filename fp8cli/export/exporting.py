"""Implements `fp8 export`: turns a model or an adapter into a folder that serves without this package."""

import contextlib
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp8cli.errors import UsageError, suggest
from fp8cli.export.formats import FORMATS
from fp8cli.export.selection import Selection, select
from fp8cli.export.shards import Readback, ShardWriter
from fp8cli.export.source import ExportSource
from fp8cli.hf.aux_files import (
    AuxFiles,
    config_parts,
    edit_config,
    edit_json,
    read_aux_files,
    with_adapters_files,
    write_aux_files,
)
from fp8cli.hf.folder.metrics_file import read_metrics
from fp8cli.hf.folder.replacing import replacing_model, require_empty, require_replaceable, scratch_folder, writing_to
from fp8cli.hf.folder.run_record import METRICS, record_in
from fp8cli.hf.model_card import CARD, card_files, set_base_card_aside
from fp8cli.hf.weights.fingerprints import (
    BASE_CHECKSUMS,
    is_conclusive,
    refuse_other_base,
    stored_fingerprint,
    tensor_checksums,
)

log = logging.getLogger(__name__)
_DTYPE_KEYS = ("dtype", "torch_dtype")


class Exported(NamedTuple):
    base: str | None  # the model that an adapter was merged into
    float8_layers: int
    float8_share: float  # of the weights
    bytes: int
    readback: Readback


class ExportOptions(NamedTuple):
    format: str
    base: str | None
    any_base: bool  # --allow-different-base
    overwrite: bool
    trusted: bool  # --trust-remote-code


def export(
    location: str, output: Path, options: ExportOptions, unpack: Callable[[Path], None] | None = None
) -> Exported:
    """Export the model or adapter in `location`. For a checkpoint, `unpack` first writes one to a given folder."""
    if options.format not in FORMATS:
        raise UsageError(f"--format cannot be '{options.format}'. {suggest(options.format, FORMATS)}")
    _require_another_folder(output, location)
    with writing_to(output), contextlib.ExitStack() as stack:
        require_empty(output, options.overwrite)
        if unpack:
            unpack(folder := stack.enter_context(scratch_folder(output)))
            location, options = str(folder), options._replace(base=None)
        source = ExportSource(location, options.base, options.trusted)
        _require_another_folder(output, source.base)
        require_same_base(source, only_warn=options.any_base)
        return _write(source, output, options.format)


def _write(source: ExportSource, output: Path, name: str) -> Exported:
    format = FORMATS[name]
    selection = select(source, name, format) if format else Selection(set(), [], [])
    for remark in selection.remarks:
        log.warning("%s", remark)
    quantization = format.describe(selection.ignored) if format else {}

    writer, aux_files = ShardWriter(source, format, selection.keys), _aux_files(source, quantization)
    require_replaceable(output, {**aux_files, **dict.fromkeys(writer.file_names)})
    with replacing_model(output) as staging:
        writer.write(staging, quantization)
        write_aux_files(staging, aux_files)
    sizes = {key: math.prod(shape) for key, shape in source.shapes.items()}
    share = sum(sizes[key] for key in selection.keys) / sum(sizes.values())
    merged_into = source.base if source.adapter else None
    return Exported(merged_into, len(selection.keys), share, writer.bytes_written, writer.readback)


def _require_another_folder(output: Path, source: str) -> None:
    if output.resolve() == Path(source).resolve():
        raise UsageError(f"The export would replace {source}, which it is made from. Choose another -o.")


def require_same_base(source: ExportSource, only_warn: bool) -> None:
    if not source.adapter:
        return
    record = record_in(source.adapter.folder)
    if BASE_CHECKSUMS in source.adapter.metadata:
        difference = source.adapter.difference(tensor_checksums(source.weights, source.meta_model.base_model_prefix))
    elif "model_fingerprint" in record:  # An adapter from a release that recorded no checksums.
        is_same = stored_fingerprint(source.meta_model, source.weights) == record["model_fingerprint"]
        difference = None if is_same else "the fingerprint in its run.json differs"
        only_warn |= not is_conclusive(record)
    else:
        log.info("The adapter does not record its base's weights, so %s cannot be checked against them.", source.base)
        return
    if not difference:
        return
    problem = f"{source.base} does not match the model that {source.adapter.folder} was trained on: {difference}"
    refuse_other_base(problem, only_warn)


def _aux_files(source: ExportSource, quantization: dict[str, Any]) -> AuxFiles:
    """Return the export's auxiliary files: the base model's, with an adapter's laid over them."""
    files = read_aux_files(source.weights)
    if source.adapter:
        folder, own = source.adapter.folder, read_aux_files(source.adapter.weights, model_bytes=source.weights.nbytes)
        files = with_adapters_files(files, own)
        if (record := record_in(folder)) and CARD not in own:
            set_base_card_aside(files)
            files |= card_files(record, read_metrics(folder / METRICS), files, is_merged=True)

    def describe_weights(config: dict[str, Any]) -> dict[str, Any]:
        if source.weights.main_dtype == torch.bfloat16 and not quantization:
            return config  # No tensor changes its dtype.
        for part in config_parts(config):
            part.update({name: "bfloat16" for name in _DTYPE_KEYS if part.get(name)})
        if not any(config.get(name) for name in _DTYPE_KEYS):
            config["dtype"] = "bfloat16"
        return config | ({"quantization_config": quantization} if quantization else {})

    edit_config(files, source.config_changes)
    edit_json(files, "config.json", describe_weights)
    return files
