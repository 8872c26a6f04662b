"""Finds the rows in a JSON object that holds a whole table, as pandas and many APIs write one."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.readers.records import Record, column_name
from fp8cli.data.report import DataReport, Note
from fp8cli.errors import Fp8Error


def unwrap_tables(
    path: Path, records: Iterator[Record], layouts: LayoutDetector, report: DataReport
) -> Iterator[Record]:
    """Yield a JSON file's records or, if its only record is a table, that table's rows."""
    start = list(itertools.islice(records, 2))
    rows = _rows_of(start[0], layouts, report) if len(start) == 1 else None
    if rows is None:
        yield from itertools.chain(start, records)
        return
    for number, row in enumerate(rows, start=1):
        yield Record(f"{path}, row {number}", row, start[0].size // len(rows))


def _rows_of(record: Record, layouts: LayoutDetector, report: DataReport) -> list[dict[str, Any]] | None:
    table, values = record.fields, list(record.fields.values())
    has_columns = layouts.recognises(table)
    if _are_all(values, dict) and not has_columns and layouts.recognises(values[0]):  # pandas' orient="index"
        return values
    if _are_all(values, dict) and _is_index(values):  # pandas' default, orient="columns"
        return [{name: column[index] for name, column in table.items()} for index in values[0]]
    if has_columns:
        # Lists of equal length are columns, unless they are one record's messages or tokens.
        used = [column for name, column in table.items() if layouts.may_use(column_name(name))]
        is_by_column = _are_all(values, list) and len(set(map(len, values))) == 1
        if is_by_column and any(isinstance(cell, str | list) for column in used for cell in column):
            return [dict(zip(table, row, strict=True)) for row in zip(*values, strict=True)]
        return None
    names, cells = table.get("columns"), table.get("data")
    if _are_all(names, str) and _are_all(cells, list) and names and cells:  # pandas' orient="split"
        return [dict(zip(names, row, strict=True)) for row in cells] if {*map(len, cells)} == {len(names)} else None
    return _wrapped_rows(record, layouts, report)


def _wrapped_rows(record: Record, layouts: LayoutDetector, report: DataReport) -> list[dict[str, Any]] | None:
    """Return the one list of records in an object such as {"data": [...]}."""
    lists = {name: value for name, value in record.fields.items() if _are_all(value, dict)}
    lists = {name: rows for name, rows in lists.items() if layouts.recognises(rows[0])} or lists
    if len(lists) > 1:
        raise Fp8Error(
            f"{record.location}: this object holds several lists of records ({_quoted(lists)}). "
            "Save each as a file of its own."
        )
    if lists and (others := [name for name in record.fields if name not in lists]):
        text = f"the records are those in {_quoted(lists)}. Not read: {_quoted(others)}."
        report.note(record.location, [Note("remark", text)])
    return next(iter(lists.values()), None)


def _are_all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _is_index(columns: list[dict[str, Any]]) -> bool:
    """Return whether these objects are keyed by row. One record's objects, such as its messages, are not."""
    keys = columns[0].keys()
    is_numbered = all(key.isdecimal() for key in keys)
    return all(x.keys() == keys for x in columns) and (is_numbered or (len(columns) > 1 and "role" not in keys))


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name[:40]}'" for name in itertools.islice(names, 8))
