"""Reads a source into the samples, and under the fingerprint, that it had in data format 1."""

import hashlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from fp8cli.data import store
from fp8cli.data.cache import TokenCache
from fp8cli.data.corpus import Corpus, TokenizedSource
from fp8cli.data.examples import Document, Sample
from fp8cli.data.loading import require_samples
from fp8cli.data.readers.arrow_tables import read_hub, read_parquet
from fp8cli.data.readers.json_files import read_json
from fp8cli.data.readers.records import Record
from fp8cli.data.readers.text_files import stream_document
from fp8cli.data.report import DataReport
from fp8cli.data.sources import DataSource, format_of
from fp8cli.data.store import SampleBlock, SampleStore, SampleWriter
from fp8cli.data.tokenizing.documents import pieces_of
from fp8cli.data.v1.csv_files import read_csv
from fp8cli.data.v1.encoder import V1Encoder
from fp8cli.data.v1.layouts import V1LayoutDetector

_RECORDS_AT_ONCE = 256


class V1CorpusLoader:
    def __init__(self, layouts: V1LayoutDetector, encoder: V1Encoder, cache: TokenCache) -> None:
        self._layouts, self._encoder, self._cache = layouts, encoder, cache
        self._label_numbers: dict[bytes, int] = {}  # in order of appearance, and on through the held-out data

    def load(self, sources: Sequence[DataSource]) -> Corpus:
        """Load the run's one source. Any others only change the fingerprint, so that the resume is refused."""
        digest = hashlib.sha256()
        parts = [self._load(source, digest) for source in sources]
        return Corpus(parts, digest.hexdigest() if all(source.weight == 1 for source in sources) else None)

    def _load(self, source: DataSource, digest: Any) -> TokenizedSource:
        report = DataReport()

        def build(files: list[IO[bytes]]) -> dict[str, Any]:
            writer = SampleWriter(files)
            for samples in self._samples(source, report):
                writer.append(SampleBlock.of(samples))
                digest.update(b"".join(map(self._hashed, samples)))
            require_samples(source, writer.count, report)
            return writer.totals()

        samples = SampleStore(*self._cache.entry(None, store.FILES, build))
        report.log(source.name)
        return TokenizedSource(source, samples, report)

    def _hashed(self, sample: Sample) -> bytes:
        arrays = [np.empty(0) if array is None else array for array in sample[1:]]
        if self._encoder.task == "classification":
            arrays[1] = np.array([self._label_numbers.setdefault(arrays[1].tobytes(), len(self._label_numbers))])
        return struct.pack("<4I", 0, *map(len, arrays)) + np.concatenate(arrays).astype("<i4").tobytes()

    def _samples(self, source: DataSource, report: DataReport) -> Iterator[list[Sample]]:
        layouts, encoder = self._layouts, self._encoder
        if not source.files:
            yield from self._of_records(read_hub(source.name, source.is_held_out), report)
        for path in source.files:
            if (kind := format_of(path)) == "text":
                layouts.accept_plain_text(str(path), report)
                report.records += 1
                splitter = encoder.splitter()
                for piece in pieces_of(Document(str(path), stream_document(path)), report):
                    yield encoder.checked(splitter.samples(piece, splitter.tokenize([piece])[0], report), report)
            elif kind == "parquet":
                yield from self._of_records(read_parquet(path, layouts, skips_unused=True), report)
            else:
                yield from self._of_records(read_json(path) if kind == "json" else read_csv(path, layouts), report)

    def _of_records(self, records: Iterator[Record], report: DataReport) -> Iterator[list[Sample]]:
        layout = None
        while group := list(itertools.islice(records, _RECORDS_AT_ONCE)):
            layout = layout or self._layouts.detect(group[0], report)
            report.records += len(group)
            yield self._encoder.samples([self._layouts.example(record, layout, report) for record in group], report)
