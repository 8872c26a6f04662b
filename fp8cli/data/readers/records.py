"""The record that every reader yields, and the errors and helpers that the readers share."""

import functools
from typing import Any, NamedTuple

from fp8cli.errors import Fp8Error
from fp8cli.limits import EXPANSION_ALWAYS_ALLOWED, LARGEST_EXPANSION, LARGEST_RECORD, MB, LimitError


class Record(NamedTuple):
    """One JSON object or table row, with its location in the file for messages."""

    location: str  # as in "train.jsonl, line 3"
    fields: dict[str, Any]
    size: int = 0  # about how many characters it has


def too_large(location: str, advice: str = "") -> Fp8Error:
    return LimitError(
        f"{location}: this record is longer than {LARGEST_RECORD:,} characters. "
        f"Split it, or look for a quote that is never closed.{advice}"
    )


def past_limit(location: str, excess: str, advice: str = "") -> Fp8Error:
    return LimitError(f"{location}: cannot be read, as this record {excess}. Fix or remove it.{advice}")


def too_compressed(location: object, remedy: str) -> Fp8Error:
    return LimitError(
        f"{location} expands past the limit of {EXPANSION_ALWAYS_ALLOWED // MB} MB and {LARGEST_EXPANSION} times its "
        f"size, as only endless repetition does. If it is the right file, {remedy}."
    )


@functools.lru_cache(maxsize=256)
def column_name(name: str) -> str:
    """Normalize a column's name, so that case, spaces and dashes make no difference."""
    return name.strip("\ufeff").strip().lower().replace(" ", "_").replace("-", "_")
