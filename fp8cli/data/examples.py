"""The types between a file and a batch: a record is read as an `Example`, which is tokenized into `Sample`s."""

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
    answers: list[int]  # indices of the messages that the loss covers
    tools: list[Any] | None = None


class Labelled(NamedTuple):
    location: str
    text: str
    second_text: str | None
    label: str


class Empty(NamedTuple):
    """A record with nothing to learn."""

    location: str
    why: str  # the end of the sentence "dropped 3 records, ..."


Example = Document | Pair | Chat | Labelled | Empty


class Sample(NamedTuple):
    """One tokenized sequence of at most `seq_len` tokens."""

    location: str
    tokens: np.ndarray
    # Causal: the tokens, IGNORED outside the answers, or None to learn all. Seq2seq: the target. Classifier: the class.
    labels: np.ndarray | None = None
    segments: np.ndarray | None = None  # token_type_ids, for a pair of texts


MOST_CLASSES = 10_000

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


class Classes:
    """A classifier's labels. They are numbered as they are read, then `settle` maps them to the model's outputs."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self.names: list[str] = []  # in the order of the model's outputs
        self.outputs: list[int] = []  # the model's output for each label's number
        self.are_the_models = False

    def number(self, location: str, label: str) -> int:
        """Return a label's number. Once the classes are chosen, a label that matches none of them is an error."""
        if label not in self._numbers:
            if self.names:
                output = self._output(label, self.names, self.are_the_models)
                if output is None:
                    raise Fp8Error(
                        f"{location}: the label '{label[:40]}' is not in the training data. Fix or remove it."
                    )
                self.outputs.append(output)
            elif len(self._numbers) == MOST_CLASSES:
                raise Fp8Error(
                    f"{location}: there are over {MOST_CLASSES:,} labels. Name their column: --column label=NAME."
                )
            self._numbers[label] = len(self._numbers)
        return self._numbers[label]

    def settle(self, source: str, model_classes: Sequence[str]) -> None:
        """Choose the classes: the model's if every label names or indexes one of them, or else the sorted labels."""
        labels = list(self._numbers)
        self.are_the_models = all(self._output(label, model_classes, True) is not None for label in labels)
        if self.are_the_models:
            self.names = list(model_classes)
        elif len(labels) < 2:
            raise Fp8Error(f"Every record of {source} has the label '{labels[0][:40]}'. Give two classes or more.")
        else:
            self.names = sorted(labels, key=int if all(map(_WHOLE_NUMBER.fullmatch, labels)) else str)
        self.outputs = [self._output(label, self.names, self.are_the_models) or 0 for label in labels]

    @staticmethod
    def _output(label: str, names: Sequence[str], loosely: bool) -> int | None:
        """Return the index of `label` in `names`. `loosely` also ignores case, and takes a number as the index."""
        if label in names:
            return names.index(label)
        folded = [name.casefold() for name in names] if loosely else []
        if label.casefold() in folded:
            return folded.index(label.casefold())
        # Where the classes are themselves numbers, a label is never an output's position.
        is_position = loosely and _WHOLE_NUMBER.fullmatch(label) and not any(map(_WHOLE_NUMBER.fullmatch, names))
        return int(label) if is_position and 0 <= int(label) < len(names) else None
