"""Detects a file's layout from its first record's columns, and reads each record as an example of that layout."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from fp8cli.data.examples import Empty, Example
from fp8cli.data.labels import UNLABELLED
from fp8cli.data.layouts.cells import Cells
from fp8cli.data.layouts.forms import FORMS, LAYOUTS_OF_TASK, Form, read_columns
from fp8cli.data.layouts.pretokenized import read_tokens
from fp8cli.data.readers.records import Record, column_name
from fp8cli.data.readers.values import is_blank
from fp8cli.data.report import DataReport, Note
from fp8cli.data.unused import refuse_other_training, unused
from fp8cli.errors import Fp8Error, UsageError

_WITH_ANSWERS = ("chat", "alpaca", "prompt-completion")


class LayoutDetector:
    """Matches records to the layouts that the task and flags allow. `unlabelled` has the labels that mean none."""

    all_forms: Sequence[Form] = FORMS

    def __init__(
        self,
        task: str,
        layout: str = "auto",
        columns: Sequence[str] = (),
        has_template: bool = False,
        unlabelled: Collection[str] = UNLABELLED,
    ) -> None:
        self.task, self.layout, self.renamed, self.has_template = task, layout, read_columns(columns), has_template
        self.unlabelled = unlabelled
        allowed = LAYOUTS_OF_TASK[task]
        if layout not in ("auto", *allowed):
            raise UsageError(f"--layout {layout} does not suit the task {task}, which takes {', '.join(allowed)}.")
        # Any question and answer can be a chat.
        wanted = allowed if layout == "auto" else _WITH_ANSWERS if layout == "chat" else (layout,)
        self._forms = [
            x for x in self.all_forms if x.layout in wanted and set(self.renamed) <= {*x.columns, *x.optional}
        ]
        if not self._forms:
            roles = " and ".join(self.renamed)
            raise UsageError(f"No layout for the task {task} has the roles {roles}. Change --column or --layout.")
        self._usable = {*self.renamed.values(), *(name for x in self._forms for name in x.columns + x.optional)}
        # Records mostly have the columns of the one before, so what follows from those is kept.
        self._last: tuple[object, dict[str, str], list[Form]] = (None, {}, [])

    @property
    def settings(self) -> list[Any]:
        """All that decides how records are read, for the cache's key."""
        return [self.task, self.layout, self.renamed, self.has_template, sorted(self.unlabelled)]

    def may_use(self, name: str) -> bool:
        """Return whether any allowed layout reads the column `name`."""
        return name in self._usable

    def recognises(self, names: Iterable[str]) -> bool:
        """Return whether the columns `names` match an allowed layout."""
        return bool(self._first_forms(self._roles(list(names))))

    def accept_plain_text(self, location: str, report: DataReport) -> None:
        """Note that a plain text file is read, or refuse it if the task needs columns."""
        if self._forms[0].layout != "text":
            raise Fp8Error(f"{location} is plain text, and this run needs the columns {self._forms[0]}. Give a table.")
        report.add(DataReport(layouts=["text"]))

    def detect(self, record: Record, report: DataReport) -> str:
        """Return the layout of a file's first record, and refuse one that matches no form or is ambiguous."""
        roles = self._roles(list(record.fields))
        fields = {role: record.fields[name] for role, name in roles.items()}
        matching = _filled(self._first_forms(roles), fields)
        if not matching:
            raise self._no_layout(record, roles)
        # Tokens are made from the other columns, and `text` is usually a rendering of them.
        form = matching.pop(-1 if matching[-1].layout == "tokens" else 0)
        other = next((x for x in matching if x.layout == form.layout or form.layout != self.layout), None)
        if other and form.layout not in ("text", "tokens"):
            self._refuse_other_training(record, [roles[name] for name in form.columns + other.columns], form)
            raise Fp8Error(
                f"{record.location}: this record has {form} as well as {other}. "
                "Say which to train on with --layout or --column."
            )
        description = form.layout if form.layout in ("text", "tokens") else f"{form.layout} ({form})"
        report.add(DataReport(layouts=[description]))
        report.note(record.location, self._advice(form, other, Cells(record.location, fields, form)))
        return form.layout

    def example(self, record: Record, layout: str, report: DataReport) -> Example:
        """Read a record of a file whose layout is known, and note whatever in it is not used."""
        roles, fields, form = self._match(record, layout)
        has_others = len(record.fields) > len(form.columns)
        cells = Cells(record.location, fields, form)
        if has_others:
            self._refuse_other_training(record, [roles[x] for x in form.columns + form.optional if x in roles], form)
        example = self._read(cells)
        if has_others:
            example = cells.if_marked() or example
            read = {*cells.used, *form.optional} if isinstance(example, Empty) else cells.used
            used = {roles[role] for role in read if role in roles}
            others = [name for name, value in record.fields.items() if name not in used and not is_blank(value)]
            cells.notes += [unused("the column", name) for name in others]
        if cells.notes:
            report.note(record.location, cells.notes)
        return example

    def _match(self, record: Record, layout: str) -> tuple[dict[str, str], dict[str, Any], Form]:
        """Return the record's column for each role, its value for each role, and its form."""
        if self._last[0] != (key := (layout, list(record.fields))):
            roles = self._roles(key[1])
            self._last = key, roles, self._present(roles, [form for form in self._forms if form.layout == layout])
        _, roles, forms = self._last
        if not forms:
            first = next(form for form in self._forms if form.layout == layout)
            self._refuse_other_training(record, (), first)
            raise Fp8Error(
                f"{record.location}: this record has {_listed(record)}, where the file's first one is "
                f"{layout}, as in {first}. Fix it, or give each layout a file of its own."
            )
        fields = {role: record.fields[name] for role, name in roles.items()}
        return roles, fields, (_filled(forms, fields) if forms[1:] else forms)[0]

    def _read(self, cells: Cells) -> Example:
        layout, is_causal = cells.form.layout, self.task == "causal"
        if layout == "text":
            return cells.document()
        if layout == "tokens":
            return read_tokens(cells, self.task, self.unlabelled)
        if layout == "labelled":
            return cells.labelled(self.unlabelled)
        if layout == "chat" or (is_causal and cells.has_messages):
            return cells.chat()
        is_alpaca = layout == "alpaca"
        if is_causal and (self.layout == "chat" or (is_alpaca and self.has_template)):
            return cells.question_as_chat()
        return cells.pair(headings=is_causal and is_alpaca, needs_prompt=is_alpaca or not is_causal)

    def _roles(self, names: Sequence[str]) -> dict[str, str]:
        """Return the columns by their normalized names, or by the roles that `--column` gives them."""
        roles = {column_name(name): name for name in names}
        roles |= {name: name for name in names if name in roles}  # The exact spelling wins.
        kept = {role: name for role, name in roles.items() if role not in self.renamed}
        return kept | {role: roles[name] for role, name in self.renamed.items() if name in roles}

    def _first_forms(self, roles: Collection[str]) -> list[Form]:
        """Return the forms that a file may have. Its first record must have every column that `--column` names."""
        return self._present(roles, self._forms) if all(role in roles for role in self.renamed) else []

    def _present(self, roles: Collection[str], forms: Sequence[Form]) -> list[Form]:
        """Return the forms whose columns exist, leaving out those that share a column with an earlier one."""
        present = [form for form in forms if all(name in roles for name in form.columns)]
        return [x for at, x in enumerate(present) if not any(earlier.overlaps(x) for earlier in present[:at])]

    def _refuse_other_training(self, record: Record, used: Collection[str], form: Form | None) -> None:
        others = {column_name(name): value for name, value in record.fields.items() if name not in used}
        has_answers = form is not None and form.layout in _WITH_ANSWERS
        refuse_other_training(record.location, others, self.renamed.values(), has_answers)

    def _no_layout(self, record: Record, roles: Collection[str]) -> Fp8Error:
        self._refuse_other_training(record, [x for x in record.fields if column_name(x) in self._usable], None)
        expected = dict.fromkeys(str(next(f for f in self._forms if f.layout == x.layout)) for x in self._forms)
        absent = [name for role, name in self.renamed.items() if role not in roles]
        wanted = f"{', '.join(absent)} (from --column)" if absent else "; or ".join(expected)
        return Fp8Error(
            f"{record.location}: this record has {_listed(record)}, and the task {self.task} needs {wanted}. "
            f"Name your columns with --column ROLE=NAME, as in --column {self._forms[0].columns[0]}=body."
        )

    def _advice(self, form: Form, other: Form | None, cells: Cells) -> list[Note]:
        """Name the flag that reads a record in another way that its columns suggest."""
        if other and form.layout == "tokens":
            return [Note("remark", f"training on 'input_ids'. To tokenize {other} anew, add --layout {other.layout}.")]
        if other:
            advice = f"To learn only the answers in {other}, add --layout {other.layout}."
            return [Note("hint", f"training on all of 'text'. {advice}")]
        if form.layout == "text" and "label" in cells.fields:
            return [Note("hint", "to learn 'label', add --task classification.")]
        could_be_chat = self.task == "causal" and self.has_template and self.layout == "auto"
        if could_be_chat and form.layout == "prompt-completion" and not cells.has_messages:
            return [Note("remark", "prompts and completions are joined as they are. --layout chat uses the template.")]
        return []


def _filled(forms: list[Form], fields: Mapping[str, Any]) -> list[Form]:
    """Return the forms without a blank cell, if there are any. A table's rows all have every column."""
    return [form for form in forms if not any(is_blank(fields[name]) for name in form.columns)] or forms


def _listed(record: Record) -> str:
    names = [f"'{name[:40]}'" for name in itertools.islice(record.fields, 8)]
    return ", ".join(names) + (", ..." if len(record.fields) > len(names) else "") or "no fields"
