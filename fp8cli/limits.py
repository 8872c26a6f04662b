"""The limits on the size and nesting of what we read, and JSON within them. docs/limits.md lists them for users."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

from fp8cli.errors import Fp8Error

# Parsers, copies and templates recurse, and Python's stack holds a thousand frames.
DEEPEST_NESTING = 100

# Sizes of files are in bytes. The index of a large checkpoint, or a large tokenizer, has about 30 MB.
LARGEST_JSON = 128_000_000
# A value takes three bytes in a file and a hundred in memory, so a file's size alone does not bound the memory.
MOST_JSON_VALUES = 4_000_000

_JSON_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{])|([\]}])|(,)', re.DOTALL)
_OPENING, _CLOSING, _COMMA = 1, 2, 3


class LimitError(Fp8Error):
    """An input is past one of the limits."""


def read_bytes(path: Path, largest: int) -> bytes:
    """Read a whole file of at most `largest` bytes. A pipe or a device has no size, so the read itself is bounded."""
    content = bytearray()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            content += piece
            if len(content) > largest:
                raise LimitError(
                    f"{path} is larger than the limit of {largest / 1e6:g} MB. Check that it is the right file."
                )
    return bytes(content)


def read_json(path: Path, largest: int = LARGEST_JSON) -> Any:
    """Parse a JSON file. Raise an `Fp8Error` if it is past a limit, and let `OSError` and `ValueError` through."""
    content = read_bytes(path, largest)
    text = content.decode(json.detect_encoding(content), "surrogatepass")
    if excess := json_excess(text):
        raise LimitError(f"{path} {excess}. Check that it is the right file.")
    return json.loads(text)


def json_excess(text: str, start: int = 0) -> str | None:
    """Say which limit the JSON value at `start` is past, if any, without building the value."""
    depth = values = 0
    # Valid JSON has at most three tokens for each value counted here. The parser stops at what is not valid.
    for token in itertools.islice(_JSON_TOKEN.finditer(text, start), 4 * MOST_JSON_VALUES):
        kind = token.lastindex
        depth += (kind == _OPENING) - (kind == _CLOSING)
        values += kind in (_OPENING, _COMMA)
        if depth <= 0:
            break
        if depth > DEEPEST_NESTING:
            return f"is nested deeper than the limit of {DEEPEST_NESTING} levels"
        if values > MOST_JSON_VALUES:
            return f"holds more than the limit of {MOST_JSON_VALUES:,} values"
    return None
