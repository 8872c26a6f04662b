"""Turns examples of any kind into samples, for one task."""

import datetime
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8cli.data.chat.stops import SpecialTokens
from fp8cli.data.chat.templates import ChatTemplate
from fp8cli.data.examples import Chat, Document, Empty, Example, Labelled, Pair, Sample
from fp8cli.data.labels import label_of_array, label_to_array
from fp8cli.data.report import TRUNCATED, DataReport
from fp8cli.data.tokenizing.answers import BEYOND_SEQ_LEN, CUT_ANSWER, AnswerEncoder
from fp8cli.data.tokenizing.documents import TOO_SHORT, DocumentSplitter, pieces_of
from fp8cli.data.tokenizing.identity import tokenizer_identity
from fp8cli.data.tokenizing.plain import CHARACTERS_PER_TOKEN, PlainTokenizer, in_groups, to_array
from fp8cli.errors import Fp8Error
from fp8cli.kernels.loss.cross_entropy import IGNORED


class Encoder:
    def __init__(
        self,
        task: str,
        tokenizer: PreTrainedTokenizerBase,
        seq_len: int,
        now: datetime.datetime,
        vocabulary: float,
        model_stops: Collection[int] = (),
    ) -> None:
        """`vocabulary` is the number of tokens that the model embeds, and `model_stops` are those it stops on."""
        self.task, self.tokenizer, self.seq_len = task, tokenizer, seq_len
        self.vocabulary, self.model_stops = vocabulary, model_stops
        self.template, self.plain = ChatTemplate(tokenizer, now), PlainTokenizer(tokenizer)
        specials = SpecialTokens(tokenizer)
        self._special_ids = to_array(sorted(specials.ids.values()))
        self._answers = AnswerEncoder(self.plain, self.template, specials, seq_len, model_stops)
        self._longest_text = seq_len * CHARACTERS_PER_TOKEN
        if task != "causal" and seq_len <= tokenizer.num_special_tokens_to_add(pair=task == "classification"):
            raise Fp8Error(f"--seq-len {seq_len} has room for nothing but special tokens. Raise it.")

    @functools.cached_property
    def settings(self) -> list[Any]:
        """All that decides an example's tokens, for the cache's key."""
        sizes = self.seq_len, self.vocabulary, sorted(self.model_stops)
        return [self.task, *sizes, self.template.texts, tokenizer_identity(self.tokenizer)]

    def splitter(self) -> DocumentSplitter:
        return DocumentSplitter(self.plain, self.seq_len, self.task == "causal")

    def samples(self, examples: Iterable[Example], report: DataReport) -> list[Sample]:
        """Return the samples of a batch of examples, in order."""
        with_answers = self._seq2seq if self.task == "seq2seq" else self._with_answers
        encoders: dict[type, Callable[[Any, DataReport], Iterable[Sample]]]
        encoders = {Document: self._documents, Pair: with_answers, Chat: with_answers, Labelled: self._labelled}
        encoders[Sample] = self._tokenized
        kept = []
        for example in examples:
            if isinstance(example, Empty):
                report.drop(*example)
            else:
                kept.append(example)
        samples = (x for kind, group in itertools.groupby(kept, type) for x in encoders[kind](list(group), report))
        return self.checked(samples, report)

    def checked(self, samples: Iterable[Sample], report: DataReport) -> list[Sample]:
        """Drop samples without tokens, and count special tokens and labels.

        An unknown token is refused here, since on a GPU it would raise a device-side assertion that names no record.
        """
        kept = []
        for sample in samples:
            if len(sample.tokens) and (sample.labels is None or len(sample.labels)):
                kept.append(sample)
            else:
                report.drop(sample.location, "of which the tokenizer keeps nothing")
        if kept and self._largest_token(kept) >= self.vocabulary:
            sample = next(x for x in kept if self._largest_token([x]) >= self.vocabulary)
            raise Fp8Error(
                f"{sample.location}: the tokenizer gives the token {self._largest_token([sample])}, but the model "
                f"embeds only {self.vocabulary}. Use the tokenizer that belongs to this model."
            )
        if kept and self.task == "causal":
            tokens = np.concatenate([sample.tokens for sample in kept])
            report.special_tokens.update(np.unique(tokens[np.isin(tokens, self._special_ids)]).tolist())
        for sample in kept if self.task == "classification" else ():
            assert sample.labels is not None
            report.count_label(sample.location, label_of_array(sample.labels))
        return kept

    def _largest_token(self, samples: Sequence[Sample]) -> int:
        labels = [x.labels for x in samples if x.labels is not None and self.task != "classification"]
        return int(np.concatenate([*(x.tokens for x in samples), *labels]).max())

    def _documents(self, documents: Sequence[Document], report: DataReport) -> Iterator[Sample]:
        splitter, pieces = self.splitter(), (piece for document in documents for piece in pieces_of(document, report))
        for group in in_groups(pieces, lambda piece: len(piece.text)):
            for piece, ids in zip(group, splitter.tokenize(group), strict=True):
                yield from splitter.samples(piece, ids, report)

    def _with_answers(self, examples: Sequence[Pair | Chat], report: DataReport) -> Iterator[Sample]:
        return self._answers.samples(examples, report)

    def _tokenized(self, samples: Sequence[Sample], report: DataReport) -> Iterator[Sample]:
        """Fit records that came as tokens to `seq_len`. Like a text, one without labels is split and not truncated."""
        size = self.seq_len
        for sample in samples:
            if sample.labels is None:
                starts = range(0, len(sample.tokens) - (self.task == "causal"), size)
                yield from (sample._replace(tokens=sample.tokens[start : start + size]) for start in starts)
                if not starts:
                    report.drop(sample.location, TOO_SHORT)
            elif self.task == "causal" and (sample.labels[1:size] == IGNORED).all():
                report.drop(sample.location, BEYOND_SEQ_LEN)
            else:
                labels = sample.labels if self.task == "classification" else sample.labels[:size]
                if max(len(sample.tokens), len(labels)) > size or len(labels) < len(sample.labels):
                    report.note(sample.location, [CUT_ANSWER if self.task == "causal" else TRUNCATED])
                segments = sample.segments if sample.segments is None else sample.segments[:size]
                yield Sample(sample.location, sample.tokens[:size], labels, segments)

    def _seq2seq(self, pairs: Sequence[Pair], report: DataReport) -> Iterator[Sample]:
        sources = self._encode_truncated(text=[pair.prompt for pair in pairs])
        targets = self._encode_truncated(text_target=[pair.completion for pair in pairs])
        for pair, (source, source_cut), (target, target_cut) in zip(pairs, sources, targets, strict=True):
            if source_cut or target_cut:
                report.note(pair.location, [TRUNCATED])
            labels = target["input_ids"]
            if self.plain.eos not in (None, *labels) and len(labels) < self.seq_len:
                labels = [*labels, self.plain.eos]
            yield Sample(pair.location, to_array(source["input_ids"]), to_array(labels))

    def _labelled(self, examples: Sequence[Labelled], report: DataReport) -> Iterator[Sample]:
        for is_pair, same_kind in itertools.groupby(examples, lambda example: example.second_text is not None):
            group = list(same_kind)
            texts = {"text": [example.text for example in group]}
            if is_pair:
                texts["text_pair"] = [example.second_text or "" for example in group]
            for example, (encoded, was_cut) in zip(group, self._encode_truncated(**texts), strict=True):
                if was_cut:
                    report.note(example.location, [TRUNCATED])
                segments = to_array(encoded["token_type_ids"]) if is_pair and "token_type_ids" in encoded else None
                yield Sample(example.location, to_array(encoded["input_ids"]), label_to_array(example.label), segments)

    def _encode_truncated(self, **texts: list[str]) -> Iterator[tuple[dict[str, Any], bool]]:
        """Yield each text's encoding, truncated to `seq_len` with its special tokens kept, and whether it was cut."""
        arguments: dict[str, Any] = {name: [x[: self._longest_text] for x in values] for name, values in texts.items()}
        encoded = self.tokenizer(**arguments, verbose=False)
        for index, ids in enumerate(encoded.input_ids):
            if len(ids) <= self.seq_len:
                was_cut = any(len(values[index]) > self._longest_text for values in texts.values())
                yield {name: values[index] for name, values in encoded.items()}, was_cut
            else:
                alone = {name: values[index] for name, values in arguments.items()}
                yield dict(self.tokenizer(**alone, truncation=True, max_length=self.seq_len)), True
                self.tokenizer("")  # The backend keeps its last call's truncation, and is also called directly.
