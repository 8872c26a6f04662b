"""Turns examples into samples of tokens, for each task."""

import datetime
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8cli.data.chat.templates import ChatTemplate, Span
from fp8cli.data.examples import NO_TEXT, Chat, Classes, Document, Empty, Example, Labelled, Pair, Sample
from fp8cli.errors import Fp8Error
from fp8cli.kernels.loss.cross_entropy import IGNORED

log = logging.getLogger(__name__)

Item = TypeVar("Item")

# The tokenizer works through a group on all cores.
_GROUP_ITEMS, _GROUP_CHARACTERS = 1024, 2**20
# Text that will be truncated is first cut to this many characters a token, which no language comes near.
_CHARACTERS_PER_TOKEN = 256


class _Piece(NamedTuple):
    location: str
    text: str
    is_first: bool
    is_last: bool


class _Answered(NamedTuple):
    location: str
    text: str
    spans: list[Span]
    is_chat: bool  # the template has written the special tokens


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


class Encoder:
    def __init__(self, task: str, tokenizer: PreTrainedTokenizerBase, seq_len: int, now: datetime.datetime) -> None:
        self.task, self.tokenizer, self.seq_len = task, tokenizer, seq_len
        self.template, self.classes = ChatTemplate(tokenizer, now), Classes()
        self._longest_text = seq_len * _CHARACTERS_PER_TOKEN
        self._opening, self._closing = _special_tokens_around(tokenizer)
        if task != "causal" and seq_len <= tokenizer.num_special_tokens_to_add(pair=task == "classification"):
            raise Fp8Error(f"--seq-len {seq_len} has room for nothing but special tokens. Raise it.")

    def samples(self, examples: Iterable[Example], tally: RecordCounts) -> Iterator[Sample]:
        def counted() -> Iterator[Example]:
            for example in examples:
                tally.records += 1
                if isinstance(example, Empty):
                    tally.drop(example.location, example.why)
                else:
                    yield example

        with_answers = self._seq2seq if self.task == "seq2seq" else self._answered
        encoders: dict[type, Callable[[Any, RecordCounts], Iterator[Sample]]]
        encoders = {Document: self._documents, Pair: with_answers, Chat: with_answers, Labelled: self._labelled}
        for kind, alike in itertools.groupby(counted(), type):
            yield from encoders[kind](alike, tally)

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False
        ).input_ids

    def _documents(self, documents: Iterable[Document], tally: RecordCounts) -> Iterator[Sample]:
        """A long one becomes several samples, and nothing of it is lost."""
        is_causal = self.task == "causal"
        opening, closing = ([], []) if is_causal else (self._opening, self._closing)
        size = self.seq_len - len(opening) - len(closing)
        held: list[int] = []
        made = 0
        for group in _grouped(_pieces(documents, tally), lambda piece: len(piece.text)):
            for piece, ids in zip(group, self._ids([piece.text for piece in group]), strict=True):
                if piece.is_first:
                    held, made = self._opened(ids) if is_causal else ids, 0
                else:
                    held += ids
                if piece.is_last and is_causal:
                    held = self._ended(held)
                # The last token waits for the next piece. In a causal model, it has nothing to predict if left alone.
                end = len(held) - is_causal if piece.is_last else max(len(held) - 1, 0) // size * size
                for start in range(0, end, size):
                    made += 1
                    yield Sample(piece.location, _array(opening + held[start : start + size] + closing))
                held = held[end:]
                if piece.is_last and not made:
                    tally.drop(piece.location, "which are under two tokens long")

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _ended(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        ids = ids if end is not None and ids[-1:] == [end] else ids + self._closing
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _answered(self, examples: Iterable[Pair | Chat], tally: RecordCounts) -> Iterator[Sample]:
        def rendered(example: Pair | Chat) -> _Answered:
            if isinstance(example, Chat):
                return _Answered(example.location, *self.template.render(self._within_reach(example)), is_chat=True)
            text = example.prompt + example.completion
            return _Answered(example.location, text, [(len(example.prompt), len(text))], is_chat=False)

        for group in _grouped(map(rendered, examples), lambda item: len(item.text)):
            for item, (ids, learnt) in zip(group, self._with_masks(group), strict=True):
                was_cut = len(item.text) > self._longest_text
                if not item.is_chat:
                    opened = self._opened(ids)
                    ended = opened if was_cut else self._ended(opened)
                    learnt = np.pad(learnt, (len(opened) - len(ids), 0))
                    ids, learnt = ended, np.pad(learnt, (0, len(ended) - len(opened)), constant_values=True)
                tokens, kept = _array(ids[: self.seq_len]), learnt[: self.seq_len]
                if not kept[1:].any():
                    tally.drop(item.location, "whose answer starts beyond --seq-len")
                    continue
                if was_cut or learnt[self.seq_len :].any():
                    tally.truncate(item.location)
                yield Sample(item.location, tokens, np.where(kept, tokens, IGNORED))

    def _within_reach(self, chat: Chat) -> Chat:
        """Up to the first answer that is sure to be cut off. Finding each answer takes a rendering of all before it."""
        starts = list(itertools.accumulate((len(message["content"]) for message in chat.messages), initial=0))
        last = next((at for at in chat.answers if at > self.seq_len or starts[at] > self._longest_text), None)
        if last is None:
            return chat
        return chat._replace(messages=chat.messages[: last + 1], answers=[at for at in chat.answers if at <= last])

    def _with_masks(self, group: Sequence[_Answered]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Each text's tokens, and which of them reach into an answer."""
        texts = [item.text[: self._longest_text] for item in group]
        if not self.tokenizer.is_fast:  # it gives no offsets, so each part is taken alone
            for item, text in zip(group, texts, strict=True):
                cuts = [0, *itertools.chain.from_iterable(item.spans), len(text)]
                parts = self._ids([text[start:end] for start, end in itertools.pairwise(cuts)])
                learnt = np.repeat(np.arange(len(parts)) % 2 == 1, [len(part) for part in parts])
                yield list(itertools.chain.from_iterable(parts)), learnt
            return
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for item, ids, offsets in zip(group, encoded.input_ids, encoded.offset_mapping, strict=True):
            starts, ends = np.array(offsets).reshape(-1, 2).T
            yield ids, np.any([(ends > start) & (starts < end) for start, end in item.spans], axis=0)

    def _seq2seq(self, pairs: Iterable[Pair], tally: RecordCounts) -> Iterator[Sample]:
        for group in _grouped(pairs, lambda pair: len(pair.prompt) + len(pair.completion)):
            sources = self._limited(text=[pair.prompt for pair in group])
            targets = self._limited(text_target=[pair.completion for pair in group])
            for pair, (source, source_cut), (target, target_cut) in zip(group, sources, targets, strict=True):
                if source_cut or target_cut:
                    tally.truncate(pair.location)
                labels = target["input_ids"]
                if self.tokenizer.eos_token_id not in (None, *labels) and len(labels) < self.seq_len:
                    labels = [*labels, self.tokenizer.eos_token_id]
                yield Sample(pair.location, _array(source["input_ids"]), _array(labels))

    def _labelled(self, examples: Iterable[Labelled], tally: RecordCounts) -> Iterator[Sample]:
        for is_pair, alike in itertools.groupby(examples, lambda example: example.second_text is not None):
            for group in _grouped(alike, lambda example: len(example.text) + len(example.second_text or "")):
                texts = {"text": [example.text for example in group]}
                if is_pair:
                    texts["text_pair"] = [example.second_text or "" for example in group]
                for example, (encoded, was_cut) in zip(group, self._limited(**texts), strict=True):
                    if was_cut:
                        tally.truncate(example.location)
                    label = _array([self.classes.number(example.location, example.label)])
                    segments = _array(encoded["token_type_ids"]) if is_pair and "token_type_ids" in encoded else None
                    yield Sample(example.location, _array(encoded["input_ids"]), label, segments)

    def _limited(self, **texts: list[str]) -> Iterator[tuple[dict[str, Any], bool]]:
        """Each text's encoding within `seq_len`, special tokens kept, and whether it was truncated."""
        arguments: dict[str, Any] = {name: [x[: self._longest_text] for x in values] for name, values in texts.items()}
        encoded = self.tokenizer(**arguments, verbose=False)
        for index, ids in enumerate(encoded.input_ids):
            if len(ids) <= self.seq_len:
                was_cut = any(len(values[index]) > self._longest_text for values in texts.values())
                yield {name: values[index] for name, values in encoded.items()}, was_cut
            else:
                alone = {name: values[index] for name, values in arguments.items()}
                yield dict(self.tokenizer(**alone, truncation=True, max_length=self.seq_len)), True
                self._ids([""])  # a tokenizer keeps its last call's truncation, and would be saved with it


def _array(ids: Sequence[int]) -> np.ndarray:
    return np.array(ids, dtype=np.int32)


def _special_tokens_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    bare, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def _pieces(documents: Iterable[Document], tally: RecordCounts) -> Iterator[_Piece]:
    for location, texts in documents:
        for index, (text, following) in enumerate(itertools.pairwise(itertools.chain(texts, [None]))):
            if not index and following is None and not (text or "").strip():
                tally.drop(location, NO_TEXT)
            else:
                yield _Piece(location, text or "", is_first=not index, is_last=following is None)


def _grouped(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    group, size = [], 0
    for item in items:
        group.append(item)
        size += characters(item)
        if len(group) == _GROUP_ITEMS or size >= _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group
