"""What every reader gives."""

from typing import Any, NamedTuple

from fp8cli.errors import Fp8Error

# In characters. A long novel has three million.
LARGEST_RECORD = 64_000_000


class Record(NamedTuple):
    place: str  # as in "train.jsonl, line 3"
    fields: dict[str, Any]


def too_large(place: str) -> Fp8Error:
    return Fp8Error(
        f"{place}: this record is longer than {LARGEST_RECORD:,} characters. "
        "Split it, or look for a quote that is never closed."
    )


def column_name(name: str) -> str:
    """Names that differ in case, spaces or dashes are one name."""
    return name.strip("\ufeff").strip().lower().replace(" ", "_").replace("-", "_")


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())
