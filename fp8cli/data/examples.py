"""What a record means, whatever file and columns it came from, and what it becomes as tokens."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fp8cli.errors import Fp8Error

NO_TEXT = "whose text is empty"


class Document(NamedTuple):
    location: str
    pieces: Iterable[str]  # one text, which may be larger than memory


class Pair(NamedTuple):
    location: str
    prompt: str
    completion: str


class Chat(NamedTuple):
    location: str
    messages: list[dict[str, Any]]  # as chat templates take them
    answers: list[int]  # the messages to learn
    tools: list[Any] | None = None


class Labelled(NamedTuple):
    location: str
    text: str
    second_text: str | None
    label: str


class Empty(NamedTuple):
    """A record with nothing to learn."""

    location: str
    why: str  # completes "records, ..."


Example = Document | Pair | Chat | Labelled | Empty


class Sample(NamedTuple):
    location: str
    tokens: np.ndarray
    # Causal: the tokens, ignored outside the answers, or None to learn all. Seq2seq: the target. Else the class.
    labels: np.ndarray | None = None
    segments: np.ndarray | None = None  # which of two texts each token is from


MOST_CLASSES = 10_000

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


class Classes:
    """Labels get numbers as they are met. Once all are known, `settle` gives them the model's."""

    def __init__(self) -> None:
        self._met: dict[str, int] = {}
        self.names: list[str] = []  # in the order of the model's outputs
        self.outputs: list[int] = []  # for each number, the model's output
        self.are_the_models = False

    def number(self, location: str, label: str) -> int:
        if label not in self._met:
            if self.names:
                output = self._output(label, self.names, self.are_the_models)
                if output is None:
                    raise Fp8Error(
                        f"{location}: the label '{label[:40]}' is not in the training data. Mend or remove it."
                    )
                self.outputs.append(output)
            elif len(self._met) == MOST_CLASSES:
                raise Fp8Error(
                    f"{location}: there are over {MOST_CLASSES:,} labels. Name their column: --column label=NAME."
                )
            self._met[label] = len(self._met)
        return self._met[label]

    def settle(self, source: str, models_own: Sequence[str]) -> None:
        """A trained classifier is kept if every label is one of its classes, by name or by number."""
        labels = list(self._met)
        self.are_the_models = all(self._output(label, models_own, True) is not None for label in labels)
        if self.are_the_models:
            self.names = list(models_own)
        elif len(labels) < 2:
            raise Fp8Error(f"Every record of {source} has the label '{labels[0][:40]}'. Give two classes or more.")
        else:
            self.names = sorted(labels, key=int if all(map(_WHOLE_NUMBER.fullmatch, labels)) else str)
        self.outputs = [self._output(label, self.names, self.are_the_models) or 0 for label in labels]

    @staticmethod
    def _output(label: str, names: Sequence[str], loosely: bool) -> int | None:
        if label in names:
            return names.index(label)
        folded = [name.casefold() for name in names] if loosely else []
        if label.casefold() in folded:
            return folded.index(label.casefold())
        # Where the classes are themselves numbers, a label is never an output's position.
        is_position = loosely and _WHOLE_NUMBER.fullmatch(label) and not any(map(_WHOLE_NUMBER.fullmatch, names))
        return int(label) if is_position and 0 <= int(label) < len(names) else None
