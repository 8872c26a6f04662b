"""Tokenizes chats and prompt-completion pairs for a causal model, with labels on the answers only."""

import bisect
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8cli.data.chat.stops import SpecialTokens
from fp8cli.data.chat.templates import ChatTemplate
from fp8cli.data.chat.transcripts import ChatRenderer, RenderedChat, Transcript
from fp8cli.data.examples import Chat, Pair, Sample, Span
from fp8cli.data.report import DataReport, Note, Notes
from fp8cli.data.tokenizing.plain import CHARACTERS_PER_TOKEN, PlainTokenizer, in_groups, to_array
from fp8cli.kernels.loss.cross_entropy import IGNORED

BEYOND_SEQ_LEN = "whose answer starts beyond --seq-len"
CUT_ANSWER = Note("truncated", ", and an answer that is cut does not teach the model to stop")

_START, _END = operator.itemgetter(0), operator.itemgetter(1)
_USUAL_CHARACTERS_PER_TOKEN = 4


class _Tokens(NamedTuple):
    ids: list[int]
    is_learnt: np.ndarray  # bool, one for each token


class AnswerEncoder:
    def __init__(
        self,
        plain: PlainTokenizer,
        template: ChatTemplate,
        specials: SpecialTokens,
        seq_len: int,
        stops: Collection[int],
    ) -> None:
        """`stops` has the tokens on which the model's generation config stops."""
        self._plain, self._seq_len, self._longest_text = plain, seq_len, seq_len * CHARACTERS_PER_TOKEN
        self._chats = ChatRenderer(template, specials, stops, self._fits)

    def samples(self, examples: Sequence[Pair | Chat], report: DataReport) -> Iterator[Sample]:
        notes: list[Notes] = [[] for _ in examples]
        rendered = list(map(self._render, examples, notes))
        groups = in_groups((each for x in rendered for each in x.transcripts), lambda each: len(each.text))
        tokenized = itertools.chain.from_iterable(map(self._tokenize, groups))
        for example, own_notes, (transcripts, stop_tokens, is_cut) in zip(examples, notes, rendered, strict=True):
            samples = []
            for transcript in transcripts:
                is_whole = len(transcript.text) <= self._longest_text
                for tokens in next(tokenized):
                    ids, is_learnt = (
                        self._with_special_tokens(tokens, is_whole) if isinstance(example, Pair) else tokens
                    )
                    is_cut |= not is_whole or bool(is_learnt[self._seq_len :].any())
                    kept, is_learnt = to_array(ids[: self._seq_len]), is_learnt[: self._seq_len]
                    if is_learnt[1:].any():
                        samples.append(Sample(example.location, kept, np.where(is_learnt, kept, IGNORED)))
            if samples:
                report.stop_tokens |= stop_tokens
                own_notes += [CUT_ANSWER] * is_cut
            else:
                own_notes.append(Note("dropped", BEYOND_SEQ_LEN if is_cut else "which have no answer to learn"))
            report.note(example.location, own_notes)
            yield from samples

    def _render(self, example: Pair | Chat, notes: Notes) -> RenderedChat:
        if isinstance(example, Chat):
            return self._chats.render(example, notes)
        text = example.prompt + example.completion
        stop_tokens = set() if self._plain.eos is None else {self._plain.eos}
        return RenderedChat([Transcript(text, [(len(example.prompt), len(text))], [])], stop_tokens, False)

    def _fits(self, prompt: str) -> bool:
        """Return whether a prompt may be shorter than `seq_len`. Only a long one is worth tokenizing to see."""
        if len(prompt) <= _USUAL_CHARACTERS_PER_TOKEN * self._seq_len:
            return True
        return len(prompt) <= self._longest_text and len(self._plain.ids([prompt])[0]) < self._seq_len

    def _with_special_tokens(self, tokens: _Tokens, with_eos: bool) -> _Tokens:
        """Add to a pair what a chat's template would have written. The end token is learnt."""
        prefixed = self._plain.with_prefix(tokens.ids)
        ids = self._plain.with_eos(prefixed) if with_eos else prefixed
        before, after = np.zeros(len(prefixed) - len(tokens.ids), bool), np.ones(len(ids) - len(prefixed), bool)
        return _Tokens(ids, np.concatenate([before, tokens.is_learnt, after]))

    def _tokenize(self, transcripts: Sequence[Transcript]) -> Iterator[list[_Tokens]]:
        """Yield each transcript's sequences. There is one, unless a token would straddle the start of an answer."""
        tokenizer, texts = self._plain.tokenizer, [x.text[: self._longest_text] for x in transcripts]
        if not tokenizer.is_fast:
            yield from ([self._in_parts(x._replace(text=text))] for x, text in zip(transcripts, texts, strict=True))
            return
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for transcript, text, ids, offsets in zip(
            transcripts, texts, encoded.input_ids, encoded.offset_mapping, strict=True
        ):
            joint, sequences = _Tokens(ids, np.zeros(len(ids), bool)), []
            for start, end in transcript.answers:
                first, last = (
                    bisect.bisect_right(offsets, start, key=_END),
                    bisect.bisect_left(offsets, end, key=_START),
                )
                straddles = first < len(ids) and offsets[first][0] < start
                if straddles and (apart := self._apart(text[:end], start, transcript.masked, ids[:last])):
                    sequences.append(apart)
                else:
                    joint.is_learnt[first:last] = True
            _mask(joint.is_learnt, offsets, transcript.masked)
            yield [joint, *sequences] if joint.is_learnt.any() or not sequences else sequences

    def _apart(self, text: str, start: int, masked: Sequence[Span], joint: list[int]) -> _Tokens | None:
        """Tokenize a prompt by itself, as a server does, and then the answer that begins at `start`.

        Some tokenizers put a space before a text, so the answer is also tried behind a token that is then dropped. The
        result is None if no way spells the same text as the `joint` tokens do.
        """
        tokenizer, (prompt,) = self._plain.tokenizer, self._plain.ids([text[:start]])
        for lead in ("", tokenizer.eos_token or "", "\n"):
            encoded = tokenizer(
                lead + text[start:], add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            skipped = len(self._plain.ids([lead])[0])
            ids = prompt + encoded.input_ids[skipped:]
            if tokenizer.decode(ids) == tokenizer.decode(joint):
                is_learnt, shift = np.arange(len(ids)) >= len(prompt), len(lead) - start
                spans = [(first + shift, end + shift) for first, end in masked]
                _mask(is_learnt[len(prompt) :], encoded.offset_mapping[skipped:], spans)
                return _Tokens(ids, is_learnt)
        return None

    def _in_parts(self, transcript: Transcript) -> _Tokens:
        """Tokenize each part alone, since a slow tokenizer gives no offsets."""
        text, answers, masked = transcript
        parts = list(itertools.pairwise(sorted({0, len(text), *itertools.chain(*answers, *masked)})))
        ids = self._plain.ids([text[start:end] for start, end in parts])
        is_learnt = [_covers(answers, start) and not _covers(masked, start) for start, _ in parts]
        return _Tokens(list(itertools.chain(*ids)), np.repeat(is_learnt, list(map(len, ids))))


def _mask(is_learnt: np.ndarray, offsets: Sequence[Span], masked: Sequence[Span]) -> None:
    """Unmark the tokens that end inside a masked span. A token's leading space belongs to the text before it."""
    for start, end in masked:
        is_learnt[bisect.bisect_right(offsets, start, key=_END) : bisect.bisect_right(offsets, end, key=_END)] = False


def _covers(spans: Sequence[Span], at: int) -> bool:
    return any(start <= at < end for start, end in spans)
