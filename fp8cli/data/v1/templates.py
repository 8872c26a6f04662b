"""Renders a whole chat at once, as format 1 did, and finds the answers in the result."""

import copy
import json
from typing import Any

from fp8cli.data.chat.messages import REASONING
from fp8cli.data.chat.stops import SpecialTokens
from fp8cli.data.chat.templates import ChatTemplate, common_prefix_length
from fp8cli.data.examples import Chat, Span
from fp8cli.errors import Fp8Error

_PLACEHOLDER = "\U000f0000"  # A private-use character, to see where a template puts a message.


class WholeChatRenderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._eos = template, template.tokenizer.eos_token
        self._special_tokens = tuple(sorted(SpecialTokens(template.tokenizer).ids, key=len, reverse=True))

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """Return the chat's text and its answers' spans. Each includes the end-of-turn token, so the model stops."""
        if not (text := self._try_apply(chat, chat.messages)):
            chat = chat._replace(messages=[_with_arguments_as_text(message) for message in chat.messages])
            text = self._try_apply(chat, chat.messages)
        spans: list[Span] = []
        for index in chat.answers:
            spans.append(self._locate(chat, index, text, spans[-1][1] if spans else 0))
        start, end = spans[-1]
        if not text[end:].strip() and not text.endswith(self._special_tokens, start, end) and self._eos:
            text = text[:end] + self._eos
            spans[-1] = start, len(text)
        return text, spans

    def _try_apply(self, chat: Chat, messages: list[dict[str, Any]], prompting: bool = False) -> str:
        return (self._template.try_render(chat, messages, prompting) or "") if messages else ""

    def _locate(self, chat: Chat, index: int, text: str, earliest: int) -> Span:
        """Return the span of answer `index` with its end-of-turn token. Refuse a template that leaves it out."""
        start, end = self._find(chat, index, text, earliest) or (0, 0)
        answer = text[start:end]
        if start < earliest or not answer.strip():
            raise Fp8Error(f"{chat.location}, or the chat template, is not as it was when the run began. Restore it.")
        if answer.rstrip().endswith(self._special_tokens):
            return start, start + len(answer.rstrip())  # The template writes what follows, not the model.
        return start, self._past_special_token(text, end)

    def _find(self, chat: Chat, index: int, text: str, earliest: int) -> Span | None:
        """Find answer `index` in `text`, from `earliest` on, by rendering the chat up to it and then through it."""
        prompt = self._try_apply(chat, chat.messages[:index], prompting=True)
        answered = text if index == len(chat.messages) - 1 else self._try_apply(chat, chat.messages[: index + 1])
        turn = answered[len(prompt) :] if prompt and answered.startswith(prompt) else ""
        if turn and text.startswith(answered):
            return len(prompt), len(answered)
        # This template rewrites a turn when later ones follow, for example to drop earlier reasoning.
        span = self._difference(chat, index, text)
        if span is None:
            start = text.find(turn, earliest) if turn else -1
            return (start, start + len(turn)) if start >= 0 else None
        start, end = span[0], self._past_special_token(text, span[1])
        if text.startswith(prompt) and earliest < len(prompt) < start:
            start = len(prompt)
        if index + 1 < len(chat.messages) and chat.messages[index + 1]["role"] == "tool":
            # Some templates write a tool's result inside its call.
            end = min(end, (self._difference(chat, index + 1, text) or (end,))[0])
        return start, end

    def _difference(self, chat: Chat, index: int, text: str) -> Span | None:
        """Return the span of `text` that changes when message `index` is replaced by a placeholder."""
        kept = {name: value for name, value in chat.messages[index].items() if name not in ("tool_calls", *REASONING)}
        changed = [*chat.messages[:index], {**kept, "content": _PLACEHOLDER}, *chat.messages[index + 1 :]]
        other = self._try_apply(chat, changed)
        if _PLACEHOLDER not in other:
            return None
        start = common_prefix_length(text, other)
        return start, len(text) - common_prefix_length(text[start:][::-1], other[start:][::-1])

    def _past_special_token(self, text: str, end: int) -> int:
        rest = text[end:].lstrip()
        token = next((token for token in self._special_tokens if rest.startswith(token)), None)
        return len(text) - len(rest) + len(token) if token else end


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `message` with its tool calls' arguments as JSON text, which a few templates require."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message
