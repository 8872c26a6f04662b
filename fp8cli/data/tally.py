"""Counts what became of the records, so that none is lost in silence."""

import logging
from collections import Counter

log = logging.getLogger(__name__)


class RecordCounts:
    def __init__(self) -> None:
        self.records = self.truncated = 0
        self.dropped: Counter[str] = Counter()  # by reason
        self._first_location: dict[str | None, str] = {}  # by reason; None for truncation

    def drop(self, location: str, why: str) -> None:
        self.dropped[why] += 1
        self._first_location.setdefault(why, location)

    def truncate(self, location: str) -> None:
        self.truncated += 1
        self._first_location.setdefault(None, location)

    def announce(self, source: str) -> None:
        for why, count in self.dropped.items():
            share = f"{count:,} of {self.records:,}"
            log.warning("%s: dropped %s records, %s. The first: %s.", source, share, why, self._first_location[why])
        if self.truncated:
            share = f"{self.truncated:,} of {self.records:,}"
            log.warning(
                "%s: truncated %s records to --seq-len. The first: %s.", source, share, self._first_location[None]
            )
