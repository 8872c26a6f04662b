"""Reads a text file, gzipped or not, in pieces of bounded size."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from fp8cli.data.readers.records import too_compressed, too_large
from fp8cli.errors import Fp8Error, first_line
from fp8cli.limits import LARGEST_RECORD, LONGEST_BLANK_RUN, LONGEST_TEMPLATE, MB, expands_too_far, file_past_limit

PIECE = 2**16  # characters read at a time

_CHECKED_GZIP_BYTES = 16 * MB  # Inflating this much takes under a second, unless the file is past a limit.
_BLANK = b" \t\n\r\v\f\0"  # UTF-16 puts a zero byte beside each blank.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # The error handler "surrogateescape" makes bad bytes into surrogates.
# Tokenizers split before a single space anyway, so a cut there changes no token. A line end is the second choice.
_LAST_CUT = re.compile(r".*\S(?= \S)|.*\n", re.DOTALL)


class TextFile:
    """A text stream that counts its lines, in order to name the line of a byte that is not text."""

    def __init__(self, path: Path, stream: io.TextIOBase) -> None:
        self._path, self._stream, self._line = path, stream, 1

    def read(self, size: int = PIECE) -> str:
        return self._checked(self._stream.read(size))

    def lines(self) -> Iterator[str]:
        while line := self._checked(self._stream.readline(LARGEST_RECORD + 1)):
            if len(line) > LARGEST_RECORD:
                number = self._line - line.endswith("\n")
                raise too_large(f"{self._path}, line {number}")
            yield line

    def _checked(self, text: str) -> str:
        if bad := _NOT_TEXT.search(text):
            line = self._line + text.count("\n", 0, bad.start())
            raise Fp8Error(
                f"{self._path}, line {line}: this is not UTF-8 text. Save the file as UTF-8; in Excel, as 'CSV UTF-8'. "
                "Excel's plain CSV is mostly Windows-1252, which this converts: iconv -f cp1252 -t utf-8"
            )
        self._line += text.count("\n")
        return text


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """Open a file as UTF-8, or as UTF-16 if it has that byte-order mark. Every line end reads as a line feed."""
    try:
        with path.open("rb") as file:
            # The name does not tell: a download may unpack a file and keep its ".gz", or the reverse.
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            if is_gzip and file.seekable():
                _check_expansion(path, file)
            raw = gzip.GzipFile(fileobj=file) if is_gzip else file
            is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as stream:
                yield TextFile(path, stream)
    except UnicodeDecodeError as error:
        raise Fp8Error(f"{path} starts as UTF-16 but is not. Save the file as UTF-8.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Fp8Error(f"{path} is a damaged gzip file ({first_line(error)}). Fetch or pack it again.") from error
    except OSError as error:
        raise Fp8Error(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _check_expansion(path: Path, file: io.BufferedReader) -> None:
    """Refuse a gzip bomb by inflating the file's start, then rewind. Tokenizing that much would take many minutes."""
    expanded = blank = 0
    with gzip.GzipFile(fileobj=file) as inflated:
        while file.tell() < _CHECKED_GZIP_BYTES and (piece := inflated.read(PIECE)):
            expanded += len(piece)
            blank = 0 if piece.lstrip(_BLANK) else blank + len(piece)
            if blank > LONGEST_BLANK_RUN:
                limit = f"{LONGEST_BLANK_RUN // MB} MB"
                raise file_past_limit(path, f"expands to a run of spaces or blank lines past the limit of {limit}")
            if expands_too_far(file.tell(), expanded):
                raise too_compressed(path, "unpack it first")
    file.seek(0)


def stream_document(path: Path) -> Iterator[str]:
    """Yield a text file of any size in pieces that are cut between words."""
    with open_text(path) as file:
        yield from _cut_between_words(iter(file.read, ""))


def read_document(path: Path) -> str:
    """Read a chat template's file whole, and refuse one that is past the limit."""
    with open_text(path) as file:
        text = file.read(LONGEST_TEMPLATE + 1)
    if len(text) > LONGEST_TEMPLATE:
        raise file_past_limit(path, f"is longer than the limit of {LONGEST_TEMPLATE:,} characters")
    return text


def in_pieces(text: str) -> Iterable[str]:
    """Cut a long text between words. A tokenizer needs about 100 bytes of memory for each character of one call."""
    if len(text) <= PIECE:
        return (text,)
    return _cut_between_words(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _cut_between_words(chunks: Iterable[str]) -> Iterator[str]:
    pending = ""
    for chunk in chunks:
        if pending:
            cut = match.end() if (match := _LAST_CUT.match(pending)) else len(pending)
            yield pending[:cut]
            pending = pending[cut:]
        pending += chunk
    yield pending
