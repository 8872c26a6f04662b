"""Tokenizes one source: this process reads its records and writes its samples, and workers do all that lies between."""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fp8cli.data.examples import Document
from fp8cli.data.labels import require_few_labels
from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.readers.records import Record
from fp8cli.data.report import DataReport
from fp8cli.data.sources import DataSource
from fp8cli.data.store import SampleBlock, SampleWriter
from fp8cli.data.tokenizing.documents import Piece, pieces_of
from fp8cli.data.tokenizing.encoder import Encoder
from fp8cli.data.tokenizing.plain import in_groups
from fp8cli.data.tokenizing.workers import map_on_all_cores

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 15


class _Records(NamedTuple):
    layout: str
    records: list[Record]


# A text file may be larger than memory, so it goes to the workers in pieces, whose tokens are joined here.
_Task = _Records | list[Piece]
_Result = tuple[SampleBlock, DataReport] | list[tuple[Piece, np.ndarray]]


def tokenize_source(
    source: DataSource, layouts: LayoutDetector, encoder: Encoder, writer: SampleWriter, token_limit: float = math.inf
) -> DataReport:
    """Write the source's samples, up to about `token_limit` tokens, and return what became of its records."""
    # Reading runs ahead of the results, so it has a report of its own. The sum then does not depend on timing.
    read, report = DataReport(), DataReport()
    splitter, last_log = encoder.splitter(), time.monotonic()
    results = map_on_all_cores(functools.partial(_work, layouts, encoder), _tasks(source, layouts, read))
    with contextlib.closing(results):  # type: ignore[type-var]
        for result in results:
            if isinstance(result, list):
                samples = (sample for piece, ids in result for sample in splitter.samples(piece, ids, report))
                writer.append(SampleBlock.of(encoder.checked(samples, report)))
            else:
                writer.append(result[0])
                report.add(result[1])
                require_few_labels(report.labels)
            if writer.tokens >= token_limit:
                break
            if time.monotonic() - last_log >= _LOG_EVERY_SECONDS:
                last_log = time.monotonic()
                log.info("Tokenizing %s: %s tokens so far.", source.name, f"{writer.tokens:,}")
    read.add(report)
    return read


def _tasks(source: DataSource, layouts: LayoutDetector, report: DataReport) -> Iterator[_Task]:
    def pieces(documents: Iterable[Document]) -> Iterator[Piece]:
        for document in documents:
            report.records += 1
            yield from pieces_of(document, report)

    for is_text, files in itertools.groupby(source.contents(layouts, report), lambda x: isinstance(x, Document)):
        if is_text:
            yield from in_groups(pieces(files), lambda piece: len(piece.text))  # type: ignore[arg-type]
            continue
        for records in files:
            assert not isinstance(records, Document)
            if first := next(records, None):
                layout = layouts.detect(first, report)
                groups = in_groups(itertools.chain([first], records), lambda record: record.size)
                yield from (_Records(layout, group) for group in groups)


def _work(layouts: LayoutDetector, encoder: Encoder, task: _Task) -> _Result:
    if isinstance(task, list):
        ids = encoder.splitter().tokenize(task)
        return [(piece._replace(text=""), own) for piece, own in zip(task, ids, strict=True)]
    report = DataReport(records=len(task.records))
    examples = [layouts.example(record, task.layout, report) for record in task.records]
    return SampleBlock.of(encoder.samples(examples, report)), report
