"""Converts OpenAI's and ShareGPT's messages to the form that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fp8cli.data.examples import Chat
from fp8cli.data.readers.records import is_blank, past_limit
from fp8cli.errors import Fp8Error
from fp8cli.limits import json_excess

REASONING = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def text_of(location: str, name: str, value: Any) -> str:
    """Return the value of the field `name` as a string, and refuse one that is not valid text."""
    if type(value) is int and name != "text":  # JSON may hold an answer such as 42 as a number.
        return str(value)
    if not isinstance(value, str) or _SURROGATE.search(value):
        raise Fp8Error(f"{location}: '{name}' must be a string of valid Unicode. Fix or remove the record.")
    return value


def read_chat(location: str, prompt: list[Any], rest: Any, system: str, tools: Any) -> Chat:
    """Build a chat from the messages of `prompt` and `rest`. The loss covers only the assistant's turns in `rest`."""
    rest, tools = _list_of(location, "the messages", rest), _list_of(location, "'tools'", tools)
    messages, answers = [], []
    for index, raw in enumerate([*prompt, *rest]):
        message = _message(f"{location}, message {index + 1}", raw)
        if not index and system.strip() and message["role"] != "system":
            messages.append({"role": "system", "content": system})
        has_content = message["content"].strip() or "tool_calls" in message
        if message["role"] == "assistant" and has_content and index >= len(prompt) and raw.get("weight") != 0:
            answers.append(len(messages))
        messages.append(message)
    return Chat(location, messages, answers, tools or None)


def _list_of(location: str, what: str, value: Any) -> list[Any]:
    """Return `value` as a list. A table's cell holds one as JSON text."""
    value = [] if is_blank(value) else _parse_if_text(location, what, value)
    if not isinstance(value, list):
        raise Fp8Error(f"{location}: {what} must be a list. Fix or remove the record.")
    return value


def _parse_if_text(location: str, what: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if excess := json_excess(value):
        raise past_limit(location, excess)
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise Fp8Error(f"{location}: {what} must be JSON ({error}). Fix or remove the record.") from error


def _message(location: str, raw: Any) -> dict[str, Any]:
    fields = {name.lower(): value for name, value in raw.items()} if isinstance(raw, Mapping) else {}
    speaker = fields.get("role") or fields.get("from")
    calls = fields.get("tool_calls") or fields.get("function_call")
    if not isinstance(speaker, str) or not (calls or "content" in fields or "value" in fields):
        raise Fp8Error(f"{location}: a message needs 'role' and 'content', or 'from' and 'value'. Fix the record.")
    speaker = speaker.strip().lower()
    if speaker not in _ROLES:
        raise Fp8Error(f"{location}: '{speaker[:40]}' is no role. Use system, user, assistant or tool.")
    content = fields["value"] if fields.get("content") is None and "value" in fields else fields.get("content")
    if speaker == "function_call":
        calls, content = content, None
    elif _ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)

    message: dict[str, Any] = {"role": _ROLES[speaker], "content": _content(location, content)}
    message |= {name: fields[name] for name in ("name", "tool_call_id", *REASONING) if fields.get(name)}
    if calls := _parse_if_text(location, "a tool call", calls or None):
        message["tool_calls"] = [_tool_call(location, call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(location: str, content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else text_of(location, "content", content)
    if not all(isinstance(part, dict) and part.get("type", "text") == "text" for part in content):
        raise Fp8Error(f"{location}: the content has a part that is not text. Remove images, sound and the like.")
    return "".join(text_of(location, "text", part.get("text")) for part in content)


def _tool_call(location: str, call: Any) -> dict[str, Any]:
    """Normalize a tool call. Arguments given as JSON text are parsed, or the template would encode them twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Fp8Error(f"{location}: a tool call needs a 'name' and 'arguments'. Fix or remove the record.")
    arguments = _parse_if_text(location, "a tool call's arguments", function.get("arguments") or {})
    call_id = {"id": call["id"]} if call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
