"""Detects a record's layout from its columns, and reads the record as an example of that layout."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fp8cli.data.chat.messages import read_chat, text_of
from fp8cli.data.examples import NO_TEXT, Document, Empty, Example, Labelled, Pair
from fp8cli.data.readers.records import Record, column_name, is_blank
from fp8cli.data.readers.text_files import in_pieces
from fp8cli.errors import Fp8Error, UsageError, suggest

log = logging.getLogger(__name__)


class _Form(NamedTuple):
    """One set of column names that a layout may have."""

    layout: str
    columns: tuple[str, ...]  # the required columns
    optional: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " and ".join(self.columns)

    def overlaps(self, other: "_Form") -> bool:
        return not {*self.columns, *self.optional}.isdisjoint(other.columns)


def _forms(layout: str, *choices: str, optional: str = "") -> list[_Form]:
    """Return a form for each combination of names. Each of `choices` lists the names that one column may have."""
    combinations = itertools.product(*(choice.split() for choice in choices))
    return [_Form(layout, columns, tuple(optional.split())) for columns in combinations]


# Of two forms that share a column, the earlier one wins.
_FORMS = (
    *_forms("text", "text"),
    *_forms("chat", "messages conversations conversation", optional="system tools"),
    *_forms("alpaca", "instruction question", "output response answer", optional="input context system history"),
    *_forms("prompt-completion", "prompt", "completion response answer output target", optional="system tools"),
    *_forms("prompt-completion", "input source", "output target"),
    *_forms("prompt-completion", "document article dialogue text", "summary"),
    *_forms("labelled", "text sentence", "label labels", optional="text_pair"),
    *_forms("labelled", "sentence1", "sentence2", "label labels"),
    *_forms("labelled", "premise", "hypothesis", "label labels"),
)
_ROLES = (
    *("text", "text_pair", "label"),
    *("prompt", "completion", "instruction", "input", "output"),
    *("messages", "system", "tools"),
)
_LAYOUTS_OF_TASK = {
    "causal": ("text", "chat", "alpaca", "prompt-completion"),
    "seq2seq": ("alpaca", "prompt-completion"),
    "mlm": ("text",),
    "classification": ("labelled",),
}
_NO_ANSWER = "which have no answer"


def read_columns(columns: Sequence[str]) -> dict[str, str]:
    """Parse the `--column ROLE=NAME` flags into a dict from role to column name."""
    names: dict[str, str] = {}
    for column in columns:
        role, _, name = map(column_name, column.partition("="))
        if not name:
            raise UsageError(f"--column takes ROLE=NAME, as in text=body, not '{column}'.")
        if role not in _ROLES:
            raise UsageError(f"--column has no role '{role}'. {suggest(role, _ROLES)}")
        if names.setdefault(role, name) != name:
            raise UsageError(f"--column gives the role '{role}' twice. Remove one.")
    return names


class _Cells(NamedTuple):
    """A record's fields and the columns of its form. Each public method reads them as one kind of example."""

    location: str
    fields: Mapping[str, Any]
    columns: tuple[str, ...]  # the required columns, in the form's order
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
        """Read a chat from one column of messages, or from a prompt and a completion that hold messages."""
        values = [self.fields[name] for name in self.columns]
        if len(values) == 1:
            return self._chat([], values[0])
        return self._chat(*map(_as_messages, ("user", "assistant"), values))

    def question_as_chat(self) -> Example:
        question, answer = map(self._text, self.columns)
        asked = _as_messages("user", _paragraphs(question, self._context()))
        history = _history(self.location, self._optional("history"))
        return self._if_empty() or self._chat(history + asked, _as_messages("assistant", answer))

    def pair(self, headings: bool, needs_prompt: bool) -> Example:
        """Read a prompt and its completion. `headings` adds Alpaca's headings, for a model with no chat template."""
        (question, answer), context = map(self._text, self.columns), self._context()
        if not is_blank(self._optional("history")):
            raise Fp8Error(f"{self.location}: 'history' needs a causal model with a chat template. Remove it.")
        parts = [question, context]
        if headings:
            parts = [f"### Instruction:\n{question}", context.strip() and f"### Input:\n{context}", "### Response:\n"]
        return self._if_empty(needs_prompt) or Pair(self.location, _paragraphs(self._text("system"), *parts), answer)

    def _chat(self, prompt: list[Any], rest: Any) -> Example:
        chat = read_chat(self.location, prompt, rest, self._text("system"), self._optional("tools"))
        return chat if chat.answers else Empty(self.location, _NO_ANSWER)

    def _if_empty(self, needs_prompt: bool = True) -> Empty | None:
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
        is_missing = is_blank(value) or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN.
        return "" if is_missing else text_of(self.location, name, value)


class LayoutDetector:
    """Matches records to the layouts that the task and flags allow. A file's first record decides its layout."""

    def __init__(self, task: str, layout: str = "auto", columns: Sequence[str] = (), has_template: bool = False):
        self.task, self.layout, self.renamed, self.has_template = task, layout, read_columns(columns), has_template
        allowed = _LAYOUTS_OF_TASK[task]
        if layout not in ("auto", *allowed):
            raise UsageError(f"--layout {layout} does not suit the task {task}, which takes {', '.join(allowed)}.")
        # `--layout chat` allows every layout but text, since any question and answer can be a chat.
        wanted = allowed if layout == "auto" else allowed[1:] if layout == "chat" else (layout,)
        self._forms = [
            form for form in _FORMS if form.layout in wanted and set(self.renamed) <= {*form.columns, *form.optional}
        ]
        if not self._forms:
            roles = " and ".join(self.renamed)
            raise UsageError(f"No layout for the task {task} has the roles {roles}. Change --column or --layout.")
        self.found: dict[str, None] = {}  # descriptions of the layouts seen, as an ordered set

    def may_use(self, name: str) -> bool:
        """Return whether any allowed layout reads the column `name`."""
        return name in self.renamed.values() or any(name in form.columns + form.optional for form in self._forms)

    def recognises(self, names: Iterable[str]) -> bool:
        """Return whether the columns `names` match an allowed layout."""
        return bool(self._matching(self._fields(dict.fromkeys(names, "")), self._forms))

    def accept_plain_text(self, location: str) -> None:
        """Note that a plain text file is read, or refuse it if the task needs columns."""
        if self._forms[0].layout != "text":
            raise Fp8Error(f"{location} is plain text, and this run needs the columns {self._forms[0]}. Give a table.")
        self.found["text"] = None

    def examples(self, records: Iterable[Record]) -> Iterator[Example]:
        """Yield an example for each record of one file."""
        forms: list[_Form] = []
        for record in records:
            fields = self._fields(record.fields)
            if not forms:
                layout = self._detect(record, fields).layout
                forms = [form for form in self._forms if form.layout == layout]
            matching = self._matching(fields, forms)
            if not matching:
                raise Fp8Error(
                    f"{record.location}: this record has {_listed(record)}, where the file's first one is "
                    f"{forms[0].layout}, as in {forms[0]}. Fix it, or give each layout a file of its own."
                )
            yield self._example(_Cells(record.location, fields, *matching[0][1:]), matching[0].layout)

    def _example(self, cells: _Cells, layout: str) -> Example:
        if layout == "text":
            return cells.document()
        if layout == "labelled":
            return cells.labelled()
        if layout == "chat" or (self.task == "causal" and cells.has_messages):
            return cells.chat()
        if self.task == "causal" and (self.layout == "chat" or (layout == "alpaca" and self.has_template)):
            return cells.question_as_chat()
        is_causal, is_alpaca = self.task == "causal", layout == "alpaca"
        return cells.pair(headings=is_causal and is_alpaca, needs_prompt=is_alpaca or not is_causal)

    def _fields(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Normalize a record's column names, and rename those that `--column` gives a role."""
        fields = {column_name(name): value for name, value in raw.items()}
        fields |= {name: value for name, value in raw.items() if name in fields}  # The exact spelling wins.
        kept = {name: value for name, value in fields.items() if name not in self.renamed}
        return kept | {role: fields[name] for role, name in self.renamed.items() if name in fields}

    def _matching(self, fields: Mapping[str, Any], forms: Sequence[_Form]) -> list[_Form]:
        """Return the forms whose columns exist. Those without a blank cell win, as a table's rows have all columns."""
        if not all(role in fields for role in self.renamed):
            return []
        present = [form for form in forms if all(name in fields for name in form.columns)]
        distinct = [x for at, x in enumerate(present) if not any(earlier.overlaps(x) for earlier in present[:at])]
        return [form for form in distinct if not any(is_blank(fields[name]) for name in form.columns)] or distinct

    def _detect(self, record: Record, fields: Mapping[str, Any]) -> _Form:
        """Choose the form of a file's first record, and refuse one that matches no form or is ambiguous."""
        matching = self._matching(fields, self._forms)
        if not matching:
            expected = dict.fromkeys(str(next(f for f in self._forms if f.layout == x.layout)) for x in self._forms)
            absent = [name for role, name in self.renamed.items() if role not in fields]
            wanted = f"{', '.join(absent)} (from --column)" if absent else "; or ".join(expected)
            raise Fp8Error(
                f"{record.location}: this record has {_listed(record)}, and the task {self.task} needs {wanted}. "
                f"Name your columns with --column ROLE=NAME, as in --column {self._forms[0].columns[0]}=body."
            )
        form = matching[0]
        other = next((x for x in matching[1:] if x.layout == form.layout or form.layout != self.layout), None)
        if other and form.layout != "text":  # `text` is usually a rendering of the other columns.
            raise Fp8Error(
                f"{record.location}: this record has {form} as well as {other}. "
                "Say which to train on with --layout or --column."
            )
        description = form.layout if form.layout == "text" else f"{form.layout} ({form})"
        if description not in self.found:
            self.found[description] = None
            if other:
                hint = "%s: training on all of 'text'. To learn only the answers in %s, add --layout %s."
                log.warning(hint, record.location, other, other.layout)
            elif form.layout == "text" and "label" in fields:
                log.warning("%s: 'label' is not used. To learn it, add --task classification.", record.location)
            elif self._is_joined_raw(form, fields):
                log.info("Prompts and completions are joined as they are. --layout chat uses the chat template.")
        return form

    def _is_joined_raw(self, form: _Form, fields: Mapping[str, Any]) -> bool:
        could_be_chat = self.task == "causal" and self.has_template and self.layout == "auto"
        return could_be_chat and form.layout == "prompt-completion" and isinstance(fields[form.columns[0]], str)


def _listed(record: Record) -> str:
    names = [f"'{name[:40]}'" for name in itertools.islice(record.fields, 8)]
    return ", ".join(names) + (", ..." if len(record.fields) > len(names) else "") or "no fields"


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _as_messages(role: str, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _history(location: str, turns: Any) -> list[Any]:
    if is_blank(turns):
        return []
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise Fp8Error(f"{location}: 'history' must be a list of [question, answer] pairs. Fix or remove it.")
    return [{"role": role, "content": turn[at]} for turn in turns for at, role in enumerate(("user", "assistant"))]


def _label(location: str, value: Any) -> str:
    """Normalize a label, so that 1, 1.0 and "1" from files of different formats are one class."""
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
