"""Brings OpenAI's and ShareGPT's messages into the one form that chat templates take."""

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
    if type(value) is int and name != "text":  # an answer such as 42, which JSON holds as a number
        return str(value)
    if not isinstance(value, str) or _SURROGATE.search(value):
        raise Fp8Error(f"{location}: '{name}' must be a string of valid Unicode. Mend or remove the record.")
    return value


def read_chat(location: str, prompt: list[Any], rest: Any, system: str, tools: Any) -> Chat:
    """The answers in `rest` are to be learnt, and those in `prompt` are not."""
    rest, tools = _list_of(location, "the messages", rest), _list_of(location, "'tools'", tools)
    messages, answers = [], []
    for index, written in enumerate([*prompt, *rest]):
        message = _message(f"{location}, message {index + 1}", written)
        if not index and system.strip() and message["role"] != "system":
            messages.append({"role": "system", "content": system})
        says_something = message["content"].strip() or "tool_calls" in message
        if message["role"] == "assistant" and says_something and index >= len(prompt) and written.get("weight") != 0:
            answers.append(len(messages))
        messages.append(message)
    return Chat(location, messages, answers, tools or None)


def _list_of(location: str, what: str, value: Any) -> list[Any]:
    """A table holds a list as JSON text."""
    value = [] if is_blank(value) else _parsed(location, what, value)
    if not isinstance(value, list):
        raise Fp8Error(f"{location}: {what} must be a list. Mend or remove the record.")
    return value


def _parsed(location: str, what: str, value: Any) -> Any:
    if isinstance(value, str) and (excess := json_excess(value)):
        raise past_limit(location, excess)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Fp8Error(f"{location}: {what} must be JSON ({error}). Mend or remove the record.") from error


def _message(location: str, written: Any) -> dict[str, Any]:
    fields = {name.lower(): value for name, value in written.items()} if isinstance(written, Mapping) else {}
    speaker = fields.get("role") or fields.get("from")
    calls = fields.get("tool_calls") or fields.get("function_call")
    if not isinstance(speaker, str) or not (calls or "content" in fields or "value" in fields):
        raise Fp8Error(f"{location}: a message needs 'role' and 'content', or 'from' and 'value'. Mend the record.")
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
    if calls := _parsed(location, "a tool call", calls or None):
        message["tool_calls"] = [_tool_call(location, call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(location: str, content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else text_of(location, "content", content)
    if not all(isinstance(part, dict) and part.get("type", "text") == "text" for part in content):
        raise Fp8Error(f"{location}: the content has a part that is not text. Remove images, sound and the like.")
    return "".join(text_of(location, "text", part.get("text")) for part in content)


def _tool_call(location: str, call: Any) -> dict[str, Any]:
    """OpenAI writes the arguments as JSON text. Templates write them as JSON themselves, and would do so twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Fp8Error(f"{location}: a tool call needs a 'name' and 'arguments'. Mend or remove the record.")
    arguments = _parsed(location, "a tool call's arguments", function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
