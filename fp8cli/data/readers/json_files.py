"""Reads JSON Lines, JSON arrays and concatenated objects one record at a time, with the json module.

The streaming parser ijson does not fit: it rejects the NaN that Python writes, turns a lone surrogate into "?", and
gives no line numbers.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from fp8cli.data.readers.records import Record, past_limit, too_large
from fp8cli.data.readers.text_files import PIECE, open_text
from fp8cli.errors import Fp8Error, first_line
from fp8cli.limits import DEEPEST_NESTING, LARGEST_RECORD, MOST_VALUES, TOO_DEEP, json_excess

_SPACE = re.compile("[\\s\ufeff]+")  # Concatenated files keep their byte-order marks.
# The punctuation that is allowed between records in each state, and the state that it leads to.
_NEXT_STATE = {("top", "["): "array", ("array", "]"): "top", ("after item", ","): "array", ("after item", "]"): "top"}
_LONGEST_WORD = 16  # An error this near the buffer's end may be a word, such as `true`, that is cut short.
_DECODER = json.JSONDecoder()
_IF_A_TABLE = " If it is a whole table in one object, save that as JSON Lines, with one record a line."


def read_json(path: Path) -> Iterator[Record]:
    """Yield each object that stands at the top level of a file, or in an array there."""
    state, buffer, at, line, has_more = "top", "", 0, 1, True
    with open_text(path) as file:
        while has_more or at < len(buffer) or state != "top":
            next_char = buffer[at : at + 1]
            if space := _SPACE.match(buffer, at):
                end = space.end()
            elif (state, next_char) in _NEXT_STATE:
                state, end = _NEXT_STATE[state, next_char], at + 1
            elif state == "after item" and (next_char or not has_more):
                raise Fp8Error(f"{path}, line {line}: not JSON (a ',' or ']' must follow a record). Fix the file.")
            elif parsed := _parse_record(path, line, buffer, at, has_more):
                record, end = parsed
                yield record
                state = "after item" if state == "array" else state
            elif (pending := len(buffer) - at) < LARGEST_RECORD:
                # The buffer doubles, so that a long record is parsed only a few times.
                more = file.read(min(max(pending, PIECE), LARGEST_RECORD - pending))
                buffer, at, end, has_more = buffer[at:] + more, 0, 0, bool(more)
            else:
                raise too_large(f"{path}, line {line}", _IF_A_TABLE * (state == "top"))
            line, at = line + buffer.count("\n", at, end), end


def _parse_record(path: Path, line: int, buffer: str, at: int, has_more: bool) -> tuple[Record, int] | None:
    """Return the record that starts at `at` and the index after it, or None if it may continue past the buffer."""
    location = f"{path}, line {line}"
    # A buffer this long could fill the memory when parsed, so its limits are checked first.
    if len(buffer) - at > MOST_VALUES and (excess := json_excess(buffer, at)):
        raise past_limit(location, excess, _IF_A_TABLE * (excess != TOO_DEEP))
    try:
        fields, end = _DECODER.raw_decode(buffer, at)
    except json.JSONDecodeError as error:
        if has_more and (error.msg.startswith("Unterminated") or error.pos >= len(buffer) - _LONGEST_WORD):
            return None
        cause, lines = error.msg.removesuffix(" at").removesuffix(" starting"), buffer.count("\n", at, error.pos)
        where = f", seen on line {line + lines}" if lines else ""
        raise Fp8Error(f"{location}: not JSON ({cause}{where}). Fix or remove this record.") from error
    except RecursionError as error:
        raise past_limit(location, TOO_DEEP) from error
    except ValueError as error:
        raise Fp8Error(f"{location}: cannot be read ({first_line(error)}). Remove this record.") from error
    brackets = buffer.count("[", at, end) + buffer.count("{", at, end)
    if brackets > DEEPEST_NESTING and (excess := json_excess(buffer, at)):
        raise past_limit(location, excess)
    if not isinstance(fields, dict):
        raise Fp8Error(f'{location}: this record is no object. Write records as in {{"text": "..."}}.')
    return Record(location, fields, end - at), end
