"""Reads JSON Lines, a JSON array, or objects that follow each other, one record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8cli.data.readers.records import Record, past_limit, too_large
from fp8cli.data.readers.text_files import PIECE, TextFile, open_text
from fp8cli.errors import Fp8Error, first_line
from fp8cli.limits import DEEPEST_NESTING, LARGEST_RECORD, MOST_VALUES, TOO_DEEP, json_excess

_SPACE = re.compile("[\\s\ufeff]*")  # files that were joined keep their byte-order marks
_LONGEST_WORD = 16  # an error nearer than this to the buffer's end may be a word, such as `true`, cut short
_DECODER = json.JSONDecoder()


def read_json(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        scanner = _Scanner(file)
        while scanner.peek():
            if not scanner.take("["):
                yield scanner.record()
                continue
            while not scanner.take("]"):
                yield scanner.record()
                if not scanner.take(",") and scanner.peek() != "]":
                    raise Fp8Error(f"{scanner.location}: not JSON (a ',' or ']' must follow a record). Mend the file.")


class _Scanner:
    """The json module parses each record. This finds where one starts, and on which line."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._buffer, self._at, self._line = file, "", 0, 1

    @property
    def location(self) -> str:
        return f"{self._file.path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def record(self) -> Record:
        self.peek()
        location, fields = self.location, self._value()
        if not isinstance(fields, dict):
            raise Fp8Error(f'{location}: this record is no object. Write records as in {{"text": "..."}}.')
        return Record(location, fields)

    def _value(self) -> Any:
        while True:
            if len(self._buffer) - self._at > MOST_VALUES:  # Parsing this much could fill the memory.
                self._check_limits()
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - _LONGEST_WORD
                lines = self._buffer.count("\n", self._at, error.pos)
                if may_go_on and self._read_more():
                    continue
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                where = f", seen on line {self._line + lines}" if lines else ""
                raise Fp8Error(f"{self.location}: not JSON ({cause}{where}). Mend or remove this record.") from error
            except RecursionError as error:
                raise past_limit(self.location, TOO_DEEP) from error
            except ValueError as error:
                raise Fp8Error(f"{self.location}: cannot be read ({first_line(error)}). Remove this record.") from error
            if sum(self._buffer.count(bracket, self._at, end) for bracket in "[{") > DEEPEST_NESTING:
                self._check_limits()
            self._advance(end)
            return value

    def _check_limits(self) -> None:
        if excess := json_excess(self._buffer, self._at):
            raise past_limit(self.location, excess)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        held = len(self._buffer) - self._at
        if held >= LARGEST_RECORD:
            raise too_large(self.location)
        more = self._file.read(min(max(held, PIECE), LARGEST_RECORD - held))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
