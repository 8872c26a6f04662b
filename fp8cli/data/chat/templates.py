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

Span = tuple[int, int]  # start and end, in characters

_PLACEHOLDER = "\U000f0000"  # A private-use character, to see where a template puts a message.
_TODAY = re.compile(r"""strftime_now\(\s*("[^"\\\n]*"|'[^'\\\n]*')\s*\)""")
_BLOCKS = ("if", "for", "macro", "call", "filter", "with", "block", "generation")
_OPENING, _CLOSING = {*"([{", *_BLOCKS}, {*")]}", *(f"end{name}" for name in _BLOCKS)}
_ANOTHER_TEMPLATE = "--chat-template FILE"


class ChatTemplate:
    """A tokenizer's chat template. If it writes today's date it gets `now`, so a resumed run has the same tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime.datetime) -> None:
        self.tokenizer, self.now = tokenizer, now
        templates = tokenizer.chat_template
        for source in templates.values() if isinstance(templates, dict) else [templates]:
            if isinstance(source, str) and (excess := _excess(source)):
                raise LimitError(f"The chat template {excess}. Give another: {_ANOTHER_TEMPLATE}.")
        special = {token.content for token in tokenizer.added_tokens_decoder.values()} | {*tokenizer.all_special_tokens}
        self._special_tokens = tuple(sorted(filter(str.strip, special), key=len, reverse=True))
        self._sources: dict[bool, str] = {}  # the template's text, by whether the chat has tools
        # Multimodal templates may take content only as a list of parts, and write nothing for a string.
        self._takes_parts = False
        self._takes_parts = not self._renders(_PLACEHOLDER) and self._renders(_as_parts(_PLACEHOLDER))

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """Return the chat's text and its answers' spans. Each includes the end-of-turn token, so the model stops."""
        if not self.tokenizer.chat_template:
            raise Fp8Error(
                f"{chat.location} is a chat, and this model has no chat template. "
                f"Use the model's instruct version, or add {_ANOTHER_TEMPLATE}."
            )
        try:
            text = self._apply(chat, chat.messages)
        except Exception as error:
            chat = chat._replace(messages=[_with_arguments_as_text(message) for message in chat.messages])
            if not (text := self._try_apply(chat, chat.messages)):
                raise Fp8Error(
                    f"{chat.location}: the chat template refuses this chat ({first_line(error)}). "
                    f"Fix the record, or add {_ANOTHER_TEMPLATE}."
                ) from error
        text_of(chat.location, "messages", text)
        spans: list[Span] = []
        for index in chat.answers:
            spans.append(self._locate(chat, index, text, spans[-1][1] if spans else 0))
        start, end = spans[-1]
        if not text[end:].strip() and not text.endswith(self._special_tokens, start, end) and self.tokenizer.eos_token:
            text = text[:end] + self.tokenizer.eos_token
            spans[-1] = start, len(text)
        return text, spans

    def _renders(self, content: object) -> bool:
        probe = Chat("", [{"role": "user", "content": content}], [])
        return _PLACEHOLDER in self._try_apply(probe, probe.messages)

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

    def _try_apply(self, chat: Chat, messages: list[dict[str, Any]], prompting: bool = False) -> str:
        """Render `messages`, or return "" on any error. A template may refuse a part of a chat that it takes whole."""
        try:
            return self._apply(chat, messages, prompting)
        except Exception:
            return ""

    def _locate(self, chat: Chat, index: int, text: str, earliest: int) -> Span:
        """Return the span of answer `index` with its end-of-turn token. Refuse a template that leaves it out."""
        start, end = self._find(chat, index, text, earliest) or (0, 0)
        answer = text[start:end]
        lacks_calls = any(call["function"]["name"] not in answer for call in chat.messages[index].get("tool_calls", ()))
        if lacks_calls or start < earliest or not answer.strip():
            what = "tool calls" if lacks_calls else "an answer"
            raise Fp8Error(f"{chat.location}: the chat template leaves {what} out. Give another: {_ANOTHER_TEMPLATE}.")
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
        start = _common_prefix_length(text, other)
        return start, len(text) - _common_prefix_length(text[start:][::-1], other[start:][::-1])

    def _past_special_token(self, text: str, end: int) -> int:
        rest = text[end:].lstrip()
        token = next((token for token in self._special_tokens if rest.startswith(token)), None)
        return len(text) - len(rest) + len(token) if token else end


def _excess(source: str) -> str | None:
    """Say which limit a template is past, if any. This uses Jinja's lexer, which unlike its parser does not recurse."""
    if len(source) > LONGEST_TEMPLATE:
        return f"is longer than the limit of {LONGEST_TEMPLATE:,} characters"
    depth, previous = 0, ""
    with contextlib.suppress(jinja2.TemplateSyntaxError):  # A syntax error matters only if a chat is rendered.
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
    """Return a copy of `message` with its tool calls' arguments as JSON text, which a few templates require."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message


def _common_prefix_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
