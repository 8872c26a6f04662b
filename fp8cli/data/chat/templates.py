"""Renders a chat through the model's template, and finds the answers in the result."""

import ast
import contextlib
import copy
import datetime
import json
import logging
import re
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from fp8cli.data.chat.messages import REASONING, text_of
from fp8cli.data.examples import Chat
from fp8cli.errors import Fp8Error, first_line
from fp8cli.limits import DEEPEST_NESTING, LONGEST_TEMPLATE, TOO_DEEP, LimitError

log = logging.getLogger(__name__)

Span = tuple[int, int]  # of characters

_STAND_IN = "\U000f0000"  # a private-use character
_TODAY = re.compile(r"""strftime_now\(\s*("[^"\\\n]*"|'[^'\\\n]*')\s*\)""")
_BLOCKS = ("if", "for", "macro", "call", "filter", "with", "block", "generation")
_OPENING, _CLOSING = {*"([{", *_BLOCKS}, {*")]}", *(f"end{name}" for name in _BLOCKS)}
_ANOTHER_TEMPLATE = "--chat-template FILE"


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime.datetime) -> None:
        """Some templates write today's date. They get `now`, so that a run which is resumed has the same tokens."""
        self.tokenizer, self.now = tokenizer, now
        templates = tokenizer.chat_template
        for source in templates.values() if isinstance(templates, dict) else [templates]:
            if isinstance(source, str) and (excess := _excess(source)):
                raise LimitError(f"The chat template {excess}. Give another: {_ANOTHER_TEMPLATE}.")
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        self._markers = tuple(sorted(filter(str.strip, {*added, *tokenizer.all_special_tokens}), key=len, reverse=True))
        self._sources: dict[bool, str] = {}  # by whether there are tools
        # Templates for images may take content only as a list of parts, and write nothing for a string.
        self._takes_parts = False
        self._takes_parts = not self._shows(_STAND_IN) and self._shows(_as_parts(_STAND_IN))

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """Each span ends with the token that ends its turn, so that the model learns to stop."""
        if not self.tokenizer.chat_template:
            raise Fp8Error(
                f"{chat.location} is a chat, and this model has no chat template. "
                f"Use the model's instruct version, or add {_ANOTHER_TEMPLATE}."
            )
        try:
            text = self._apply(chat, chat.messages)
        except Exception as error:
            chat = chat._replace(messages=[_with_arguments_as_text(message) for message in chat.messages])
            if not (text := self._try(chat, chat.messages)):
                raise Fp8Error(
                    f"{chat.location}: the chat template refuses this chat ({first_line(error)}). "
                    f"Mend the record, or add {_ANOTHER_TEMPLATE}."
                ) from error
        text_of(chat.location, "messages", text)
        spans: list[Span] = []
        for index in chat.answers:
            spans.append(self._locate(chat, index, text, spans[-1][1] if spans else 0))
        start, end = spans[-1]
        if not text[end:].strip() and not text.endswith(self._markers, start, end) and self.tokenizer.eos_token:
            text = text[:end] + self.tokenizer.eos_token
            spans[-1] = start, len(text)
        return text, spans

    def _shows(self, content: object) -> bool:
        probe = Chat("", [{"role": "user", "content": content}], [])
        return _STAND_IN in self._try(probe, probe.messages)

    def _source(self, chat: Chat) -> str:
        if bool(chat.tools) not in self._sources:
            source = self.tokenizer.get_chat_template(tools=chat.tools)
            if chat.tools and "tools" not in source:
                log.warning("%s: the chat template does not show 'tools' to the model.", chat.location)
            self._sources[bool(chat.tools)] = _TODAY.sub(
                lambda call: json.dumps(self.now.strftime(ast.literal_eval(call[1]))), source
            )
        return self._sources[bool(chat.tools)]

    def _apply(self, chat: Chat, messages: list[dict[str, Any]], prompting: bool = False) -> str:
        if self._takes_parts:
            messages = [{**message, "content": _as_parts(message["content"])} for message in messages]
        options: dict[str, Any] = {"chat_template": self._source(chat), "add_generation_prompt": prompting}
        return str(self.tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False, **options))

    def _try(self, chat: Chat, messages: list[dict[str, Any]], prompting: bool = False) -> str:
        """Templates may refuse a part of a chat that they take whole."""
        try:
            return self._apply(chat, messages, prompting)
        except Exception:
            return ""

    def _locate(self, chat: Chat, index: int, text: str, earliest: int) -> Span:
        start, end = self._find(chat, index, text, earliest) or (0, 0)
        written = text[start:end]
        if any(call["function"]["name"] not in written for call in chat.messages[index].get("tool_calls", ())):
            raise Fp8Error(
                f"{chat.location}: the chat template leaves tool calls out. Give another: {_ANOTHER_TEMPLATE}."
            )
        if start < earliest or not written.strip():
            raise Fp8Error(
                f"{chat.location}: the chat template leaves an answer out. Give another: {_ANOTHER_TEMPLATE}."
            )
        if written.rstrip().endswith(self._markers):
            return start, start + len(written.rstrip())  # what follows is the template's to write
        return start, self._past_marker(text, end)

    def _find(self, chat: Chat, index: int, text: str, earliest: int) -> Span | None:
        prompt = self._try(chat, chat.messages[:index], prompting=True)
        answered = text if index == len(chat.messages) - 1 else self._try(chat, chat.messages[: index + 1])
        turn = answered[len(prompt) :] if prompt and answered.startswith(prompt) else ""
        if turn and text.startswith(answered):
            return len(prompt), len(answered)
        # The template writes a turn otherwise once more follow, as those that drop earlier reasoning do.
        span = self._difference(chat, index, text)
        if span is None:
            start = text.find(turn, earliest) if turn else -1
            return (start, start + len(turn)) if start >= 0 else None
        start, end = span[0], self._past_marker(text, span[1])
        if text.startswith(prompt) and earliest < len(prompt) < start:
            start = len(prompt)
        if index + 1 < len(chat.messages) and chat.messages[index + 1]["role"] == "tool":
            end = min(end, (self._difference(chat, index + 1, text) or (end,))[0])  # some put a result in its call
        return start, end

    def _difference(self, chat: Chat, index: int, text: str) -> Span | None:
        """What changes when a message is replaced."""
        kept = {name: value for name, value in chat.messages[index].items() if name not in ("tool_calls", *REASONING)}
        other = self._try(chat, [*chat.messages[:index], {**kept, "content": _STAND_IN}, *chat.messages[index + 1 :]])
        if _STAND_IN not in other:
            return None
        start = _common_start(text, other)
        return start, len(text) - _common_start(text[start:][::-1], other[start:][::-1])

    def _past_marker(self, text: str, end: int) -> int:
        rest = text[end:].lstrip()
        marker = next((marker for marker in self._markers if rest.startswith(marker)), None)
        return len(text) - len(rest) + len(marker) if marker else end


def _excess(source: str) -> str | None:
    """Say which limit a template is past, if any. Jinja's lexer does not recurse, as its parser does."""
    if len(source) > LONGEST_TEMPLATE:
        return f"is longer than the limit of {LONGEST_TEMPLATE:,} characters"
    depth, previous = 0, ""
    with contextlib.suppress(jinja2.TemplateSyntaxError):  # It matters only if a chat is rendered.
        for _, kind, text in jinja2.Environment().lex(source):
            if kind == "operator" or previous == "block_begin":
                depth += (text in _OPENING) - (text in _CLOSING)
            if depth > DEEPEST_NESTING:
                return TOO_DEEP
            previous = previous if kind == "whitespace" else kind
    return None


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """As a few templates want them."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message


def _common_start(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))
