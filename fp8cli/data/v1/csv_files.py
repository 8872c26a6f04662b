"""Reads CSV as format 1 did: under the first line that looks like a header, and in that header's order to the end."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.readers.csv_rows import CsvHeader, as_record, likeliest_header, possible_headers, read_rows
from fp8cli.data.readers.records import Record
from fp8cli.errors import Fp8Error


def read_csv(path: Path, layouts: LayoutDetector) -> Iterator[Record]:
    if header := likeliest_header(possible_headers(path), layouts):
        is_raw = header.separator == "\t" and not _parses(path, header, True) and _parses(path, header, False)
        yield from _records(path, header, quoted=not is_raw)


def _parses(path: Path, header: CsvHeader, quoted: bool) -> bool:
    try:
        deque(_records(path, header, quoted), maxlen=0)
    except Fp8Error:
        return False
    return True


def _records(path: Path, header: CsvHeader, quoted: bool) -> Iterator[Record]:
    for row in read_rows(path, header, quoted):
        if row.stripped != header.names or header.width == 1:
            yield as_record(row, header)
