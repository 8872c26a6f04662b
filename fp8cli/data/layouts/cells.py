"""Reads one record's cells as an example of its layout."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from fp8cli.data.chat.marks import RECORD_MARKS, as_number
from fp8cli.data.chat.messages import EMPTY_PROMPT, read_chat
from fp8cli.data.examples import NO_TEXT, Chat, Document, Empty, Example, Labelled, Pair
from fp8cli.data.labels import read_label, why_unlabelled
from fp8cli.data.layouts.forms import Form
from fp8cli.data.readers.text_files import in_pieces
from fp8cli.data.readers.values import is_blank, list_of, parse_if_text, text_of
from fp8cli.data.report import Notes
from fp8cli.errors import Fp8Error

NO_ANSWER = "which have no answer"

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*["'](role|content|value)["']""", re.S)


class Cells:
    """A record's fields by role. Each public method reads one kind of example, and adds what it reads to `used`."""

    def __init__(self, location: str, fields: Mapping[str, Any], form: Form) -> None:
        self.location, self.fields, self.form = location, fields, form
        self.used = set(form.columns)
        self.notes: Notes = []

    @property
    def has_messages(self) -> bool:
        return any(self._holds_messages(self.fields[name]) for name in self.form.columns)

    def if_marked(self) -> Empty | None:
        """Return a reason to drop the record, if a column marks all of it as not to be learnt."""
        for name in RECORD_MARKS:
            weight = as_number(self.fields[name]) if name in self.fields else None
            if weight in (0, 1):
                self.used.add(name)
            if weight == 0:
                return Empty(self.location, f"whose '{name}' says not to learn them")
        return None

    def document(self) -> Example:
        return Document(self.location, in_pieces(self.text("text")))

    def labelled(self, unlabelled: Collection[str]) -> Example:
        columns = self.form.columns
        first, second = self.text(columns[0]), self.text(columns[1] if columns[2:] else "text_pair")
        label = self.label(columns[-1], unlabelled) if first.strip() else Empty(self.location, NO_TEXT)
        return label if isinstance(label, Empty) else Labelled(self.location, first, second or None, label)

    def label(self, name: str, unlabelled: Collection[str]) -> str | Empty:
        label = read_label(self.location, self.value(name))
        if label.casefold() in unlabelled:
            return Empty(self.location, why_unlabelled(label))
        return label or Empty(self.location, "whose label is empty")

    def chat(self) -> Example:
        """Read a chat from one column of messages, or from a prompt and a completion that hold messages."""
        values = [self.fields[name] for name in self.form.columns]
        if len(values) == 1:
            return self._chat([], list_of(self.location, "the messages", values[0]))
        return self._chat(*map(self._as_messages, ("user", "assistant"), values))

    def question_as_chat(self) -> Example:
        question, answer = map(self.text, self.form.columns)
        asked = [*self._history(), {"role": "user", "content": _paragraphs(question, self._context())}]
        return self._if_empty() or self._chat(asked, [{"role": "assistant", "content": answer}])

    def pair(self, headings: bool, needs_prompt: bool) -> Example:
        """Read a prompt and its completion. `headings` adds Alpaca's headings, for a model with no chat template."""
        (question, answer), context = map(self.text, self.form.columns), self._context()
        if self.form.layout == "alpaca" and self._history():
            raise Fp8Error(f"{self.location}: 'history' needs a causal model with a chat template. Remove it.")
        parts = [question, context]
        if headings:
            parts = [f"### Instruction:\n{question}", context.strip() and f"### Input:\n{context}", "### Response:\n"]
        return self._if_empty(needs_prompt) or Pair(self.location, _paragraphs(self.text("system"), *parts), answer)

    def value(self, name: str) -> Any:
        """Return a cell, or None if the form has no such column."""
        if name not in self.form.columns and name not in self.form.optional:
            return None
        self.used.add(name)
        return self.fields.get(name)

    def text(self, name: str) -> str:
        value = self.value(name)
        return "" if name not in self.form.columns and is_blank(value) else text_of(self.location, name, value)

    def _chat(self, prompt: list[Any], rest: list[Any]) -> Example:
        chat = self._read_chat(prompt, rest)
        return chat if chat.answers else Empty(self.location, f"{NO_ANSWER} to learn")

    def _read_chat(self, prompt: list[Any], rest: list[Any]) -> Chat:
        others = self.text("system"), self.value("tools"), self.value("chat_template_kwargs")
        return read_chat(self.location, prompt, rest, *others, self.notes)

    def _if_empty(self, needs_prompt: bool = True) -> Empty | None:
        question, answer = map(self.text, self.form.columns)
        if not answer.strip():
            return Empty(self.location, NO_ANSWER)
        has_prompt = bool((question + self._context()).strip())
        self.notes += [EMPTY_PROMPT] * (not needs_prompt and not has_prompt)
        return Empty(self.location, "whose prompt is empty") if needs_prompt and not has_prompt else None

    def _context(self) -> str:
        return _paragraphs(*(self.text(name) for name in ("input", "context") if name in self.form.optional))

    def _history(self) -> list[Any]:
        turns = list_of(self.location, "'history'", self.value("history"))
        if all(isinstance(turn, dict) for turn in turns):
            return turns
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
            raise Fp8Error(f"{self.location}: 'history' must be a list of [question, answer] pairs. Fix or remove it.")
        return [{"role": role, "content": turn[at]} for turn in turns for at, role in enumerate(("user", "assistant"))]

    def _holds_messages(self, value: Any) -> bool:
        if isinstance(value, str):
            return bool(_MESSAGES_AS_TEXT.match(value)) and value.rstrip().endswith("]")
        return isinstance(value, list) or (isinstance(value, dict) and value.keys() >= {"role", "content"})

    def _as_messages(self, role: str, value: Any) -> list[Any]:
        if not self._holds_messages(value):
            return [{"role": role, "content": value}]
        value = parse_if_text(self.location, "the messages", value)
        return value if isinstance(value, list) else [value]


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())
