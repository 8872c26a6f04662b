"""Reads the marks by which trainers say that a turn, or a part of one, is not to be learnt."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from fp8cli.data.examples import Span
from fp8cli.data.readers.values import is_blank
from fp8cli.data.report import Note, Notes
from fp8cli.errors import Fp8Error

RECORD_MARKS = ("weight", "loss_weight", "loss", "train")
# False or 0 means "do not learn this" under the first names, and "learn this" under the second.
_LEARN = (*RECORD_MARKS, "training", "trainable", "learn", "loss_scale", "loss_mask", "step_loss_mask")
_SKIP = ("masked", "mask", "ignore")
DETAILS = ("train_detail", "training_detail")  # axolotl's marks on ranges of characters

_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_PARTIAL_WEIGHT = Note("warning", "a turn or part has a weight other than 0 or 1, and is learnt with the weight 1")


def as_number(value: Any) -> float | None:
    """Return a mark's value, whether it is a boolean, a number or the text of one."""
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None


def take_mark(location: str, fields: dict[str, Any], notes: Notes) -> bool | None:
    """Remove the marks from a message's or a part's fields. Return whether it is learnt, or None if none says."""
    # `label` is a mark only as a boolean, since it may also name a class.
    names = [name for name, x in fields.items() if name in _LEARN + _SKIP or (name == "label" and type(x) is bool)]
    verdicts = []
    for name, value in [(name, fields.pop(name)) for name in names]:
        if is_blank(value):
            continue
        number = as_number(value)
        # A number under `mask` means "learn" to some trainers, and "do not learn" to others.
        is_ambiguous = name == "mask" and str(value).lower() not in _WORDS
        if number is None or not 0 <= number < math.inf or is_ambiguous:
            raise Fp8Error(
                f"{location}: cannot tell whether '{name}': {str(value)[:40]} means that this is learnt. "
                'Write "weight": 1 or "weight": 0.'
            )
        notes += [_PARTIAL_WEIGHT] * (number not in (0, 1))
        verdicts.append(bool(number) != (name in _SKIP))
    return all(verdicts) if verdicts else None


def marked_ranges(location: str, details: Any, notes: Notes) -> list[tuple[Span, bool]]:
    """Return each range of `train_detail`, and whether it is learnt. Its `end_offset` is that of its last character."""
    ranges = []
    for detail in details if isinstance(details, list) else [None]:
        fields = dict(detail) if isinstance(detail, Mapping) else {}
        start, last, is_learnt = (
            fields.get("begin_offset"),
            fields.get("end_offset"),
            take_mark(location, fields, notes),
        )
        if type(start) is not int or type(last) is not int or not 0 <= start <= last or is_learnt is None:
            raise Fp8Error(
                f"{location}: a list of marked ranges needs 'begin_offset', 'end_offset' and 'train' in each. Fix it."
            )
        ranges.append(((start, last + 1), is_learnt))
    return ranges


def masked_spans(length: int, is_learnt: bool, ranges: list[tuple[Span, bool]]) -> list[Span]:
    """Return the spans of a text that are not learnt. `is_learnt` holds wherever no range says otherwise."""
    masked, at = [span for span, is_range_learnt in ranges if not is_range_learnt], 0
    if not is_learnt:
        for start, end in [*sorted(span for span, is_range_learnt in ranges if is_range_learnt), (length, length)]:
            masked.append((at, start))
            at = max(at, end)
    return sorted((start, min(end, length)) for start, end in masked if start < min(end, length))


def without_spans(text: str, spans: list[Span]) -> str:
    kept, at = [], 0
    for start, end in spans:
        kept.append(text[at:start])
        at = max(at, end)
    return "".join(kept) + text[at:]
