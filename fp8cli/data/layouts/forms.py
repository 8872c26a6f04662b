"""The column names that each layout may have."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fp8cli.data.readers.records import column_name
from fp8cli.errors import UsageError, suggest


class Form(NamedTuple):
    """One set of column names that a layout may have."""

    layout: str
    columns: tuple[str, ...]  # the required columns
    optional: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " and ".join(self.columns)

    def overlaps(self, other: "Form") -> bool:
        return not {*self.columns, *self.optional}.isdisjoint(other.columns)


def _forms(layout: str, *choices: str, optional: str = "") -> list[Form]:
    """Return a form for each combination of names. Each of `choices` lists the names that one column may have."""
    combinations = itertools.product(*(choice.split() for choice in choices))
    return [Form(layout, columns, tuple(optional.split())) for columns in combinations]


LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # beside input_ids, 0 where a token is not learnt
_OF_A_CHAT = "system tools chat_template_kwargs"
_OF_A_QUESTION = f"input context history {_OF_A_CHAT}"

# Of two forms that share a column, the earlier one wins.
FORMS = (
    *_forms("text", "text"),
    *_forms("chat", "messages conversations conversation", optional=_OF_A_CHAT),
    *_forms("alpaca", "instruction question", "output response answer", optional=_OF_A_QUESTION),
    *_forms("prompt-completion", "prompt", "completion response answer output target", optional=_OF_A_QUESTION),
    *_forms("prompt-completion", "input source", "output target"),
    *_forms("prompt-completion", "document article dialogue text", "summary"),
    *_forms("labelled", "text sentence", "label labels", optional="text_pair"),
    *_forms("labelled", "sentence1", "sentence2", "label labels"),
    *_forms("labelled", "premise", "hypothesis", "label labels"),
    *_forms("tokens", "input_ids", optional=f"labels label attention_mask token_type_ids {' '.join(LOSS_MASKS)}"),
)
LAYOUTS_OF_TASK = {
    "causal": ("text", "chat", "alpaca", "prompt-completion", "tokens"),
    "seq2seq": ("alpaca", "prompt-completion", "tokens"),
    "mlm": ("text", "tokens"),
    "classification": ("labelled", "tokens"),
}
_ROLES = (
    *("text", "text_pair", "label"),
    *("prompt", "completion", "instruction", "input", "context", "output"),
    *("messages", "system", "tools"),
    *("input_ids", "labels"),
)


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
