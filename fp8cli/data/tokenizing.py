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

# Texts are tokenized in groups, which the tokenizer spreads over all cores.
_GROUP_ITEMS, _GROUP_CHARACTERS = 1024, 2**20
# Text that will be truncated is first cut to this many characters per token. No language comes near that.
_CHARACTERS_PER_TOKEN = 256


class _Piece(NamedTuple):
    location: str
    text: str
    is_first: bool
    is_last: bool


class _Rendered(NamedTuple):
    location: str
    text: str
    spans: list[Span]  # the answers in `text`
    is_chat: bool  # If so, the template has written the special tokens.


class RecordCounts:
    """Counts of the records that were read, dropped and truncated, so that none is lost without a warning."""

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

    def log_warnings(self, source: str) -> None:
        for why, count in self.dropped.items():
            share = f"{count:,} of {self.records:,}"
            log.warning("%s: dropped %s records, %s. The first: %s.", source, share, why, self._first_location[why])
        if self.truncated:
            share, first = f"{self.truncated:,} of {self.records:,}", self._first_location[None]
            log.warning("%s: truncated %s records to --seq-len. The first: %s.", source, share, first)


class Encoder:
    def __init__(self, task: str, tokenizer: PreTrainedTokenizerBase, seq_len: int, now: datetime.datetime) -> None:
        self.task, self.tokenizer, self.seq_len = task, tokenizer, seq_len
        self.template, self.classes = ChatTemplate(tokenizer, now), Classes()
        self._longest_text = seq_len * _CHARACTERS_PER_TOKEN
        self._prefix, self._suffix = _special_tokens_around(tokenizer)
        if task != "causal" and seq_len <= tokenizer.num_special_tokens_to_add(pair=task == "classification"):
            raise Fp8Error(f"--seq-len {seq_len} has room for nothing but special tokens. Raise it.")

    def samples(self, examples: Iterable[Example], counts: RecordCounts) -> Iterator[Sample]:
        """Yield the samples of `examples` in order, and count the records in `counts`."""

        def counted() -> Iterator[Example]:
            for example in examples:
                counts.records += 1
                if isinstance(example, Empty):
                    counts.drop(example.location, example.why)
                else:
                    yield example

        with_answers = self._seq2seq if self.task == "seq2seq" else self._with_answers
        encoders: dict[type, Callable[[Any, RecordCounts], Iterator[Sample]]]
        encoders = {Document: self._documents, Pair: with_answers, Chat: with_answers, Labelled: self._labelled}
        for kind, same_kind in itertools.groupby(counted(), type):
            yield from encoders[kind](same_kind, counts)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids

    def _documents(self, documents: Iterable[Document], counts: RecordCounts) -> Iterator[Sample]:
        """Tokenize plain texts. A long text is split into several samples and never truncated."""
        is_causal = self.task == "causal"
        prefix, suffix = ([], []) if is_causal else (self._prefix, self._suffix)
        size = self.seq_len - len(prefix) - len(suffix)
        pending: list[int] = []
        yielded = 0
        for group in _grouped(_pieces(documents, counts), lambda piece: len(piece.text)):
            for piece, ids in zip(group, self._ids([piece.text for piece in group]), strict=True):
                if piece.is_first:
                    pending, yielded = self._with_prefix(ids) if is_causal else ids, 0
                else:
                    pending += ids
                if piece.is_last and is_causal:
                    pending = self._with_eos(pending)
                # The last token waits for the next piece. Alone in a causal sample, it would have nothing to predict.
                end = len(pending) - is_causal if piece.is_last else max(len(pending) - 1, 0) // size * size
                for start in range(0, end, size):
                    yielded += 1
                    yield Sample(piece.location, _array(prefix + pending[start : start + size] + suffix))
                pending = pending[end:]
                if piece.is_last and not yielded:
                    counts.drop(piece.location, "which are under two tokens long")

    def _with_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        ids = ids if end is not None and ids[-1:] == [end] else ids + self._suffix
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _with_answers(self, examples: Iterable[Pair | Chat], counts: RecordCounts) -> Iterator[Sample]:
        """Tokenize chats and prompt-completion pairs for a causal model, with labels on the answers only."""

        def rendered(example: Pair | Chat) -> _Rendered:
            if isinstance(example, Chat):
                return _Rendered(example.location, *self.template.render(self._shortened(example)), is_chat=True)
            text = example.prompt + example.completion
            return _Rendered(example.location, text, [(len(example.prompt), len(text))], is_chat=False)

        for group in _grouped(map(rendered, examples), lambda item: len(item.text)):
            for item, (ids, loss_mask) in zip(group, self._with_masks(group), strict=True):
                was_cut = len(item.text) > self._longest_text
                if not item.is_chat:
                    prefixed = self._with_prefix(ids)
                    loss_mask = np.pad(loss_mask, (len(prefixed) - len(ids), 0))
                    ids = prefixed if was_cut else self._with_eos(prefixed)
                    loss_mask = np.pad(loss_mask, (0, len(ids) - len(prefixed)), constant_values=True)
                tokens, kept = _array(ids[: self.seq_len]), loss_mask[: self.seq_len]
                if not kept[1:].any():
                    counts.drop(item.location, "whose answer starts beyond --seq-len")
                    continue
                if was_cut or loss_mask[self.seq_len :].any():
                    counts.truncate(item.location)
                yield Sample(item.location, tokens, np.where(kept, tokens, IGNORED))

    def _shortened(self, chat: Chat) -> Chat:
        """Cut a chat after the first answer that must lie beyond `seq_len`, since each answer costs a rendering."""
        starts = list(itertools.accumulate((len(message["content"]) for message in chat.messages), initial=0))
        last = next((at for at in chat.answers if at > self.seq_len or starts[at] > self._longest_text), None)
        if last is None:
            return chat
        return chat._replace(messages=chat.messages[: last + 1], answers=[at for at in chat.answers if at <= last])

    def _with_masks(self, group: Sequence[_Rendered]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield each text's token ids, and a mask of the tokens that overlap an answer."""
        texts = [item.text[: self._longest_text] for item in group]
        if not self.tokenizer.is_fast:  # A slow tokenizer gives no offsets, so each part is tokenized alone.
            for item, text in zip(group, texts, strict=True):
                cuts = [0, *itertools.chain.from_iterable(item.spans), len(text)]
                parts = self._ids([text[start:end] for start, end in itertools.pairwise(cuts)])
                loss_mask = np.repeat(np.arange(len(parts)) % 2 == 1, [len(part) for part in parts])
                yield list(itertools.chain.from_iterable(parts)), loss_mask
            return
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for item, ids, offsets in zip(group, encoded.input_ids, encoded.offset_mapping, strict=True):
            starts, ends = np.array(offsets).reshape(-1, 2).T
            yield ids, np.any([(ends > start) & (starts < end) for start, end in item.spans], axis=0)

    def _seq2seq(self, pairs: Iterable[Pair], counts: RecordCounts) -> Iterator[Sample]:
        for group in _grouped(pairs, lambda pair: len(pair.prompt) + len(pair.completion)):
            sources = self._encode_truncated(text=[pair.prompt for pair in group])
            targets = self._encode_truncated(text_target=[pair.completion for pair in group])
            for pair, (source, source_cut), (target, target_cut) in zip(group, sources, targets, strict=True):
                if source_cut or target_cut:
                    counts.truncate(pair.location)
                labels = target["input_ids"]
                if self.tokenizer.eos_token_id not in (None, *labels) and len(labels) < self.seq_len:
                    labels = [*labels, self.tokenizer.eos_token_id]
                yield Sample(pair.location, _array(source["input_ids"]), _array(labels))

    def _labelled(self, examples: Iterable[Labelled], counts: RecordCounts) -> Iterator[Sample]:
        for is_pair, same_kind in itertools.groupby(examples, lambda example: example.second_text is not None):
            for group in _grouped(same_kind, lambda example: len(example.text) + len(example.second_text or "")):
                texts = {"text": [example.text for example in group]}
                if is_pair:
                    texts["text_pair"] = [example.second_text or "" for example in group]
                for example, (encoded, was_cut) in zip(group, self._encode_truncated(**texts), strict=True):
                    if was_cut:
                        counts.truncate(example.location)
                    label = _array([self.classes.number(example.location, example.label)])
                    segments = _array(encoded["token_type_ids"]) if is_pair and "token_type_ids" in encoded else None
                    yield Sample(example.location, _array(encoded["input_ids"]), label, segments)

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
                self._ids([""])  # A tokenizer keeps its last call's truncation, and would be saved with it.


def _array(ids: Sequence[int]) -> np.ndarray:
    return np.array(ids, dtype=np.int32)


def _special_tokens_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the special tokens that the tokenizer adds before a text, and those that it adds after."""
    bare, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def _pieces(documents: Iterable[Document], counts: RecordCounts) -> Iterator[_Piece]:
    for location, texts in documents:
        for index, (text, following) in enumerate(itertools.pairwise(itertools.chain(texts, [None]))):
            if not index and following is None and not (text or "").strip():
                counts.drop(location, NO_TEXT)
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
