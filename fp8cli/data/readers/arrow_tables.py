"""Reads Parquet files and Hub datasets, whose rows both come from Arrow."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import dataset_info

from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.readers.records import Record, column_name, past_limit, too_compressed, too_large
from fp8cli.errors import Fp8Error, first_line, require_extra
from fp8cli.limits import DEEPEST_NESTING, LARGEST_RECORD, MB, MOST_VALUES, TOO_DEEP, TOO_MANY_VALUES, expands_too_far

_ROWS_AT_ONCE = 64
_LARGEST_AT_ONCE = 4 * MB  # bytes that a row may have when many are read at once
_REPETITIVE_RATIO = 20  # Ordinary text does not compress by this factor.
_VALUE_BYTES = 8
_READ_BYTES = 2**20  # Without a buffer, Arrow reads a whole row group at once, and that may be the whole file.


def read_parquet(path: Path, layouts: LayoutDetector, skips_unused: bool = False) -> Iterator[Record]:
    """Yield the rows of a Parquet file. With `skips_unused`, columns that no layout uses are not even counted."""
    require_extra("pyarrow", "datasets", f"Reading {path}")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            used = [name for name in names if layouts.may_use(column_name(name))]
            columns = used if skips_unused else names
            batches = file.iter_batches(_rows_at_once(path, file.metadata, columns), columns=columns)
            yield from _records(str(path), (row for batch in batches for row in _rows(batch, used)))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise Fp8Error(f"Cannot read {path} as Parquet: {first_line(error)}. Check that the file is whole.") from error


def _rows(batch: Any, used: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a batch's rows. An unused list, object or blob, such as an embedding, is only told from an empty one."""
    import pyarrow.compute
    from pyarrow import types

    def values(name: str, column: Any) -> list[Any]:
        kind = column.type
        is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        if name in used or not (types.is_nested(kind) or types.is_binary(kind) or types.is_large_binary(kind)):
            return list(column.to_pylist())
        is_filled = pyarrow.compute.list_value_length(column) if is_list else column.is_valid()
        return ["..." if filled else None for filled in is_filled.to_pylist()]

    columns = map(values, batch.schema.names, batch.columns)
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True))


def _rows_at_once(path: Path, metadata: Any, columns: list[str]) -> int:
    """Return how many rows to read at a time, and refuse a file whose footer shows that it is past a limit.

    Only the footer can tell in time, since Arrow inflates a whole page before a row can be measured.
    """
    rows, prefixes = _ROWS_AT_ONCE, tuple(f"{name}." for name in columns)
    used = [at for at in range(metadata.num_columns) if f"{metadata.schema.column(at).path}.".startswith(prefixes)]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, used):
            location = f"{path}, column '{chunk.path_in_schema[:40]}'"
            if chunk.num_values > MOST_VALUES * max(group.num_rows, 1):
                raise past_limit(location, TOO_MANY_VALUES)
            # The stated size leaves out the items of a list that run-length encoding has folded.
            expanded = chunk.total_uncompressed_size + _VALUE_BYTES * (chunk.num_values - group.num_rows)
            if expands_too_far(chunk.total_compressed_size, expanded):
                raise too_compressed(location, "write it with smaller row groups")
            # A dictionary holds a long cell once, however many rows have it.
            if expanded > max(_LARGEST_AT_ONCE, _REPETITIVE_RATIO * chunk.total_compressed_size):
                rows = 1
    return rows


def read_hub(spec: str, held_out: bool) -> Iterator[Record]:
    """Stream the rows of a Hub dataset. `spec` is NAME, NAME:SPLIT or NAME:SUBSET:SPLIT."""
    require_extra("datasets", "datasets", f"{spec} is no file or folder, and reading it from the Hub")
    import datasets

    name, *rest = spec.split(":", 2)
    wanted = rest[-1:] or (["validation", "test"] if held_out else ["train"])
    try:
        splits = datasets.load_dataset(name, rest[0] if rest[1:] else None, streaming=True)
        split = next((split for split in wanted if split in splits), None)
        if split is None:
            raise Fp8Error(f"{name} has no split '{wanted[0]}', only {', '.join(splits)}. Name one: {name}:SPLIT.")
        yield from _records(f"{name} ({split})", splits[split].decode(False))  # Images stay bytes.
    except Fp8Error:
        raise
    except Exception as error:
        raise Fp8Error(
            f"{spec} is no file or folder, and could not be read from the Hub ({first_line(error)}). "
            "Check the name, which is NAME, NAME:SPLIT or NAME:SUBSET:SPLIT, and your access."
        ) from error


def hub_revision(spec: str) -> str | None:
    """Return the commit that a Hub dataset is at, or None if the Hub does not say."""
    try:
        return dataset_info(spec.partition(":")[0]).sha
    except Exception:  # Reading the dataset explains what is wrong.
        return None


def _records(source: str, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, start=1):
        location = f"{source}, row {number}"
        size = _checked_size(location, row)
        # A null is an empty cell.
        yield Record(location, {name: "" if x is None else _without_nulls(x) for name, x in row.items()}, size)


def _checked_size(location: str, row: dict[str, Any]) -> int:
    """Return about how many characters a row has, and refuse one that is past a limit."""
    level, values, characters = list(row.values()), 0, 0
    for _ in range(DEEPEST_NESTING):
        values += len(level)
        if values > MOST_VALUES:
            raise past_limit(location, TOO_MANY_VALUES)
        characters += sum(len(value) for value in level if isinstance(value, str))
        if characters > LARGEST_RECORD:
            raise too_large(location)
        nested = [
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        ]
        if not nested:
            return characters + values
        level = list(itertools.chain.from_iterable(nested))
    raise past_limit(location, TOO_DEEP)


def _without_nulls(value: Any) -> Any:
    """Drop the null fields of structs. Arrow adds one for each field that another struct in the column has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
