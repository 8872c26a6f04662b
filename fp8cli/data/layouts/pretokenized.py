"""Reads a record that is already tokenized."""

from collections.abc import Collection

import numpy as np

from fp8cli.data.examples import Empty, Sample
from fp8cli.data.labels import label_to_array
from fp8cli.data.layouts.cells import NO_ANSWER, Cells
from fp8cli.data.layouts.forms import LOSS_MASKS
from fp8cli.data.readers.values import list_of
from fp8cli.errors import Fp8Error
from fp8cli.kernels.loss.cross_entropy import IGNORED


def read_tokens(cells: Cells, task: str, unlabelled: Collection[str]) -> Sample | Empty:
    """Return the record's tokens without their padding, and the labels that the task needs."""
    tokens = _numbers(cells, "input_ids")
    if tokens is None:
        return Empty(cells.location, "whose 'input_ids' are empty")
    mask = _numbers(cells, "attention_mask", like=tokens)
    real = np.ones(len(tokens), bool) if mask is None else mask != 0
    labels = segments = None
    if task == "causal":
        labels = _causal_labels(cells, tokens)
        labels = labels if labels is None else labels[real]
        if labels is not None and (labels[1:] == IGNORED).all():
            return Empty(cells.location, f"{NO_ANSWER} to learn")
    elif task == "seq2seq":
        labels = _numbers(cells, "labels")
        if labels is None or (labels == IGNORED).all():
            return Empty(cells.location, f"{NO_ANSWER} in 'labels'")
        labels = np.array(labels[: np.flatnonzero(labels != IGNORED)[-1] + 1])
    elif task == "classification":
        label = cells.label("label" if "label" in cells.fields else "labels", unlabelled)
        if isinstance(label, Empty):
            return label
        labels, segments = label_to_array(label), _numbers(cells, "token_type_ids", like=tokens)
    return Sample(cells.location, tokens[real], labels, segments if segments is None else segments[real])


def _causal_labels(cells: Cells, tokens: np.ndarray) -> np.ndarray | None:
    labels = _numbers(cells, "labels", like=tokens)
    if labels is not None:
        learnt = labels != IGNORED
        if (labels != tokens)[learnt].any() and learnt[:-1].any() and (labels[:-1] == tokens[1:])[learnt[:-1]].all():
            raise Fp8Error(
                f"{cells.location}: 'labels' are shifted by one token, and training would shift them again. "
                f"Give each position its own token, or {IGNORED}."
            )
    for name in LOSS_MASKS:
        if (mask := _numbers(cells, name, like=tokens)) is not None:
            labels = np.where(mask, tokens if labels is None else labels, IGNORED)
    return labels


def _numbers(cells: Cells, name: str, like: np.ndarray | None = None) -> np.ndarray | None:
    """Return a column of whole numbers, or None if it is empty. With `like`, it must have that length."""
    values = list_of(cells.location, f"'{name}'", cells.value(name))
    if not values:
        return None
    is_whole = set(map(type, values)) <= ({int, bool} if "mask" in name else {int})
    lowest = min(set(values) - {IGNORED} if name == "labels" else values, default=0) if is_whole else -1
    if lowest < 0 or max(values) >= 2**31:
        wanted = "a flat list of whole numbers from 0" + f", or {IGNORED}" * (name == "labels")
        raise Fp8Error(f"{cells.location}: '{name}' must be {wanted}. Fix the record.")
    if like is not None and len(values) != len(like):
        raise Fp8Error(
            f"{cells.location}: '{name}' has {len(values):,} items, and 'input_ids' has {len(like):,}. "
            "Give one for each token."
        )
    return np.array(values, np.int32)
