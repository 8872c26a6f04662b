"""Reads records as format 1 did: with fewer columns, no marks but `"weight": 0`, and no label taken as missing."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from fp8cli.data.chat.messages import REASONING, ROLES
from fp8cli.data.examples import Chat, Example, Message
from fp8cli.data.layouts.cells import Cells
from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.layouts.forms import FORMS, Form
from fp8cli.data.readers.records import Record
from fp8cli.data.readers.values import list_of, parse_if_text, text_of
from fp8cli.data.report import DataReport
from fp8cli.errors import Fp8Error

_OPTIONAL = {
    "chat": ("system", "tools"),
    "alpaca": ("input", "context", "system", "history"),
    "prompt-completion": ("system", "tools"),
    "labelled": ("text_pair",),
}


class V1LayoutDetector(LayoutDetector):
    all_forms = tuple(
        form._replace(optional=_OPTIONAL[form.layout]) if form.optional else form
        for form in FORMS
        if form.layout != "tokens"
    )

    def __init__(self, task: str, layout: str, columns: Sequence[str], has_template: bool) -> None:
        super().__init__(task, layout, columns, has_template, unlabelled=())

    def example(self, record: Record, layout: str, report: DataReport) -> Example:
        _, fields, form = self._match(record, layout)
        try:
            return self._read(_V1Cells(record.location, fields, form))
        except (LookupError, TypeError, AttributeError) as error:
            raise Fp8Error(f"{record.location} is not as it was when the run began. Restore the file.") from error

    def _refuse_other_training(self, record: Record, used: Collection[str], form: Form | None) -> None:
        """Refuse nothing, as format 1 trained on the other columns."""


class _V1Cells(Cells):
    def _context(self) -> str:
        return ("input" in self.form.optional and self.text("input")) or self.text("context")

    def _holds_messages(self, value: Any) -> bool:
        return isinstance(value, list)

    def _read_chat(self, prompt: list[Any], rest: list[Any]) -> Chat:
        messages: list[Message] = []
        answers = []
        for index, raw in enumerate([*prompt, *rest]):
            message = _message(self.location, raw)
            if not index and self.text("system").strip() and message["role"] != "system":
                messages.append({"role": "system", "content": self.text("system")})
            has_content = message["content"].strip() or "tool_calls" in message
            if message["role"] == "assistant" and has_content and index >= len(prompt) and raw.get("weight") != 0:
                answers.append(len(messages))
            messages.append(message)
        tools = list_of(self.location, "'tools'", self.value("tools"))
        return Chat(self.location, messages, dict.fromkeys(answers, ()), tools or None)


def _message(location: str, raw: Any) -> Message:
    fields = {name.lower(): value for name, value in raw.items()}
    speaker = (fields.get("role") or fields["from"]).strip().lower()
    calls = fields.get("tool_calls") or fields.get("function_call")
    content = fields["value"] if fields.get("content") is None and "value" in fields else fields.get("content")
    if speaker == "function_call":
        calls, content = content, None
    elif isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    parts = [part["text"] for part in content] if isinstance(content, list) else [content]
    message: Message = {"role": ROLES[speaker], "content": "".join(text_of(location, "content", x) for x in parts)}
    message |= {name: fields[name] for name in ("name", "tool_call_id", *REASONING) if fields.get(name)}
    if calls := parse_if_text(location, "a tool call", calls or None):
        message["tool_calls"] = [_tool_call(location, call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _tool_call(location: str, call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = parse_if_text(location, "arguments", function.get("arguments") or {})
    named = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **named} if call.get("id") else named
