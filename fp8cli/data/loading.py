"""Tokenizes whole sources before training, so that bad data fails at the start and the number of steps is known."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

from fp8cli.data import store
from fp8cli.data.cache import TokenCache, file_version
from fp8cli.data.corpus import Corpus, TokenizedSource
from fp8cli.data.labels import is_minus_one_a_class, why_unlabelled
from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.readers.arrow_tables import hub_revision
from fp8cli.data.report import DataReport
from fp8cli.data.sources import DataSource, format_of
from fp8cli.data.store import SampleStore, SampleWriter
from fp8cli.data.tokenizing.encoder import Encoder
from fp8cli.data.tokenizing.pipeline import tokenize_source
from fp8cli.errors import Fp8Error

log = logging.getLogger(__name__)

_IN_A_FILE = re.compile(r"(.*?)(, (?:line|row) \d+)?", re.DOTALL)


@dataclass
class CorpusLoader:
    """Loads the training data, and then any held-out data. With `token_limit`, it reads only each source's start."""

    layouts: LayoutDetector
    encoder: Encoder
    cache: TokenCache
    token_limit: float = math.inf

    def load(self, sources: Sequence[DataSource]) -> Corpus:
        corpus = Corpus([self._load(source) for source in sources])
        has_minus_one = why_unlabelled("-1") in corpus.report.of_kind("dropped")
        if has_minus_one and not sources[0].is_held_out and is_minus_one_a_class(corpus.report.labels):
            self.layouts.unlabelled = set(self.layouts.unlabelled) - {"-1"}
            return self.load(sources)
        for part in corpus.parts:
            part.report.log(part.source.name)
        return corpus

    def _load(self, source: DataSource) -> TokenizedSource:
        names = list(map(str, source.files))
        # A pipe can be read only once, and a part of a source is not worth keeping.
        is_kept = self.cache.folder and self.token_limit == math.inf and all(path.is_file() for path in source.files)
        versions = list(map(file_version, source.files)) if is_kept else None
        digests = list(map(self.cache.digest, source.files)) if is_kept else []

        def build(files: list[IO[bytes]]) -> dict[str, Any]:
            writer = SampleWriter(files)
            report = tokenize_source(source, self.layouts, self.encoder, writer, self.token_limit)
            require_samples(source, writer.count, report)
            if versions and versions != list(map(file_version, source.files)):
                raise Fp8Error(f"{source.name} changed while it was read. Start again once it is written.")
            return {"names": names, "totals": writer.totals(), "report": report.to_json()}

        files, facts = self.cache.entry(self._key(source, digests) if is_kept else None, store.FILES, build)
        relocate = _relocator(facts["names"], names)
        samples = SampleStore(files, facts["totals"], relocate)
        return TokenizedSource(source, samples, DataReport.from_json(facts["report"], relocate), digests)

    def _key(self, source: DataSource, digests: Sequence[str]) -> list[Any] | None:
        if source.files:
            contents: Any = digests, [(format_of(path), ".tsv" in path.name.lower()) for path in source.files]
        elif revision := hub_revision(source.name):
            contents = source.name, source.is_held_out, revision
        else:
            return None
        return [contents, self.layouts.settings, self.encoder.settings]


def require_samples(source: DataSource, count: int, report: DataReport) -> None:
    if not count:
        dropped = report.of_kind("dropped").items()
        reasons = "; ".join(f"{x.records:,} dropped, {why}" for why, x in dropped) or "it has no records"
        remedy = "Raise --seq-len" if "--seq-len" in reasons else "Give data with something to learn"
        report.notes = {note: x for note, x in report.notes.items() if note.kind != "dropped"}
        report.log(source.name)  # The cause may be among the other notes.
        raise Fp8Error(f"{source.name} holds no text to train on ({reasons}). {remedy}.")


def warn_of_overlap(corpus: Corpus, held_out: Corpus | None) -> None:
    """Warn of a file that is given twice, under any name or in any format."""

    def contents(part: TokenizedSource) -> set[str]:
        return {part.store.fingerprint, *part.digests}

    for at, part in enumerate(corpus.parts):
        for other in corpus.parts[:at]:
            if contents(part) & contents(other):
                log.warning("%s repeats data of %s, which is so learnt twice.", part.source.name, other.source.name)
        for other in held_out.parts if held_out else ():
            if contents(part) & contents(other):
                log.warning(
                    "--eval-data %s has the same data as --data %s, so its loss says nothing about unseen data.",
                    *(other.source.name, part.source.name),
                )


def _relocator(old_names: Sequence[str], new_names: Sequence[str]) -> Callable[[str], str]:
    """Return a function that gives a location the name that its file has now. The cache knows files by content."""
    moved = dict(zip(old_names, new_names, strict=True))

    def relocate(location: str) -> str:
        match = _IN_A_FILE.fullmatch(location)
        return moved.get(match[1], match[1]) + (match[2] or "") if match else location

    return str if old_names == new_names else relocate
