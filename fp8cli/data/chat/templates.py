"""Renders chats through a model's template, and finds by trial the form in which it takes their parts."""

import ast
import contextlib
import datetime
import functools
import inspect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from fp8cli.data.chat.messages import REASONING
from fp8cli.data.chat.reasoning import ThoughtTags, inline_thought, tags_of
from fp8cli.data.examples import Chat, Message
from fp8cli.errors import Fp8Error
from fp8cli.limits import DEEPEST_NESTING, LONGEST_TEMPLATE, TOO_DEEP, LimitError

ANOTHER_TEMPLATE = "--chat-template FILE"
# Texts that no chat holds, to see where a template puts a message. They are ASCII, which `tojson` leaves as it is.
MARKER, SECOND_MARKER = "fp8climarkerone", "fp8climarkertwo"

QUESTION: Message = {"role": "user", "content": "Why?"}
# Mistral's templates require ids of nine characters.
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tool", "arguments": {"key": MARKER}}}
RESULT: Message = {"role": "tool", "name": "tool", "tool_call_id": CALL["id"], "content": SECOND_MARKER}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"name": MARKER, "description": "A tool.", "parameters": _PARAMETERS}

_TODAY = re.compile(r"""strftime_now\(\s*("[^"\\\n]*"|'[^'\\\n]*')\s*\)""")
_BLOCKS = ("if", "for", "macro", "call", "filter", "with", "block", "generation")
_OPENING, _CLOSING = {*"([{", *_BLOCKS}, {*")]}", *(f"end{name}" for name in _BLOCKS)}
# These would steer transformers, or replace the chat, and are no variables for the template.
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "conversations", "messages"}


class ChatTemplate:
    """A tokenizer's chat template. If it writes today's date it gets `now`, so a resumed run has the same tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime.datetime) -> None:
        self.tokenizer, self.now = tokenizer, now
        self.texts = template_texts(tokenizer)
        for text in self.texts:
            if excess := _excess(text):
                raise LimitError(f"The chat template {excess}. Give another: {ANOTHER_TEMPLATE}.")
        self.texts = list(map(self._dated, self.texts))
        self.thought_tags: ThoughtTags | None = tags_of("".join(self.texts))
        self._sources: dict[bool, str] = {}  # by whether the chat has tools
        # Multimodal templates may take content only as a list of parts, and write nothing for a string.
        self._takes_parts = False
        self._takes_parts = not self._shows({"content": MARKER}) and self._shows({"content": _as_parts(MARKER)})

    def render(self, chat: Chat, messages: Sequence[Message], prompting: bool = False) -> str:
        """Render `messages` with the chat's tools and options. `prompting` adds the generation prompt."""
        if self._takes_parts:
            messages = [x | {"content": _as_parts(x["content"])} if x["content"] is not None else x for x in messages]
        if bool(chat.tools) not in self._sources:
            self._sources[bool(chat.tools)] = self._dated(self.tokenizer.get_chat_template(tools=chat.tools))
        options: dict[str, Any] = {"chat_template": self._sources[bool(chat.tools)], "add_generation_prompt": prompting}
        # As a batch of one, a chat may also be empty.
        texts = self.tokenizer.apply_chat_template(
            [list(messages)], tools=chat.tools, tokenize=False, **options, **chat.options
        )
        return str(texts[0])

    def try_render(self, chat: Chat, messages: Sequence[Message], prompting: bool = False) -> str | None:
        """Render `messages`, or return None if the template refuses them."""
        try:
            return self.render(chat, messages, prompting)
        except Exception:
            return None

    def probe(self, messages: Sequence[Message], options: Mapping[str, Any] | None = None) -> str:
        """Render a question and then `messages`, or return "" if the template refuses them."""
        chat = Chat("", [], {}, options=options or {})
        return self.try_render(chat, [QUESTION, *map(self.adapted_message, messages)]) or ""

    def adapted(self, chat: Chat) -> Chat:
        """Return the chat in the form that this template reads."""
        if not self.texts:
            raise Fp8Error(
                f"{chat.location} is a chat, and this model has no chat template. "
                f"Use the model's instruct version, or add {ANOTHER_TEMPLATE}."
            )
        if reserved := _RESERVED & chat.options.keys() - {"documents"}:
            raise Fp8Error(f"{chat.location}: 'chat_template_kwargs' cannot set '{min(reserved)}'. Remove it.")
        tools = [x.get("function", x) for x in chat.tools] if chat.tools and self._takes_bare_tools else chat.tools
        return chat._replace(messages=[self.adapted_message(self._in_history(x)) for x in chat.messages], tools=tools)

    def adapted_message(self, message: Message) -> Message:
        if REASONING[0] in message:
            message = message | dict.fromkeys(REASONING, message[REASONING[0]])
        return _with_call_style(message, *self._call_style) if "tool_calls" in message else message

    @functools.cached_property
    def reads_reasoning(self) -> bool:
        """Whether the template writes a message's reasoning field, at least beside a tool call."""
        thought = {"role": "assistant", "content": "", REASONING[0]: SECOND_MARKER}
        answers = (thought | {"content": "Yes."}, thought | {"tool_calls": [CALL]})
        return any(SECOND_MARKER in self.probe([x], y) for x in answers for y in ({}, {"enable_thinking": True}))

    @property
    def knows_reasoning(self) -> bool:
        return bool(self.thought_tags) or self.reads_reasoning

    @functools.cached_property
    def puts_words_after_results(self) -> bool:
        """Whether the words beside a tool call are written after the tool's result, inside the same turn."""
        text = self.probe([{"role": "assistant", "content": MARKER * 2, "tool_calls": [CALL]}, RESULT])
        return text.find(MARKER * 2) > text.find(SECOND_MARKER) >= 0

    def _in_history(self, message: Message) -> Message:
        """Move inline reasoning to its field, as a server's parser would, unless the template deals with it itself."""
        if message["role"] != "assistant" or not (thought := inline_thought(message["content"], self.thought_tags)):
            return message
        tags = self.thought_tags
        has_own_tags = tags and tags.occur_in(message["content"])
        if (self._cuts_inline_reasoning or not self.reads_reasoning) if has_own_tags else not self.knows_reasoning:
            return message
        reasoning = {REASONING[0]: thought.reasoning} if thought.reasoning else {}
        return reasoning | message | {"content": thought.words}

    @functools.cached_property
    def _cuts_inline_reasoning(self) -> bool:
        opening, closing = self.thought_tags or ("", "")
        return MARKER not in self.probe([{"role": "assistant", "content": f"{opening}{MARKER}{closing}Yes."}, QUESTION])

    @functools.cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Whether a call's arguments must be JSON text, and whether its empty content must be None."""
        call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        for as_none, as_text in itertools.product((False, True), repeat=2):
            text = self.try_render(Chat("", [], {}), [QUESTION, _with_call_style(call, as_text, as_none)]) or ""
            if MARKER in text and repr({"key": MARKER}) not in text:
                return as_text, as_none
        return False, False

    @functools.cached_property
    def _takes_bare_tools(self) -> bool:
        """Whether the template shows a tool only without OpenAI's `function` wrapper."""
        wrapped, bare = (
            self.try_render(Chat("", [], {}, [tool]), [QUESTION], prompting=True) or ""
            for tool in ({"type": "function", "function": _TOOL}, _TOOL)
        )
        return MARKER in bare and MARKER not in wrapped

    def _shows(self, fields: Message) -> bool:
        return bool(self.texts) and MARKER in (self.try_render(Chat("", [], {}), [QUESTION | fields]) or "")

    def _dated(self, source: str) -> str:
        return _TODAY.sub(lambda call: json.dumps(self.now.strftime(ast.literal_eval(call[1]))), source)


def template_texts(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the tokenizer's templates. It may have none, or one each for chats with tools and without."""
    templates = tokenizer.chat_template
    return [x for x in (templates.values() if isinstance(templates, dict) else [templates]) if isinstance(x, str) and x]


def common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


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


def _with_call_style(message: Message, arguments_as_text: bool, empty_as_none: bool) -> Message:
    def with_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = list(map(with_text, message["tool_calls"])) if arguments_as_text else message["tool_calls"]
    return message | {"tool_calls": calls, "content": message["content"] or (None if empty_as_none else "")}
