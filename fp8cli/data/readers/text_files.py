"""Turns a file's bytes into text, a bounded piece at a time."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fp8cli.data.readers.records import too_compressed, too_large
from fp8cli.errors import Fp8Error, first_line
from fp8cli.limits import LARGEST_RECORD, LONGEST_BLANK_RUN, LONGEST_TEMPLATE, MB, LimitError, expands_too_far

PIECE = 2**16  # characters

_SCOUTED_BYTES = 16 * MB  # of a gzip file; inflating them takes under a second unless the file is past a limit
_BLANK = b" \t\n\r\v\f\0"  # UTF-16 puts a zero byte beside each.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# Tokenizers split before a lone space anyway, so a cut there changes no token.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n", re.DOTALL))


class TextFile:
    """Every kind of line end reads as a line feed."""

    def __init__(self, path: Path, stream: io.TextIOBase) -> None:
        self.path, self._stream = path, stream
        self.line = 1  # of the next character

    def read(self, size: int = PIECE) -> str:
        return self._checked(self._stream.read, size)

    def lines(self) -> Iterator[str]:
        while True:
            number, line = self.line, self._checked(self._stream.readline, LARGEST_RECORD + 1)
            if len(line) > LARGEST_RECORD:
                raise too_large(f"{self.path}, line {number}")
            if not line:
                return
            yield line

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
        except UnicodeError as error:
            raise Fp8Error(f"{self.path} starts as UTF-16 but is not. Save the file as UTF-8.") from error
        if bad := _NOT_TEXT.search(text):
            line = self.line + text.count("\n", 0, bad.start())
            raise Fp8Error(f"{self.path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
        self.line += text.count("\n")
        return text


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """UTF-8, or UTF-16 with a byte-order mark; gzipped or not."""
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            if is_gzip and file.seekable():
                _check_expansion(path, file)
            raw = gzip.GzipFile(fileobj=file) if is_gzip else file
            is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as stream:
                yield TextFile(path, stream)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Fp8Error(f"{path} is a damaged gzip file ({first_line(error)}). Fetch or pack it again.") from error
    except OSError as error:
        raise Fp8Error(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _check_expansion(path: Path, file: io.BufferedReader) -> None:
    """Inflate the start of a gzip file and rewind it. Tokenizing that much to find a fault would take many minutes."""
    expanded = blank = 0
    with gzip.GzipFile(fileobj=file) as inflated:
        while file.tell() < _SCOUTED_BYTES and (piece := inflated.read(PIECE)):
            expanded += len(piece)
            blank = 0 if piece.lstrip(_BLANK) else blank + len(piece)
            if blank > LONGEST_BLANK_RUN:
                raise LimitError(
                    f"{path} expands to a run of spaces or blank lines past the limit of {LONGEST_BLANK_RUN // MB} MB. "
                    "Check that it is the right file."
                )
            if expands_too_far(file.tell(), expanded):
                raise too_compressed(path, "unpack it first")
    file.seek(0)


def stream_document(path: Path) -> Iterator[str]:
    """Yield a text of any size in pieces."""
    with open_text(path) as file:
        yield from _cut_between_words(iter(file.read, ""))


def read_document(path: Path, longest: int = LONGEST_TEMPLATE) -> Iterator[str]:
    """Yield the pieces of a text that the caller holds whole, such as a chat template."""
    size = 0
    for piece in stream_document(path):
        if (size := size + len(piece)) > longest:
            raise LimitError(
                f"{path} is longer than the limit of {longest:,} characters. Check that it is the right file."
            )
        yield piece


def in_pieces(text: str) -> Iterable[str]:
    """A tokenizer needs about a hundred bytes of memory for each character that it is given at once."""
    if len(text) <= PIECE:
        return (text,)
    return _cut_between_words(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _cut_between_words(chunks: Iterable[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        if held:
            match = _CUTS[0].match(held) or _CUTS[1].match(held)
            cut = match.end() if match else len(held)
            yield held[:cut]
            held = held[cut:]
        held += chunk
    yield held
