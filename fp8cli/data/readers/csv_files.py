"""Reads CSV and TSV. The header is the first row whose names match a layout, and it decides the separator."""

import csv
import itertools
import logging
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fp8cli.data.layouts import LayoutDetector
from fp8cli.data.readers.records import Record, column_name, past_limit, too_large
from fp8cli.data.readers.text_files import PIECE, open_text
from fp8cli.errors import Fp8Error
from fp8cli.limits import LARGEST_RECORD, MOST_VALUES, TOO_MANY_VALUES

log = logging.getLogger(__name__)

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ud800"  # The separator of a one-column table. No decoded text contains it.
_LINES_SEARCHED = 20


class _Header(NamedTuple):
    line: int
    names: list[str]
    separator: str
    is_spaced: bool  # whether a space follows each separator

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def read_csv(path: Path, layouts: LayoutDetector) -> Iterator[Record]:
    """Yield the rows below a table's header, leaving out blank rows and repeats of the header."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    header = _find_header(path, layouts)
    if header is None:
        return
    for name, count in Counter(map(column_name, header.names)).items():
        if count > 1 and layouts.may_use(name):
            raise Fp8Error(f"{path}, line {header.line}: {count} columns are called '{name}'. Rename all but one.")
    # Spreadsheets quote the cells of a TSV file. Many other programs never do, and a quote is then just text.
    is_raw = header.separator == "\t" and not _parses(path, header, True) and _parses(path, header, False)
    yield from _records(path, header, quoted=not is_raw)


def _find_header(path: Path, layouts: LayoutDetector) -> _Header | None:
    with open_text(path) as file:
        lines = [line[:PIECE] for line in itertools.islice(file.lines(), _LINES_SEARCHED)]
    rows = [
        _as_header(number, line, separator)
        for number, line in enumerate(lines, start=1)
        for separator in _SEPARATORS
        if line.strip()
    ]
    known = [row for row in rows if layouts.recognises(row.names)]
    if not known:
        # The widest row is the likeliest header. Its first record then raises the error that lists the columns.
        return max(rows, key=lambda row: row.width, default=None)
    # A row of one cell, such as "Text", may be a title, so a wider match is preferred.
    header = next((row for row in known if row.width > 1), known[0]) if known[0].width == 1 else known[0]
    if above := sum(bool(line.strip()) for line in lines[: header.line - 1]):
        log.info("%s: the header is on line %d; %d lines of text above it are not read.", path, header.line, above)
    return header


def _as_header(number: int, line: str, separator: str) -> _Header:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
    is_spaced = line.count(f"{separator} ") >= len(cells) - 1 > 0
    return _Header(number, [cell.strip() for cell in cells], separator if cells[1:] else _NO_SEPARATOR, is_spaced)


def _parses(path: Path, header: _Header, quoted: bool) -> bool:
    try:
        deque(_records(path, header, quoted), maxlen=0)
    except Fp8Error:
        return False
    return True


def _records(path: Path, header: _Header, quoted: bool) -> Iterator[Record]:
    names = header.names
    needed = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for location, cells in _rows(path, header, quoted):
        stripped = [cell.strip("\ufeff").strip() for cell in cells]
        if not any(stripped) or (stripped == names and header.width > 1):  # Joined files repeat the header.
            continue
        if len(cells) < needed or any(stripped[len(names) :]):
            raise Fp8Error(
                f"{location}: this row has {len(cells)} cells, and the header on line {header.line} has {len(names)}. "
                "Put quotes around cells that hold the separator or a line break."
            )
        yield Record(location, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _rows(path: Path, header: _Header, quoted: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's location and cells. A row can span lines, so its limits are checked as they are read."""
    location, size, separators = "", 0, 0

    def counted(lines: Iterator[str]) -> Iterator[str]:
        nonlocal size, separators
        for line in lines:
            size += len(line)
            if size > LARGEST_RECORD:
                raise too_large(location)
            separators += line.count(header.separator)
            if separators > MOST_VALUES:
                raise past_limit(location, TOO_MANY_VALUES)
            yield line

    with open_text(path) as file:
        reader = csv.reader(
            counted(itertools.islice(file.lines(), header.line, None)),
            delimiter=header.separator,
            skipinitialspace=header.is_spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            location, size, separators = f"{path}, line {header.line + reader.line_num + 1}", 0, 0
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise Fp8Error(
                    f"{location}: a quote is left open, or stands alone inside a quoted cell. "
                    'Put quotes around the whole cell, and write each quote inside it as "".'
                ) from error
            if cells is None:
                return
            yield location, cells
