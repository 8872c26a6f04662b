"""Turns a file's bytes into text, a bounded piece at a time."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fp8cli.data.records import LARGEST_RECORD, too_large
from fp8cli.errors import Fp8Error, first_line

PIECE = 2**16  # characters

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
            raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as stream:
                yield TextFile(path, stream)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Fp8Error(f"{path} is a damaged gzip file ({first_line(error)}). Fetch or pack it again.") from error
    except OSError as error:
        raise Fp8Error(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_document(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from _cut_between_words(iter(file.read, ""))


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
