"""Reads CSV and TSV. The header is the first row whose names match a layout, and it decides the separator."""

from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.readers.csv_rows import CsvHeader, CsvRow, as_record, likeliest_header, possible_headers, read_rows
from fp8cli.data.readers.records import Record, column_name
from fp8cli.data.report import DataReport, Note
from fp8cli.data.unused import is_bookkeeping
from fp8cli.errors import Fp8Error

_LONGEST_NAME = 100


def read_csv(path: Path, layouts: LayoutDetector, report: DataReport) -> Iterator[Record]:
    """Yield the rows below a table's header, leaving out blank rows and the headers of files that were joined to it."""
    rows = possible_headers(path)
    header = likeliest_header(rows, layouts)
    if header is None:
        return
    if above := [row for row in rows if row.line < header.line]:
        _require_certain(path, header, above, layouts)
        text = f"this is the header; {len({row.line for row in above})} lines of text above it are not read."
        report.note(f"{path}, line {header.line}", [Note("remark", text)])
    _require_distinct(path, header, layouts)

    def parses(quoted: bool) -> bool:
        try:
            deque(_records(path, header, layouts, quoted), maxlen=0)
        except Fp8Error:
            return False
        return True

    # Spreadsheets quote the cells of a TSV file. Many other programs never do, and a quote is then just text.
    is_raw = header.separator == "\t" and not parses(quoted=True) and parses(quoted=False)
    yield from _records(path, header, layouts, quoted=not is_raw)


def _require_certain(path: Path, header: CsvHeader, above: list[CsvHeader], layouts: LayoutDetector) -> None:
    """Refuse a header that may be a record with a cell such as `text`, under the real header of as many columns."""
    first = next((row for row in above if (row.separator, row.width) == (header.separator, header.width)), None)
    known = [name for name in header.names if layouts.may_use(column_name(name)) or is_bookkeeping(name)]
    if first and header.width > 1 and len(known) < 2:
        names = ", ".join(f"'{name[:40]}'" for name in first.names[:8])
        raise Fp8Error(
            f"{path}: cannot tell whether line {first.line} ({names}) or line {header.line} is the header. If it is "
            f"the first, name your columns, as in --column text={first.names[0][:40]}. If not, delete that line."
        )


def _require_distinct(path: Path, header: CsvHeader, layouts: LayoutDetector) -> None:
    for name, count in Counter(map(column_name, header.names)).items():
        if count > 1 and layouts.may_use(name):
            raise Fp8Error(f"{path}, line {header.line}: {count} columns are called '{name}'. Rename all but one.")


def _records(path: Path, header: CsvHeader, layouts: LayoutDetector, quoted: bool) -> Iterator[Record]:
    is_tsv = header.separator == "\t" or (header.width == 1 and ".tsv" in path.name.lower())
    for row in read_rows(path, header, quoted):
        if _is_another_header(row, header, layouts):
            header = header._replace(line=row.line, names=row.stripped)
            _require_distinct(path, header, layouts)
        elif (
            is_tsv and row.lines[1:] and all(line.count("\t") >= header.width - 1 for line in row.lines if line.strip())
        ):
            raise Fp8Error(
                f"{row.location}: a quote joins {len(row.lines)} lines that could each be a row. If it is a stray one, "
                "remove it. If they are one row, save the table as CSV or JSON Lines."
            )
        else:
            yield as_record(row, header)


def _is_another_header(row: CsvRow, header: CsvHeader, layouts: LayoutDetector) -> bool:
    """Return whether a row is the header of a second file, whose columns may be others, or in another order."""
    if header.width == 1 or max(map(len, row.stripped)) > _LONGEST_NAME:
        return False
    names = set(map(column_name, filter(None, row.stripped)))
    if not (used := sum(map(layouts.may_use, names))):
        return False
    if names == set(map(column_name, filter(None, header.names))):
        return True
    is_known = used > 1 or all(layouts.may_use(name) or is_bookkeeping(name) for name in names)
    return is_known and len(names) > 1 and layouts.recognises(names)
