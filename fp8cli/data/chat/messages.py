"""Converts OpenAI's and ShareGPT's messages to the form that chat templates take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fp8cli.data.chat.marks import DETAILS, marked_ranges, masked_spans, take_mark, without_spans
from fp8cli.data.examples import Chat, Message, Span
from fp8cli.data.readers.values import is_blank, list_of, parse_if_text, text_of
from fp8cli.data.report import Note, Notes
from fp8cli.data.unused import is_media, media_error, unused
from fp8cli.errors import Fp8Error

REASONING = ("reasoning_content", "reasoning", "thinking")  # A converted message has only the first.
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")
EMPTY_PROMPT = Note("warning", "an answer is learnt after an empty prompt")
_NOT_AN_ANSWER = Note("warning", "a turn that is not the assistant's is marked as learnt, and only its turns are")


class _Converted(NamedTuple):
    message: Message
    masked: list[Span] | None  # the spans of its content that are not learnt, or None if nothing in it is learnt


def read_chat(
    location: str, prompt: list[Any], rest: list[Any], system: str, tools: Any, options: Any, notes: Notes
) -> Chat:
    """Build a chat from the messages of `prompt` and `rest`. The loss covers only the assistant's turns in `rest`."""
    messages: list[Message] = []
    answers = {}
    for index, raw in enumerate([*prompt, *rest]):
        message, masked = _message(f"{location}, message {index + 1}", raw, notes)
        if not index and system.strip():
            if message["role"] != "system":
                messages.append({"role": "system", "content": system})
            elif message["content"].strip() != system.strip():
                notes.append(Note("unused", "the column 'system', beside a system message,"))
        if masked is not None and index >= len(prompt):
            answers[len(messages)] = masked
        messages.append(message)
    return Chat(location, messages, answers, _tools(location, tools), _options(location, options))


def _message(location: str, raw: Any, notes: Notes) -> _Converted:
    fields = {name.lower(): value for name, value in raw.items()} if isinstance(raw, Mapping) else {}
    speaker = _take(fields, ("role", "from"), notes)
    has_body = not fields.keys().isdisjoint(("content", "value", "tool_calls", "function_call", *REASONING))
    if not isinstance(speaker, str) or not has_body:
        raise Fp8Error(f"{location}: a message needs 'role' and 'content', or 'from' and 'value'. Fix the record.")
    speaker = speaker.strip().lower()
    if speaker not in ROLES:
        raise Fp8Error(f"{location}: '{speaker[:40]}' is no role. Use system, user, assistant or tool.")
    content, calls = _take(fields, ("content", "value"), notes), _take(fields, ("tool_calls", "function_call"), notes)
    if speaker == "function_call" and is_blank(calls):
        calls, content = content, None
    mark = take_mark(location, fields, notes)
    text, thought, ranges = _content(location, content, notes)
    if not is_blank(details := _take(fields, DETAILS, notes)):
        ranges += marked_ranges(location, details, notes)

    message: Message = {"role": ROLES[speaker], "content": text}
    if (reasoning := text_of(location, "reasoning", _take(fields, REASONING, notes)) + thought).strip():
        message[REASONING[0]] = reasoning
    if not is_blank(calls) and (calls := parse_if_text(location, "a tool call", calls)):
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(location, call, notes) for call in calls]
    # The template gets the other keys, as it would from a server. Those that it ignores are named later.
    others = {name: value for name, value in fields.items() if not is_blank(value)}
    if media := next(filter(is_media, others), None):
        raise media_error(location, media)
    message |= others

    if message["role"] != "assistant":
        notes += [_NOT_AN_ANSWER] * (mark is True) + [EMPTY_PROMPT] * (message["role"] == "user" and not text.strip())
        return _Converted(message, None)
    masked = masked_spans(len(text), mark is not False, ranges)
    has_words, has_calls, has_reasoning = (
        without_spans(text, masked).strip(),
        "tool_calls" in message,
        REASONING[0] in message,
    )
    if mark is False and has_words and (has_calls or has_reasoning):
        raise Fp8Error(
            f"{location}: this turn is marked as not learnt and a part of it as learnt, which leaves its reasoning or "
            "tool calls unclear. Remove the turn's mark, and mark the parts that are not learnt."
        )
    has_more = mark is not False and (has_calls or (has_reasoning and not masked))
    return _Converted(message, masked if has_words or has_more else None)


def _take(fields: dict[str, Any], names: tuple[str, ...], notes: Notes) -> Any:
    """Remove the keys that are names for one thing, and return the first that is filled. Note another that differs."""
    values = {name: fields.pop(name) for name in names if name in fields}
    filled = {name: value for name, value in values.items() if not is_blank(value)}
    first = next(iter((filled or values).values()), None)
    notes += [unused("the message key", name) for name, value in filled.items() if value != first]
    return first


def _content(location: str, content: Any, notes: Notes) -> tuple[str, str, list[tuple[Span, bool]]]:
    """Return a message's text, the reasoning among its parts, and the span and verdict of each part that has a mark."""
    if not isinstance(content, list):
        return text_of(location, "content", content), "", []
    texts, thoughts, ranges, at = [], [], [], 0
    for part in content:
        fields = {name.lower(): value for name, value in part.items()} if isinstance(part, Mapping) else {"text": part}
        kind = str(fields.pop("type", None) or "text")
        if media := next(filter(is_media, [kind, *(name for name in fields if not is_blank(fields[name]))]), None):
            raise media_error(location, media)
        keys = (*REASONING, *_TEXT_KEYS) if kind in REASONING else _TEXT_KEYS
        if kind not in _TEXT_PARTS + REASONING or fields.keys().isdisjoint(keys):
            raise Fp8Error(
                f"{location}: a part of the content is not text (its type is '{kind[:40]}', with the keys "
                f"{str(list(fields))[:80]}). Write parts as " + '{"type": "text", "text": "..."}.'
            )
        text, mark = text_of(location, "text", _take(fields, keys, notes)), take_mark(location, fields, notes)
        notes += [unused("the content key", name) for name, value in fields.items() if not is_blank(value)]
        if kind in REASONING and mark is False:
            notes.append(Note("info", "reasoning that is marked as not learnt is left out"))
        elif kind in REASONING:
            thoughts.append(text)
        else:
            ranges += [((at, at + len(text)), mark)] if mark is not None else []
            texts.append(text)
            at += len(text)
    return "".join(texts), "".join(thoughts), ranges


def _tool_call(location: str, call: Any, notes: Notes) -> dict[str, Any]:
    """Normalize a tool call. Arguments given as JSON text are parsed, or the template would encode them twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Fp8Error(f"{location}: a tool call needs a 'name' and 'arguments'. Fix or remove the record.")
    fields = call | function
    arguments = _take(fields, ("arguments", "parameters", "args"), notes)
    arguments = {} if is_blank(arguments) else parse_if_text(location, "a tool call's arguments", arguments)
    others = [name for name in fields if name not in ("id", "type", "function", "name") and not is_blank(fields[name])]
    notes += [unused("the tool call key", name) for name in others]
    call_id = {"id": call["id"]} if call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(location: str, value: Any) -> list[Any] | None:
    """Return the tools as OpenAI's API takes them, and so as a server gives them to the template."""
    value = None if is_blank(value) else parse_if_text(location, "'tools'", value)
    listed = [value] if isinstance(value, dict) else list_of(location, "'tools'", value)
    tools = [parse_if_text(location, "a tool", tool) for tool in listed]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Fp8Error(f"{location}: each of 'tools' must be an object with a 'name'. Fix or remove the record.")
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools] or None


def _options(location: str, value: Any) -> dict[str, Any]:
    options = {} if is_blank(value) else parse_if_text(location, "'chat_template_kwargs'", value)
    if not isinstance(options, dict):
        raise Fp8Error(f"{location}: 'chat_template_kwargs' must be an object. Fix or remove the record.")
    return {name: option for name, option in options.items() if option is not None}
