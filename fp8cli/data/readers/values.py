"""Reads a cell's value as text, or as the list or object that its text spells."""

import ast
import json
import re
from typing import Any

from fp8cli.data.readers.records import past_limit
from fp8cli.errors import Fp8Error
from fp8cli.limits import MOST_REPR_VALUES, TOO_DEEP, json_excess

_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMPY_SEPARATOR = re.compile(r"}\n +{")  # NumPy prints an array's items without commas.


def is_blank(value: Any) -> bool:
    """Return whether a cell is empty. pandas writes NaN for that."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and value != value)


def text_of(location: str, name: str, value: Any) -> str:
    """Return the value of the field `name` as text. A number or an object gives its JSON."""
    if not isinstance(value, str):
        if is_blank(value):
            return ""
        if not isinstance(value, int | float | dict):
            raise Fp8Error(f"{location}: '{name}' must be text, not a {type(value).__name__}. Fix the record.")
        value = json.dumps(value, ensure_ascii=False, default=str)
    if not value.isascii() and _SURROGATE.search(value):
        raise Fp8Error(f"{location}: '{name}' must be a string of valid Unicode. Fix or remove the record.")
    return value


def parse_if_text(location: str, what: str, value: Any) -> Any:
    """Parse a cell that holds JSON, or the repr of a Python list or dict, which is what pandas writes to a CSV."""
    if not isinstance(value, str):
        return value
    if excess := json_excess(value):
        raise past_limit(location, excess)
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        problem = error
    # Python's parser takes far more memory for a value than JSON's does.
    if sum(map(value.count, ",[{")) > MOST_REPR_VALUES:
        raise past_limit(location, f"has a cell that is not JSON and is past the limit of {MOST_REPR_VALUES:,} commas")
    try:
        text = json.dumps(ast.literal_eval(_NUMPY_SEPARATOR.sub("}, {", value.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise Fp8Error(f"{location}: {what} must be JSON ({problem}). Fix or remove the record.") from problem
    if json_excess(text):
        raise past_limit(location, TOO_DEEP)
    return json.loads(text)


def list_of(location: str, what: str, value: Any) -> list[Any]:
    value = [] if is_blank(value) else parse_if_text(location, what, value)
    if not isinstance(value, list):
        raise Fp8Error(f"{location}: {what} must be a list. Fix or remove the record.")
    return value
