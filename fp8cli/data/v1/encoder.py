"""Tokenizes answers as format 1 did: a chat is one sample, and every token that overlaps an answer is learnt."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fp8cli.data.examples import Chat, Pair, Sample, Span
from fp8cli.data.report import TRUNCATED, DataReport
from fp8cli.data.tokenizing.answers import BEYOND_SEQ_LEN
from fp8cli.data.tokenizing.encoder import Encoder
from fp8cli.data.tokenizing.plain import to_array
from fp8cli.data.v1.templates import WholeChatRenderer
from fp8cli.kernels.loss.cross_entropy import IGNORED


class V1Encoder(Encoder):
    @functools.cached_property
    def _chats(self) -> WholeChatRenderer:
        return WholeChatRenderer(self.template)

    def _with_answers(self, examples: Sequence[Pair | Chat], report: DataReport) -> Iterator[Sample]:
        rendered = list(map(self._render, examples))
        for example, (text, _), (ids, mask) in zip(examples, rendered, self._with_masks(rendered), strict=True):
            was_cut = len(text) > self._longest_text
            if isinstance(example, Pair):
                prefixed = self.plain.with_prefix(ids)
                mask = np.pad(mask, (len(prefixed) - len(ids), 0))
                ids = prefixed if was_cut else self.plain.with_eos(prefixed)
                mask = np.pad(mask, (0, len(ids) - len(prefixed)), constant_values=True)
            tokens, kept = to_array(ids[: self.seq_len]), mask[: self.seq_len]
            if kept[1:].any():
                report.note(example.location, [TRUNCATED] * bool(was_cut or mask[self.seq_len :].any()))
                yield Sample(example.location, tokens, np.where(kept, tokens, IGNORED))
            else:
                report.drop(example.location, BEYOND_SEQ_LEN)

    def _render(self, example: Pair | Chat) -> tuple[str, list[Span]]:
        if isinstance(example, Pair):
            text = example.prompt + example.completion
            return text, [(len(example.prompt), len(text))]
        # A chat ends after the first answer that must lie beyond `seq_len`.
        starts = list(itertools.accumulate((len(message["content"]) for message in example.messages), initial=0))
        last = next((at for at in example.answers if at > self.seq_len or starts[at] > self._longest_text), None)
        if last is not None:
            answers = {at: () for at in example.answers if at <= last}
            example = example._replace(messages=example.messages[: last + 1], answers=answers)
        return self._chats.render(example)

    def _with_masks(self, rendered: Sequence[tuple[str, list[Span]]]) -> Iterator[tuple[list[int], np.ndarray]]:
        texts = [text[: self._longest_text] for text, _ in rendered]
        if not self.tokenizer.is_fast:
            for text, (_, spans) in zip(texts, rendered, strict=True):
                cuts = [0, *itertools.chain.from_iterable(spans), len(text)]
                parts = self.plain.ids([text[start:end] for start, end in itertools.pairwise(cuts)])
                yield list(itertools.chain(*parts)), np.repeat(np.arange(len(parts)) % 2 == 1, list(map(len, parts)))
            return
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for (_, spans), ids, offsets in zip(rendered, encoded.input_ids, encoded.offset_mapping, strict=True):
            starts, ends = np.array(offsets).reshape(-1, 2).T
            yield ids, np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
