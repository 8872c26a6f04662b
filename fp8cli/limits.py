"""Limits on the size and nesting of input, and readers that enforce them. docs/limits.md lists them for users."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8cli.errors import Fp8Error

MB = 10**6

# Parsers, copies and templates recurse, and Python's stack holds a thousand frames.
DEEPEST_NESTING = 100
# A value takes three bytes in a file and a hundred in memory, so a file's size alone does not bound the memory.
MOST_VALUES = 4_000_000

# Files, in bytes.
LARGEST_JSON = 128 * MB  # The index of a large checkpoint, or a large tokenizer, has about 30 MB.
LARGEST_SETTINGS = 1 * MB
LARGEST_PLAN = 50 * MB  # A layer takes about 400 bytes.
LONGEST_YAML_SCALAR = 10_000
MOST_YAML_ITEMS = 100_000  # In one list or mapping. Parsing all that the other limits allow takes many seconds.

# A model's config. transformers copies a config many times, and builds a module for each layer.
LARGEST_CONFIG = 32 * MB
MOST_CONFIG_VALUES = 1_000_000
MOST_LAYERS = 2_000
MOST_EXPERTS = 8_192
MOST_EXPERTS_IN_ALL_LAYERS = 250_000
MOST_LABELS = 200_000
LARGEST_WIDTH = 2**20

# Data, in characters.
LARGEST_RECORD = 64_000_000  # A long novel has three million.
LONGEST_TEMPLATE = 1_000_000
MOST_SAMPLE_PROMPTS = 1_000  # Each is answered at every evaluation.
MOST_REPR_VALUES = 200_000  # Commas and opening brackets, in a cell that is parsed as Python.

# Compressed data, in bytes. Text shrinks by a factor of 3 to 10, and records that share a long prompt by up to 130.
LARGEST_EXPANSION = 200
EXPANSION_ALWAYS_ALLOWED = 500 * MB
LONGEST_BLANK_RUN = 16 * MB

# Options. Each may also declare tighter bounds of its own.
LARGEST_INTEGER = 2**63 - 1
LARGEST_WEIGHT = 1000  # of a source of data
MOST_MICRO_BATCH_TOKENS = 2**24
MOST_PROCESSES_A_MACHINE = 64
MOST_BENCH_TOKENS = 2**26  # fp8 bench makes all its batches before it times any.

# These complete a sentence whose subject is a file or a record.
TOO_DEEP = f"is nested deeper than the limit of {DEEPEST_NESTING} levels"
TOO_MANY_VALUES = f"holds more than the limit of {MOST_VALUES:,} values"

_DEPTH_CHANGE = dict(zip(b"[{]},", (1, 1, -1, -1, 0), strict=True))
_NOT_PUNCTUATION = bytes(set(range(256)) - set(_DEPTH_CHANGE))


class LimitError(Fp8Error):
    """An input is past one of the limits."""


def file_past_limit(path: Path, excess: str) -> LimitError:
    return LimitError(f"{path} {excess}. Check that it is the right file.")


def expands_too_far(compressed: int, expanded: int) -> bool:
    """Return whether `compressed` bytes that inflate to `expanded` bytes are past the limit."""
    return expanded > max(EXPANSION_ALWAYS_ALLOWED, LARGEST_EXPANSION * compressed)


def read_bytes(path: Path, largest: int) -> bytes:
    """Read a whole file of at most `largest` bytes. A pipe or a device has no size, so the read itself is bounded."""
    with path.open("rb") as file:
        content = file.read(largest + 1)
    if len(content) > largest:
        raise file_past_limit(path, f"is larger than the limit of {largest // MB} MB")
    return content


def read_json(path: Path, largest: int = LARGEST_JSON) -> Any:
    """Parse a JSON file. Raise an `Fp8Error` if it is past a limit, and let `OSError` and `ValueError` through."""
    return json.loads(read_json_text(path, largest))


def read_json_text(path: Path, largest: int = LARGEST_JSON) -> str:
    """Read a JSON file that is within the limits, without parsing it."""
    content = read_bytes(path, largest)
    text = content.decode(json.detect_encoding(content), "surrogatepass")
    if excess := json_excess(text):
        raise file_past_limit(path, excess)
    return text


def json_excess(text: str, start: int = 0) -> str | None:
    """Say which limit the JSON value at `start` is past, if any. Run it before `json.loads`, which has no limits."""
    depth = values = 0
    for marks in filter(None, _punctuation(text, start)):
        depths = list(itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, marks), initial=depth))[1:]
        end = depths.index(0) + 1 if 0 in depths else len(marks)
        values += sum(marks.count(mark, 0, end) for mark in b"[{,")  # One of these comes before each value.
        if max(depths[:end]) > DEEPEST_NESTING:
            return TOO_DEEP
        if values > MOST_VALUES:
            return TOO_MANY_VALUES
        if (depth := depths[end - 1]) <= 0:
            break
    return None


def _punctuation(text: str, start: int) -> Iterator[bytes]:
    """Yield the brackets and commas outside strings, a window at a time. Windows grow, so a short value is cheap."""
    size, in_string, backslash = 256, 0, ""
    while start < len(text):
        window = (backslash + text[start : start + size]).replace("\\\\", "").replace('\\"', "")
        parts = window.split('"')
        yield "".join(parts[in_string::2]).encode("ascii", "ignore").translate(None, _NOT_PUNCTUATION)
        in_string, backslash = (in_string + len(parts) - 1) % 2, "\\" if window.endswith("\\") else ""
        start, size = start + size, min(2 * size, 2**18)
