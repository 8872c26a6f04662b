"""Tokenizes a whole source before training, so that bad data fails at the start and the number of steps is known."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

from fp8cli.data.layouts import LayoutDetector
from fp8cli.data.sources import DataSource
from fp8cli.data.store import SampleStore
from fp8cli.data.tokenizing import Encoder, RecordCounts
from fp8cli.errors import Fp8Error

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 15


@dataclass(frozen=True)
class Corpus:
    source: DataSource
    layouts: tuple[str, ...]
    counts: RecordCounts
    store: SampleStore

    def facts(self) -> dict[str, Any]:
        """Return the corpus's entry in run.json."""
        return {
            "layouts": list(self.layouts),
            "records": self.counts.records,
            "dropped": self.counts.dropped.total(),
            "truncated": self.counts.truncated,
            "samples": self.store.count,
            "tokens": self.store.tokens,
            "fingerprint": self.store.fingerprint,
        }


def read_corpus(
    source: DataSource,
    layouts: LayoutDetector,
    encoder: Encoder,
    store: SampleStore,
    vocabulary: float,
    token_limit: float = math.inf,
) -> Corpus:
    """Tokenize `source` into `store`, up to about `token_limit` tokens. Every token id must be below `vocabulary`."""
    counts, last_log = RecordCounts(), time.monotonic()
    for sample in encoder.samples(source.examples(layouts), counts):
        # On a GPU, an unknown token would raise a device-side assertion that names no record.
        arrays = (sample.tokens, sample.labels) if encoder.task == "seq2seq" else (sample.tokens,)
        if not all(array is not None and len(array) for array in arrays):
            counts.drop(sample.location, "of which the tokenizer keeps nothing")
            continue
        if (largest := max(array.max() for array in arrays if array is not None)) >= vocabulary:
            raise Fp8Error(
                f"{sample.location}: the tokenizer gives the token {largest}, but the model embeds only {vocabulary}. "
                "Use the tokenizer that belongs to this model."
            )
        try:
            store.append(sample)
        except OSError as error:
            raise Fp8Error(
                f"Cannot keep the tokens of {source.name} in {store.folder or 'the temporary folder'}: "
                f"{error.strerror}. Free some space, or put -o on a larger disk."
            ) from error
        if store.tokens >= token_limit:
            break
        if time.monotonic() - last_log >= _LOG_EVERY_SECONDS:
            last_log = time.monotonic()
            log.info("Reading %s: %s tokens so far.", sample.location, f"{store.tokens:,}")
    if not store.count:
        reasons = "; ".join(f"{count:,} dropped, {why}" for why, count in counts.dropped.items()) or "it has no records"
        remedy = "Raise --seq-len" if "--seq-len" in reasons else "Give data with something to learn"
        raise Fp8Error(f"{source.name} holds no text to train on ({reasons}). {remedy}.")
    counts.log_warnings(source.name)
    return Corpus(source, tuple(layouts.found), counts, store)
