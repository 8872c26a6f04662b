"""Splits a CSV or TSV file into rows of cells, and lists the lines that could be its header."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.readers.records import Record, past_limit, too_large
from fp8cli.data.readers.text_files import PIECE, open_text
from fp8cli.errors import Fp8Error
from fp8cli.limits import LARGEST_RECORD, MOST_VALUES, TOO_MANY_VALUES

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ud800"  # The separator of a one-column table. No decoded text contains it.
_LINES_SEARCHED = 20


class CsvHeader(NamedTuple):
    line: int
    names: list[str]
    separator: str
    is_spaced: bool  # whether a space follows each separator

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


class CsvRow(NamedTuple):
    location: str
    line: int
    cells: list[str]
    stripped: list[str]  # the cells without spaces around them
    lines: list[str]  # as the file has them; a quoted cell may span several


def possible_headers(path: Path) -> list[CsvHeader]:
    """Return each of the first lines that are not blank, split at each separator."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    with open_text(path) as file:
        lines = [line[:PIECE] for line in itertools.islice(file.lines(), _LINES_SEARCHED)]
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    return [_as_header(number, line, separator) for number, line in numbered for separator in _SEPARATORS]


def likeliest_header(rows: list[CsvHeader], layouts: LayoutDetector) -> CsvHeader | None:
    """Return the first row whose names match a layout."""
    known = [row for row in rows if layouts.recognises(row.names)]
    if not known:
        # The widest row is the likeliest header. Its first record then raises the error that lists the columns.
        return max(rows, key=lambda row: row.width, default=None)
    # A row of one cell, such as "Text", may be a title, so a wider match is preferred.
    return next((row for row in known if row.width > 1), known[0])


def _as_header(number: int, line: str, separator: str) -> CsvHeader:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
    is_spaced = line.count(f"{separator} ") >= len(cells) - 1 > 0
    return CsvHeader(number, [cell.strip() for cell in cells], separator if cells[1:] else _NO_SEPARATOR, is_spaced)


def as_record(row: CsvRow, header: CsvHeader) -> Record:
    """Name a row's cells. Those under an empty header get the names that pandas gives them."""
    names = header.names
    if any(names[len(row.cells) :]) or any(row.stripped[len(names) :]):
        raise Fp8Error(
            f"{row.location}: this row has {len(row.cells)} cells, and the header on line {header.line} has "
            f"{len(names)}. Put quotes around cells that hold the separator or a line break."
        )
    named = enumerate(zip(names, row.cells, strict=False))
    fields = {name or f"Unnamed: {at}": cell for at, (name, cell) in named if name or cell}
    return Record(row.location, fields, sum(map(len, row.lines)))


def read_rows(path: Path, header: CsvHeader, quoted: bool) -> Iterator[CsvRow]:
    """Yield the rows below the header that are not blank. A row's limits are checked as its lines are read."""
    location, size, separators, lines = "", 0, 0, list[str]()

    def counted(unread: Iterator[str]) -> Iterator[str]:
        nonlocal size, separators
        for line in unread:
            size += len(line)
            if size > LARGEST_RECORD:
                raise too_large(location)
            separators += line.count(header.separator)
            if separators > MOST_VALUES or len(lines) > MOST_VALUES:
                raise past_limit(location, TOO_MANY_VALUES)
            lines.append(line)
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
            number = header.line + reader.line_num + 1
            location, size, separators, lines = f"{path}, line {number}", 0, 0, []
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise Fp8Error(
                    f"{location}: a quote is left open, or stands alone inside a quoted cell. "
                    'Put quotes around the whole cell, and write each quote inside it as "".'
                ) from error
            if cells is None:
                return
            if any(stripped := [cell.strip("\ufeff").strip() for cell in cells]):
                yield CsvRow(location, number, cells, stripped, lines)
