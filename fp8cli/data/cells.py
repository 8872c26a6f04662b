"""Reads the values in a record's columns as an example."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fp8cli.data.chat.messages import read_chat, text_of
from fp8cli.data.examples import NO_TEXT, Document, Empty, Example, Labelled, Pair
from fp8cli.data.readers.records import is_blank
from fp8cli.data.readers.text_files import in_pieces
from fp8cli.errors import Fp8Error

_NO_ANSWER = "which have no answer"


class Cells(NamedTuple):
    location: str
    fields: Mapping[str, Any]
    columns: tuple[str, ...]  # the layout's own, in its order
    optional: tuple[str, ...]

    @property
    def has_messages(self) -> bool:
        return any(isinstance(self.fields[name], list) for name in self.columns)

    def document(self) -> Example:
        return Document(self.location, in_pieces(self._text("text")))

    def labelled(self) -> Example:
        first, label = self._text(self.columns[0]), _label(self.location, self.fields[self.columns[-1]])
        second = self._text(self.columns[1] if self.columns[2:] else "text_pair")
        if not first.strip() or not label:
            return Empty(self.location, "whose label is empty" if first.strip() else NO_TEXT)
        return Labelled(self.location, first, second or None, label)

    def chat(self) -> Example:
        """From one column of messages, or from a prompt and a completion that are messages."""
        values = [self.fields[name] for name in self.columns]
        if len(values) == 1:
            return self._chat([], values[0])
        return self._chat(*map(_as_messages, ("user", "assistant"), values))

    def question_as_chat(self) -> Example:
        question, answer = map(self._text, self.columns)
        asked = _as_messages("user", _paragraphs(question, self._context()))
        history = _history(self.location, self._optional("history"))
        return self._lack() or self._chat(history + asked, _as_messages("assistant", answer))

    def pair(self, headings: bool, needs_prompt: bool) -> Example:
        """`headings` mark the parts of an instruction, for a model that has no chat template."""
        (question, answer), context = map(self._text, self.columns), self._context()
        if not is_blank(self._optional("history")):
            raise Fp8Error(f"{self.location}: 'history' needs a causal model with a chat template. Remove it.")
        parts = [question, context]
        if headings:
            parts = [f"### Instruction:\n{question}", context.strip() and f"### Input:\n{context}", "### Response:\n"]
        return self._lack(needs_prompt) or Pair(self.location, _paragraphs(self._text("system"), *parts), answer)

    def _chat(self, prompt: list[Any], rest: Any) -> Example:
        chat = read_chat(self.location, prompt, rest, self._text("system"), self._optional("tools"))
        return chat if chat.answers else Empty(self.location, _NO_ANSWER)

    def _lack(self, needs_prompt: bool = True) -> Empty | None:
        question, answer = map(self._text, self.columns)
        if not answer.strip():
            return Empty(self.location, _NO_ANSWER)
        has_prompt = bool((question + self._context()).strip())
        return Empty(self.location, "whose prompt is empty") if needs_prompt and not has_prompt else None

    def _context(self) -> str:
        return ("input" in self.optional and self._text("input")) or self._text("context")

    def _optional(self, name: str) -> Any:
        return self.fields.get(name) if name in self.optional else None

    def _text(self, name: str) -> str:
        if name in self.columns:
            return text_of(self.location, name, self.fields[name])
        value = self._optional(name)
        is_missing = is_blank(value) or (isinstance(value, float) and math.isnan(value))  # as pandas writes it
        return "" if is_missing else text_of(self.location, name, value)


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _as_messages(role: str, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _history(location: str, turns: Any) -> list[Any]:
    if is_blank(turns):
        return []
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise Fp8Error(f"{location}: 'history' must be a list of [question, answer] pairs. Mend or remove it.")
    return [{"role": role, "content": turn[at]} for turn in turns for at, role in enumerate(("user", "assistant"))]


def _label(location: str, value: Any) -> str:
    """1, 1.0 and "1" are one class, as files of different formats hold them."""
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    if isinstance(value, int | float | str):
        name = text_of(location, "label", str(value)).strip()
        if name.lower() in ("true", "false"):
            return name.lower()
        if isinstance(value, float) and math.isnan(value):
            return ""
        whole, point, fraction = name.partition(".")
        if not (point and whole.lstrip("-").isdecimal() and fraction.isdecimal()):
            return name
        if not fraction.strip("0"):
            return whole
    raise Fp8Error(f"{location}: the label {str(value)[:40]} is no class. Give each record one name or whole number.")
