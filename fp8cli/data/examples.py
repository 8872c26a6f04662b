"""What a record means, whatever file and columns it came from, and what it becomes as tokens."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

NO_TEXT = "whose text is empty"


class Document(NamedTuple):
    place: str
    pieces: Iterable[str]  # one text, which may be larger than memory


class Pair(NamedTuple):
    place: str
    prompt: str
    completion: str


class Chat(NamedTuple):
    place: str
    messages: list[dict[str, Any]]  # as chat templates take them
    answers: list[int]  # the messages to learn
    tools: list[Any] | None = None


class Labelled(NamedTuple):
    place: str
    text: str
    second_text: str | None
    label: str


class Empty(NamedTuple):
    """A record with nothing to learn."""

    place: str
    why: str  # completes "records, ..."


Example = Document | Pair | Chat | Labelled | Empty


class Sample(NamedTuple):
    place: str
    tokens: np.ndarray
    # Causal: the tokens, ignored outside the answers, or None to learn all. Seq2seq: the target. Else the class.
    labels: np.ndarray | None = None
    segments: np.ndarray | None = None  # which of two texts each token is from
