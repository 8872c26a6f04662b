"""Reads a classifier's labels, and maps them to the model's outputs."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fp8cli.data.readers.values import is_blank, text_of
from fp8cli.data.report import Count
from fp8cli.errors import Fp8Error

log = logging.getLogger(__name__)

MOST_CLASSES = 10_000
# R, pandas, Excel and SQL write these for a missing value, and test sets on the Hub write -1. "None" is often a class.
UNLABELLED = frozenset(("na", "n/a", "#n/a", "<na>", "nan", "null", "-1", "-100"))

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def read_label(location: str, value: Any) -> str:
    """Normalize a label, so that 1, 1.0 and "1" from files of different formats are one class. A blank gives ""."""
    if is_blank(value):
        return ""
    if isinstance(value, int | float | str):
        name = text_of(location, "label", value).strip()
        if name.lower() in ("true", "false"):
            return name.lower()
        whole, point, fraction = name.partition(".")
        if not (point and whole.lstrip("-").isdecimal() and fraction.isdecimal()):
            return name
        if not fraction.strip("0"):
            return whole
    raise Fp8Error(f"{location}: the label {str(value)[:40]} is no class. Give each record one name or whole number.")


def why_unlabelled(label: str) -> str:
    return f"whose label '{label}' stands for no label (if it is a class, rename it)"


def label_to_array(label: str) -> np.ndarray:
    """Return a label's code points. The store holds these, since the classes are known only after the last record."""
    return np.array(list(map(ord, label)), np.int32)


def label_of_array(array: np.ndarray) -> str:
    return "".join(map(chr, array.tolist()))


def is_minus_one_a_class(others: Collection[str]) -> bool:
    """Return whether the other labels are numbers among which -1 belongs, as in -1 and 1, or in -2 to 2."""
    is_numeric = bool(others) and all(map(_WHOLE_NUMBER.fullmatch, others))
    return is_numeric and (set(others) == {"1"} or min(map(int, others)) < 0)


def require_few_labels(labels: Mapping[str, Count]) -> None:
    if len(labels) > MOST_CLASSES:
        location = list(labels.values())[MOST_CLASSES].first
        raise Fp8Error(f"{location}: there are over {MOST_CLASSES:,} labels. Name their column: --column label=NAME.")


class Classes:
    """A classifier's classes: the model's if every label names or indexes one of them, or else the sorted labels."""

    def __init__(
        self, source: str, labels: Mapping[str, Count], model_classes: Sequence[str], merges_spellings: bool = True
    ) -> None:
        self.names, self.are_the_models = list(model_classes), True  # The names are in the order of the outputs.
        if any(self._find(label) is None for label in labels):
            names = _commonest_spellings(labels) if merges_spellings else list(labels)
            if len(names) < 2:
                raise Fp8Error(f"Every record of {source} has the label '{names[0][:40]}'. Give two classes or more.")
            self.names = sorted(names, key=int if all(map(_WHOLE_NUMBER.fullmatch, names)) else str)
            self.are_the_models = False
        self.outputs: dict[str, int] = {}
        self.admit(labels)
        self._warn_of_spellings(source, labels)

    def admit(self, labels: Mapping[str, Count]) -> None:
        """Give each label its output, and refuse one that matches no class."""
        for label, (_, location) in labels.items():
            if (output := self._find(label)) is None:
                raise Fp8Error(f"{location}: the label '{label[:40]}' is not in the training data. Fix or remove it.")
            self.outputs[label] = output

    def _find(self, label: str) -> int | None:
        names = self.names
        if label in names:
            return names.index(label)
        folded = [name.casefold() for name in names]
        if label.casefold() in folded:
            return folded.index(label.casefold())
        # Where the classes are themselves numbers, a label is never an output's position.
        is_position = _WHOLE_NUMBER.fullmatch(label) and not any(map(_WHOLE_NUMBER.fullmatch, names))
        return int(label) if self.are_the_models and is_position and 0 <= int(label) < len(names) else None

    def _warn_of_spellings(self, source: str, labels: Mapping[str, Count]) -> None:
        spellings = defaultdict(list)
        for label, count in labels.items():
            spellings[self.outputs[label]].append(f"'{label[:40]}' ({count.records:,})")
        if groups := [" and ".join(group) for group in spellings.values() if group[1:]]:
            log.warning("%s: these spellings of a label are taken as one class: %s.", source, "; ".join(groups[:10]))


def _commonest_spellings(labels: Mapping[str, Count]) -> list[str]:
    """Return one spelling for each group of labels that differ only in case."""
    rarest_first = sorted(labels, key=lambda label: (labels[label].records, label))
    return list({label.casefold(): label for label in rarest_first}.values())
