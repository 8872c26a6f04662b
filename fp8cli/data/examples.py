"""The types between a file and a batch: a record is read as an `Example`, which is tokenized into `Sample`s."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

NO_TEXT = "whose text is empty"

Span = tuple[int, int]  # start and end, in characters
Message = dict[str, Any]  # as chat templates take it


class Document(NamedTuple):
    location: str
    pieces: Iterable[str]  # one text, which may be larger than memory


class Pair(NamedTuple):
    location: str
    prompt: str
    completion: str


class Chat(NamedTuple):
    location: str
    messages: list[Message]
    # The index of each message that the loss covers, with the spans of its content that are marked as not learnt.
    answers: Mapping[int, Sequence[Span]]
    tools: list[Any] | None = None
    options: Mapping[str, Any] = {}  # the record's chat_template_kwargs


class Labelled(NamedTuple):
    location: str
    text: str
    second_text: str | None
    label: str


class Empty(NamedTuple):
    """A record with nothing to learn."""

    location: str
    why: str  # the end of the sentence "dropped 3 records, ..."


class Sample(NamedTuple):
    """One tokenized sequence of at most `seq_len` tokens."""

    location: str
    tokens: np.ndarray
    # Causal: the tokens, IGNORED outside the answers, or None to learn all. Seq2seq: the target. Classifier: the
    # label's characters in the store, and its class in a batch.
    labels: np.ndarray | None = None
    segments: np.ndarray | None = None  # token_type_ids, for a pair of texts


# A record that is already tokenized is read as a `Sample` of any length.
Example = Document | Pair | Chat | Labelled | Sample | Empty
