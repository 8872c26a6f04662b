"""Counts what became of a source's records, so that nothing in them is dropped in silence."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

log = logging.getLogger(__name__)

MOST_NOTES = 200  # Each record may have columns of its own.


class Note(NamedTuple):
    """Something that happened to a record."""

    # dropped, truncated: `text` goes on from "dropped 3 of 9 records". unused, bookkeeping: it names a column or key.
    # warning, info: it goes on from "in 3 of 9 records,". hint, remark: it is a sentence that is said once, as a
    # warning or not.
    kind: Literal["dropped", "truncated", "unused", "bookkeeping", "warning", "info", "hint", "remark"]
    text: str = ""


Notes = list[Note]  # those of one record
TRUNCATED = Note("truncated")
_TOO_MANY = Note("unused", "further columns or keys")


class Count(NamedTuple):
    records: int
    first: str  # the first record's location


@dataclass
class DataReport:
    """What reading some records found. Workers each fill one, and the cache keeps their sum."""

    records: int = 0
    layouts: list[str] = field(default_factory=list)
    notes: dict[Note, Count] = field(default_factory=dict)
    labels: dict[str, Count] = field(default_factory=dict)  # a classifier's
    stop_tokens: set[int] = field(default_factory=set)  # the tokens that end a learnt answer
    special_tokens: set[int] = field(default_factory=set)  # the added tokens that a causal model's samples have

    def note(self, location: str, notes: Iterable[Note]) -> None:
        """Count one record under each of these notes."""
        for note in dict.fromkeys(notes):
            self._add(note, Count(1, location))

    def drop(self, location: str, why: str) -> None:
        self.note(location, [Note("dropped", why)])

    def count_label(self, location: str, label: str) -> None:
        _add_to(self.labels, label, Count(1, location))

    def add(self, later: "DataReport") -> None:
        self.records += later.records
        self.layouts += [name for name in later.layouts if name not in self.layouts]
        for note, count in later.notes.items():
            self._add(note, count)
        for label, count in later.labels.items():
            _add_to(self.labels, label, count)
        self.stop_tokens |= later.stop_tokens
        self.special_tokens |= later.special_tokens

    def of_kind(self, kind: str) -> dict[str, Count]:
        return {note.text: count for note, count in self.notes.items() if note.kind == kind}

    def total(self, kind: str) -> int:
        return sum(count.records for count in self.of_kind(kind).values())

    def to_json(self) -> dict[str, Any]:
        tokens = {"stop_tokens": sorted(self.stop_tokens), "special_tokens": sorted(self.special_tokens)}
        return vars(self) | tokens | {"notes": list(self.notes.items())}

    @classmethod
    def from_json(cls, saved: dict[str, Any], relocate: Callable[[str], str]) -> "DataReport":
        """Rebuild a report. `relocate` updates a location, as the files may have moved."""
        notes = {Note(*note): Count(records, relocate(first)) for note, (records, first) in saved["notes"]}
        labels = {label: Count(records, relocate(first)) for label, (records, first) in saved["labels"].items()}
        tokens = set(saved["stop_tokens"]), set(saved["special_tokens"])
        return cls(saved["records"], saved["layouts"], notes, labels, *tokens)

    def log(self, source: str) -> None:
        for (kind, text), (records, first) in self.notes.items():
            share = f"{records:,} of {self.records:,} records"
            level = logging.INFO if kind in ("info", "remark") else logging.WARNING
            if kind == "dropped":
                log.warning("%s: dropped %s, %s. The first: %s.", source, share, text, first)
            elif kind == "truncated":
                log.warning("%s: truncated %s to --seq-len%s. The first: %s.", source, share, text, first)
            elif kind in ("warning", "info"):
                log.log(level, "%s: in %s, %s. The first: %s.", source, share, text, first)
            elif kind in ("hint", "remark"):
                log.log(level, "%s: %s", first, text)
        if unused := self.of_kind("unused"):
            listed = "; ".join(f"{name} in {x.records:,} of {self.records:,} records" for name, x in unused.items())
            first = next(iter(unused.values())).first
            log.warning("%s: not used, and so not learnt: %s. The first: %s.", source, listed, first)
        if names := self.of_kind("bookkeeping"):
            log.info("%s: not needed: %s.", source, ", ".join(f"{name} ({x.records:,})" for name, x in names.items()))

    def _add(self, note: Note, count: Count) -> None:
        if note.kind in ("unused", "bookkeeping") and len(self.notes) >= MOST_NOTES and note not in self.notes:
            note = _TOO_MANY
        _add_to(self.notes, note, count)


def _add_to(counts: dict[Any, Count], key: Any, later: Count) -> None:
    records, first = counts.get(key, (0, later.first))
    counts[key] = Count(records + later.records, first)
