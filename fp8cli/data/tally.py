"""Counts what became of the records, so that none is lost in silence."""

import logging
from collections import Counter

log = logging.getLogger(__name__)


class Tally:
    def __init__(self) -> None:
        self.records = self.truncated = 0
        self.dropped: Counter[str] = Counter()  # by reason
        self._first_place: dict[str | None, str] = {}  # by reason; None for truncation

    def drop(self, place: str, why: str) -> None:
        self.dropped[why] += 1
        self._first_place.setdefault(why, place)

    def truncate(self, place: str) -> None:
        self.truncated += 1
        self._first_place.setdefault(None, place)

    def announce(self, source: str) -> None:
        for why, count in self.dropped.items():
            share = f"{count:,} of {self.records:,}"
            log.warning("%s: dropped %s records, %s. The first: %s.", source, share, why, self._first_place[why])
        if self.truncated:
            share = f"{self.truncated:,} of {self.records:,}"
            log.warning("%s: truncated %s records to --seq-len. The first: %s.", source, share, self._first_place[None])
