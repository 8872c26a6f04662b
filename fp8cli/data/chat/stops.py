"""Finds the token that ends an answer under a chat template, which is the token that generation must stop on."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from fp8cli.data.chat.templates import CALL, MARKER, QUESTION, RESULT, SECOND_MARKER, ChatTemplate, common_prefix_length


class SpecialTokens:
    """A tokenizer's added tokens, and where they stand in a text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        added = {token.content for token in tokenizer.added_tokens_decoder.values()} | {*tokenizer.all_special_tokens}
        self.ids: dict[str, Any] = {text: tokenizer.convert_tokens_to_ids(text) for text in added if text.strip()}
        self._lengths = sorted({len(text) for text in self.ids}, reverse=True)

    def starting(self, text: str, at: int = 0) -> str | None:
        return next((token for size in self._lengths if (token := text[at : at + size]) in self.ids), None)

    def ending(self, text: str) -> str | None:
        return next((token for size in self._lengths if (token := text[-size:]) in self.ids), None)

    def all_in(self, text: str) -> list[str]:
        return [token for at in range(len(text)) if (token := self.starting(text, at))]


class _Ending(NamedTuple):
    """How a template ends one kind of turn."""

    stop: str | None = None  # None if it has no special token for that
    appended: str = ""  # If the stop is the next speaker's marker, the text up to its end, which the turn lacks.
    boilerplate: str = ""  # what the template writes after the stop token of the last turn


class EndedAnswer(NamedTuple):
    text: str  # up to the end of its stop token
    stop: str | None  # None if neither the template nor the tokenizer has one
    spacing: str = ""  # the whitespace that the template writes after it
    is_foreign: bool = False  # The template has no stop token here, so this is the tokenizer's end token.


class StopFinder:
    def __init__(self, template: ChatTemplate, specials: SpecialTokens, model_stops: Collection[int]) -> None:
        """`model_stops` has the tokens on which the model's generation config stops already."""
        self._template, self._specials, self._eos = template, specials, template.tokenizer.eos_token
        self._known = {text for text, token in specials.ids.items() if token in model_stops or text == self._eos}
        self._endings: dict[tuple[bool, str], _Ending] = {}

    def end(self, answer: str, is_call: bool, options: Mapping[str, Any]) -> EndedAnswer:
        """Cut or extend an answer, as the template writes it last in a chat, so that it ends in its stop token."""
        words, ending = self._ending(False, options), self._ending(is_call, options)
        stops = self._known | {x.stop for x in (words, ending) if x.stop and not x.appended}
        if words.boilerplate.strip():
            answer = answer.removesuffix(words.boilerplate)
        rest, found = answer.rstrip(), None
        # Of several special tokens at the end, generation reaches only the first that it stops on.
        while token := self._specials.ending(rest):
            if token in stops:
                after = answer[len(rest) :]
                found = EndedAnswer(rest, token, after if after.isspace() else "")
            rest = rest.removesuffix(token).rstrip()
        if found:
            return found
        if ending.appended:
            return EndedAnswer(answer + ending.appended, ending.stop)
        return EndedAnswer(answer.rstrip() + (self._eos or ""), self._eos, is_foreign=True)

    def stops_early(self, answer: EndedAnswer) -> bool:
        """Return whether generation would stop inside this answer."""
        inside = answer.text.removesuffix(answer.stop or "")
        return any(stop in inside for stop in {*self._known, answer.stop} if stop)

    def _ending(self, is_call: bool, options: Mapping[str, Any]) -> _Ending:
        key = is_call, json.dumps(options, default=str) if options else ""
        if key not in self._endings:
            if len(self._endings) > 64:  # Each record may have options of its own.
                self._endings.clear()
            self._endings[key] = self._call_ending(options) if is_call else self._words_ending(options)
        return self._endings[key]

    def _words_ending(self, options: Mapping[str, Any]) -> _Ending:
        answer = {"role": "assistant", "content": MARKER}
        last = self._after_marker([answer], options)
        earlier = self._after_marker([answer, QUESTION | {"content": SECOND_MARKER}], options)
        # What only the last turn has, such as an end-of-text token, is the second choice.
        shared = last[: common_prefix_length(last, earlier)]
        if tokens := self._specials.all_in(shared) or self._specials.all_in(last):
            # A few templates go on to open the next answer, unasked. The turn has then ended at the first token.
            guess = tokens[0 if "assistant" in last.partition(tokens[0])[2] else -1]
            stop = next((token for token in tokens if token in self._known), guess)
            return _Ending(stop, boilerplate=last.partition(stop)[2])
        return self._next_speaker(last, earlier)

    def _call_ending(self, options: Mapping[str, Any]) -> _Ending:
        call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        last = self._after_marker([call], options)
        own = self._specials.ending(last.rstrip())
        # A token that closes each of several calls would stop generation after the first.
        one, two = (self._template.probe([call | {"tool_calls": [CALL] * count}], options) for count in (1, 2))
        own = own if own and two.count(own) <= one.count(own) else None
        marker = self._next_speaker(last, self._after_marker([call, RESULT], options))
        return marker if marker.stop and (not own or self._ending(False, options).appended) else _Ending(own)

    def _next_speaker(self, last: str, earlier: str) -> _Ending:
        """Return the special token that begins the next turn, from a turn's end with and without one after it."""
        following = earlier[len(last) :] if earlier.startswith(last) else ""
        marker = self._specials.starting(following.lstrip())
        return _Ending(marker, following[: following.index(marker)] + marker) if marker else _Ending()

    def _after_marker(self, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        return self._template.probe(messages, options).partition(MARKER)[2].partition(SECOND_MARKER)[0]
