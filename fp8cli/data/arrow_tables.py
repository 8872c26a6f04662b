"""Reads Parquet files and Hub datasets, whose rows both come from Arrow."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fp8cli.data.layouts import Layouts
from fp8cli.data.records import LARGEST_RECORD, Record, column_name, too_large
from fp8cli.errors import Fp8Error, first_line
from fp8cli.extras import require_extra

_ROWS_AT_ONCE = 64
_READ_BYTES = 2**20  # without a buffer, a whole row group is read at once, and that may be the whole file


def read_parquet(path: Path, layouts: Layouts) -> Iterator[Record]:
    require_extra("pyarrow", "datasets", f"Reading {path}")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            used = [name for name in names if layouts.may_use(column_name(name))]
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=used if layouts.recognises(names) else None)
            yield from _records(str(path), (row for batch in batches for row in batch.to_pylist()))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise Fp8Error(f"Cannot read {path} as Parquet: {first_line(error)}. Check that the file is whole.") from error


def read_hub(spec: str, held_out: bool) -> Iterator[Record]:
    """`spec` is NAME, NAME:SPLIT or NAME:SUBSET:SPLIT. The rows are streamed."""
    require_extra("datasets", "datasets", f"{spec} is no file or folder, and reading it from the Hub")
    import datasets

    name, *rest = spec.split(":", 2)
    wanted = rest[-1:] or (["validation", "test"] if held_out else ["train"])
    try:
        splits = datasets.load_dataset(name, rest[0] if rest[1:] else None, streaming=True)
        split = next((split for split in wanted if split in splits), None)
        if split is None:
            raise Fp8Error(f"{name} has no split '{wanted[0]}', only {', '.join(splits)}. Name one: {name}:SPLIT.")
        yield from _records(f"{name} ({split})", splits[split])
    except Fp8Error:
        raise
    except Exception as error:
        raise Fp8Error(
            f"{spec} is no file or folder, and could not be read from the Hub ({first_line(error)}). "
            "Check the name, which is NAME, NAME:SPLIT or NAME:SUBSET:SPLIT, and your access."
        ) from error


def _records(source: str, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, start=1):
        place = f"{source}, row {number}"
        if _characters(row) > LARGEST_RECORD:
            raise too_large(place)
        # A null is an empty cell.
        yield Record(place, {name: "" if value is None else _without_nulls(value) for name, value in row.items()})


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct the fields of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
