"""Renders a chat through the model's template, and finds the answers in the result."""

import ast
import datetime
import json
import logging
import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from fp8cli.data.examples import Chat
from fp8cli.data.messages import REASONING, text_of
from fp8cli.errors import Fp8Error, first_line

log = logging.getLogger(__name__)

Span = tuple[int, int]  # of characters

_STAND_IN = "\U000f0000"  # a private-use character
_TODAY = re.compile(r"""strftime_now\(\s*("[^"\\\n]*"|'[^'\\\n]*')\s*\)""")
_ANOTHER_TEMPLATE = "--chat-template FILE"


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime.datetime) -> None:
        """Some templates write today's date. They get `now`, so that a run which is resumed has the same tokens."""
        self.tokenizer, self.now = tokenizer, now
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        self._markers = tuple(sorted(filter(str.strip, {*added, *tokenizer.all_special_tokens}), key=len, reverse=True))
        self._sources: dict[bool, str] = {}  # by whether there are tools
        self._warned_of_tools = False

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """Each span ends with the token that ends its turn, so that the model learns to stop."""
        if not self.tokenizer.chat_template:
            raise Fp8Error(
                f"{chat.place} is a chat, and this model has no chat template. "
                f"Use the model's instruct version, or add {_ANOTHER_TEMPLATE}."
            )
        try:
            text = self._apply(chat, chat.messages)
        except Exception as error:
            raise Fp8Error(
                f"{chat.place}: the chat template refuses this chat ({first_line(error)}). "
                f"Mend the record, or add {_ANOTHER_TEMPLATE}."
            ) from error
        text_of(chat.place, "messages", text)
        spans: list[Span] = []
        for index in chat.answers:
            spans.append(self._locate(chat, index, text, spans[-1][1] if spans else 0))
        self._check_tools(chat)
        start, end = spans[-1]
        if not text[end:].strip() and not text.endswith(self._markers, start, end) and self.tokenizer.eos_token:
            text = text[:end] + self.tokenizer.eos_token
            spans[-1] = start, len(text)
        return text, spans

    def _apply(self, chat: Chat, messages: list[dict[str, Any]], prompting: bool = False) -> str:
        if bool(chat.tools) not in self._sources:
            source = self.tokenizer.get_chat_template(tools=chat.tools)
            self._sources[bool(chat.tools)] = _TODAY.sub(
                lambda call: json.dumps(self.now.strftime(ast.literal_eval(call[1]))), source
            )
        source = self._sources[bool(chat.tools)]
        return str(
            self.tokenizer.apply_chat_template(
                messages, tools=chat.tools, chat_template=source, add_generation_prompt=prompting, tokenize=False
            )
        )

    def _try(self, chat: Chat, messages: list[dict[str, Any]], prompting: bool = False) -> str:
        """Templates may refuse a part of a chat that they take whole."""
        try:
            return self._apply(chat, messages, prompting)
        except Exception:
            return ""

    def _locate(self, chat: Chat, index: int, text: str, earliest: int) -> Span:
        message = chat.messages[index]
        prompt = self._try(chat, chat.messages[:index], prompting=True)
        answered = text if index == len(chat.messages) - 1 else self._try(chat, chat.messages[: index + 1])
        turn = answered[len(prompt) :] if prompt and answered.startswith(prompt) else ""
        span = None
        if turn and text.startswith(answered):
            span = len(prompt), len(answered)
        else:
            # The template writes a turn otherwise once more follow, as those that drop earlier reasoning do.
            span = self._by_difference(chat, index, text)
            if span and text.startswith(prompt) and earliest < len(prompt) < span[0]:
                span = len(prompt), span[1]
            elif not span and turn and turn in text[earliest:]:
                span = text.index(turn, earliest), text.index(turn, earliest) + len(turn)
        written = text[span[0] : span[1]] if span else ""
        if any(call["function"]["name"] not in written for call in message.get("tool_calls", ())):
            raise Fp8Error(f"{chat.place}: the chat template leaves tool calls out. Give another: {_ANOTHER_TEMPLATE}.")
        if not span or span[0] < earliest or not written.strip():
            raise Fp8Error(f"{chat.place}: the chat template leaves an answer out. Add {_ANOTHER_TEMPLATE}.")
        # What follows the end of the turn is the template's to write, not the model's.
        return span[0], span[0] + len(written.rstrip()) if written.rstrip().endswith(self._markers) else span[1]

    def _by_difference(self, chat: Chat, index: int, text: str) -> Span | None:
        """What changes when the answer is replaced, and the marker that follows it."""
        kept = {name: value for name, value in chat.messages[index].items() if name not in ("tool_calls", *REASONING)}
        other = self._try(chat, [*chat.messages[:index], {**kept, "content": _STAND_IN}, *chat.messages[index + 1 :]])
        if _STAND_IN not in other:
            return None
        start = _common_start(text, other)
        end = len(text) - _common_start(text[start:][::-1], other[start:][::-1])
        rest = text[end:].lstrip()
        marker = next((marker for marker in self._markers if rest.startswith(marker)), None)
        return start, len(text) - len(rest) + len(marker) if marker else end

    def _check_tools(self, chat: Chat) -> None:
        if chat.tools and not self._warned_of_tools and "tools" not in self._sources[True]:
            self._warned_of_tools = True
            log.warning("%s: the chat template does not show 'tools' to the model.", chat.place)


def _common_start(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))
