"""Renders each learnt answer after the prompt that a server would build for it.

The prompt is the template's generation prompt for the messages before the answer. The answer is what the template
writes for it when it is the last message. A whole chat's rendering serves for neither, since many templates rewrite a
turn once another follows.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8cli.data.chat.messages import REASONING
from fp8cli.data.chat.reasoning import inline_thought
from fp8cli.data.chat.stops import EndedAnswer, StopFinder
from fp8cli.data.chat.templates import ANOTHER_TEMPLATE, MARKER, ChatTemplate, common_prefix_length
from fp8cli.data.examples import Chat, Message, Span
from fp8cli.data.report import Note, Notes
from fp8cli.errors import Fp8Error, first_line

# A tag, a word or a character. Two renderings are compared in these units, so that no tag is cut in two.
_UNIT = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)

_NO_PROMPT = Note("warning", "the chat template has no generation prompt for an answer, which is not learnt")
_NO_PLACE = Note(
    "warning",
    "the chat template leaves a reasoning field out, so it is not learnt. To learn it, put it in the answer in <think> "
    f"tags, or add {ANOTHER_TEMPLATE}",
)
_THINKING_IS_OFF = Note(
    "warning",
    "the generation prompt turns thinking off, so the reasoning is not learnt. To learn it, turn thinking on in "
    "the record's chat_template_kwargs, as with enable_thinking",
)
_LOST_PART = Note("warning", "the chat template rewrites an answer with a marked part, so none of it is learnt")


class Turn(NamedTuple):
    """What a server sends, and what the model should generate from there."""

    message: int  # the answer's index in the chat
    prompt: str
    answer: EndedAnswer
    masked: Sequence[Span] = ()  # the parts of the answer that are not learnt


class _Text(NamedTuple):
    """An answer's reasoning or its words, with the spans of it that are not learnt."""

    text: str
    masked: Sequence[Span]


class TurnRenderer:
    """Renders the answers of one chat."""

    def __init__(self, template: ChatTemplate, stops: StopFinder, chat: Chat, notes: Notes) -> None:
        self._template, self._stops, self._notes = template, stops, notes
        self._as_read, self.chat = chat.messages, template.adapted(chat)

    def prompt(self, index: int) -> str | None:
        """Return the generation prompt for answer `index`. A template may have none, as for an opening greeting."""
        prompt = self._template.try_render(self.chat, self.chat.messages[:index], prompting=True)
        if prompt is None:
            self._render(self.chat.messages[: max(self.chat.answers) + 1])  # The fault may be the whole chat's.
            self._notes.append(_NO_PROMPT)
        return prompt

    def turns(self, index: int, prompt: str) -> Iterator[Turn]:
        """Yield the turn for answer `index`, or two if the template writes a tool's result into the middle of it."""
        message = self._as_read[index]
        reasoning, words = self._reasoning_and_words(message, self.chat.answers[index])
        is_call, after_results = "tool_calls" in message, index + 1
        while after_results < len(self._as_read) and self._as_read[after_results]["role"] == "tool":
            after_results += 1
        has_results = is_call and after_results > index + 1
        if not (has_results and words.text.strip() and self._template.puts_words_after_results):
            answer = self._answer(index, prompt, reasoning.text, words.text)
            yield from self._turn(index, prompt, answer, is_call, reasoning, words)
            return
        yield from self._turn(index, prompt, self._answer(index, prompt, reasoning.text, ""), True, reasoning)
        messages = self.chat.messages[:after_results]
        marked = [*messages[:index], messages[index] | {"content": MARKER}, *messages[index + 1 :]]
        up_to_words = self._render(marked).partition(MARKER)[0]
        yield from self._turn(index, up_to_words, self._render(messages)[len(up_to_words) :], False, words)

    def _turn(self, index: int, prompt: str, answer: str, is_call: bool, *texts: _Text) -> Iterator[Turn]:
        """End the answer with its stop token, and find its masked parts. `texts` are in the answer's order."""
        ended, masked, at = self._stops.end(answer, is_call, self.chat.options), [], 0
        inside = ended.text.removesuffix(ended.stop or "")
        for text, spans in texts if any(text.masked for text in texts) else ():
            stripped, lead = text.strip(), len(text) - len(text.lstrip())
            # Words stand before a tool call and after any header, whose text may be the same as short words.
            is_last = text is texts[-1].text and not is_call
            start = inside.rfind(stripped, at) if is_last else inside.find(stripped, at)
            if start < 0 and spans:
                self._notes.append(_LOST_PART)
                return
            at = max(at, start + len(stripped) if start >= 0 else 0)
            masked += [(start + max(a - lead, 0), min(start + b - lead, at)) for a, b in spans if stripped]
        yield Turn(index, prompt, ended, [(start, end) for start, end in masked if start < end])

    def _reasoning_and_words(self, message: Message, masked: Sequence[Span]) -> tuple[_Text, _Text]:
        """Split off inline reasoning, unless the template has no notion of reasoning. It is then part of the words."""
        template, field = self._template, message.get(REASONING[0], "")
        thought = inline_thought(message["content"], template.thought_tags)
        if not thought or not template.knows_reasoning:
            return _Text(field, ()), _Text(message["content"], masked)

        def part(text: str, offset: int) -> _Text:
            spans = ((max(start - offset, 0), min(end - offset, len(text))) for start, end in masked)
            return _Text(text, [(start, end) for start, end in spans if start < end])

        if thought.reasoning and field.strip() not in ("", thought.reasoning):
            self._notes.append(Note("unused", "a reasoning field, beside other reasoning in tags,"))
        reasoning = part(thought.reasoning, thought.reasoning_start) if thought.reasoning else _Text(field, ())
        return reasoning, part(thought.words, thought.words_start)

    def _answer(self, index: int, prompt: str, reasoning: str, words: str) -> str:
        """Return what follows `prompt`: the reasoning, if the template has a place for it, then the words and calls."""
        tags, reasoning_text, as_read = self._template.thought_tags, reasoning.strip(), self._as_read[index]
        is_open, is_closed = (tags.is_opened_by(prompt), tags.is_closed_by(prompt)) if tags else (False, False)
        plain = {name: x for name, x in as_read.items() if name != REASONING[0]} | {"content": words}
        if reasoning_text and not is_closed:
            # A template that reads no reasoning field may still keep reasoning that stands in its own tags.
            stays_inline = tags and tags.occur_in(as_read["content"]) and not self._template.reads_reasoning
            message = as_read if stays_inline else plain | {REASONING[0]: reasoning}
            only_in_prompt, answer = self._continuation(index, prompt, message)
            # Even in tags that are not known, a prompt has closed the thought if the answer repeats the prompt's end.
            is_closed = not is_open and bool(only_in_prompt.strip()) and only_in_prompt.strip() in answer
            if not is_closed and answer.count(reasoning_text) > words.count(reasoning_text):
                return tags.without_opening(answer) if tags and is_open else answer
        _, answer = self._continuation(index, prompt, plain)
        if reasoning_text and (is_closed or not tags):
            self._notes.append(_THINKING_IS_OFF if is_closed else _NO_PLACE)
        if not tags:
            return answer
        if is_closed:
            return tags.without_empty_thought(answer)
        if reasoning_text or (is_open and not answer.lstrip().startswith(tags.closing.strip())):
            # The template cuts reasoning from every turn, or leaves open the thought that its prompt began.
            return (
                f"{'' if is_open else tags.opening}{reasoning_text}{tags.closing}{tags.without_empty_thought(answer)}"
            )
        return answer

    def _continuation(self, index: int, prompt: str, message: Message) -> tuple[str, str]:
        """Return what only the generation prompt has at its end, and what the template writes for `message`."""
        history, message = self.chat.messages[:index], self._template.adapted_message(message)
        finished = self._render([*history, message])
        if finished.startswith(prompt):
            return "", finished[len(prompt) :]
        if history:
            # The two may differ far back, as where a system prompt moves. Only their ends are compared.
            marked = [*history[:-1], history[-1] | {"content": MARKER}]
            render = functools.partial(self._template.try_render, self.chat)
            texts = render(marked, prompting=True) or "", render([*marked, message]) or ""
            if all(MARKER in text for text in texts):
                prompt, finished = (text.rpartition(MARKER)[2] for text in texts)
        units = _UNIT.findall(prompt)
        shared = sum(map(len, units[: common_prefix_length(units, _UNIT.findall(finished))]))
        return prompt[shared:], finished[shared:]

    def _render(self, messages: list[Message]) -> str:
        try:
            return self._template.render(self.chat, messages)
        except Exception as error:
            raise Fp8Error(
                f"{self.chat.location}: the chat template refuses this chat ({first_line(error)}). "
                f"Fix the record, or add {ANOTHER_TEMPLATE}."
            ) from error
