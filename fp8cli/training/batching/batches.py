"""Collates rows of samples into tensors, and divides the batches among steps and ranks."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from fp8cli.data.examples import Sample
from fp8cli.data.rows import Row, RowOrder, Rows
from fp8cli.kernels.loss.cross_entropy import IGNORED


@dataclass(frozen=True)
class Batch:
    """One micro-batch of B rows and S tokens."""

    input_ids: torch.Tensor  # [B, S]
    labels: torch.Tensor  # causal: [B, S], unshifted, and ignored on each sample's first token; other tasks: [B, L]
    tokens: int  # without padding
    labelled: int  # the number of labels that are not ignored
    locations: tuple[str, ...]  # the samples' files and lines, for error messages
    # Causal models use these.
    position_ids: torch.Tensor | None = None  # [B, S], from 0 in each sample
    cu_seqlens: torch.Tensor | None = None  # int32, if packed: each sample's start in the flat batch, then the end
    # Models for the other tasks use these.
    attention_mask: torch.Tensor | None = None
    token_type_ids: torch.Tensor | None = None
    is_filler: bool = False  # A rank with no rows left runs a filler, with zero loss, to join the collectives.

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: torch.Tensor) -> torch.Tensor:
            # A copy from pageable memory would make the host wait for the GPU's queue.
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        moved = {name: move(value) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]


def make_batch(rows: Sequence[Row], packed: bool, shape: tuple[int, int] | None = None) -> Batch:
    """Collate rows for a causal model, right-padded to `shape` or the longest row. Causality hides the padding."""
    height, width = shape or (len(rows), max(sum(len(sample.tokens) for sample in row) for row in rows))
    input_ids = np.zeros((height, width), dtype=np.int64)
    labels = np.full((height, width), IGNORED, dtype=np.int64)
    positions = np.tile(np.arange(width), (height, 1))
    starts = {index * width for index in range(height + 1)}
    for index, row in enumerate(rows):
        at = 0
        for sample in row:
            end = at + len(sample.tokens)
            input_ids[index, at:end] = sample.tokens
            labels[index, at + 1 : end] = (sample.tokens if sample.labels is None else sample.labels)[1:]
            positions[index, at:] = np.arange(width - at)
            starts.add(index * width + at)
            at = end
    cu_seqlens = torch.tensor(sorted(starts), dtype=torch.int32) if packed else None
    batch = _batch([sample for row in rows for sample in row], input_ids, labels)
    return replace(batch, position_ids=torch.from_numpy(positions), cu_seqlens=cu_seqlens)


def make_padded_batch(rows: Sequence[Row], pad_token: int, shape: tuple[int, int, int] | None = None) -> Batch:
    """Collate one sample a row for a bidirectional model. `shape` is the numbers of rows, tokens and labels."""
    samples = [sample for (sample,) in rows]
    height, width, label_width = shape or (len(samples), None, None)
    # Spare rows repeat the first without its labels: a row of padding alone may give NaN.
    filled = samples + [samples[0]._replace(labels=None)] * (height - len(samples))

    def stacked(arrays: Sequence[np.ndarray | None], padding: int, width: int | None) -> np.ndarray:
        table = np.full((height, width or max(len(x) for x in arrays if x is not None)), padding, dtype=np.int64)
        for index, array in enumerate(arrays):
            if array is not None:
                table[index, : len(array)] = array
        return table

    input_ids = stacked([sample.tokens for sample in filled], pad_token, width)
    labels = stacked([sample.labels for sample in filled], IGNORED, label_width)
    mask = torch.from_numpy(stacked([np.ones_like(sample.tokens) for sample in filled], 0, width))
    batch = replace(_batch(samples, input_ids, labels), attention_mask=mask)
    if all(sample.segments is None for sample in samples):
        return batch
    segments = stacked([sample.segments for sample in filled], 0, input_ids.shape[1])
    return replace(batch, token_type_ids=torch.from_numpy(segments))


def _batch(samples: Sequence[Sample], input_ids: np.ndarray, labels: np.ndarray) -> Batch:
    return Batch(
        torch.from_numpy(input_ids),
        torch.from_numpy(labels),
        tokens=sum(len(sample.tokens) for sample in samples),
        labelled=int((labels != IGNORED).sum()),
        locations=tuple(dict.fromkeys(sample.location for sample in samples if sample.location)),
    )


@dataclass(frozen=True)
class Collator:
    """Collates rows for a task. With `widths`, a batch is padded to `height` rows of the first width that fits."""

    task: str
    is_packed: bool = False
    height: int = 0
    widths: Sequence[int] = ()
    pad_token: int = 0
    longest_labels: int = 0

    def __call__(self, rows: Sequence[Row]) -> Batch:
        longest = max(sum(len(sample.tokens) for sample in row) for row in rows)
        width = next((width for width in self.widths if width >= longest), None)
        if self.task == "causal":
            return make_batch(rows, self.is_packed, (self.height, width) if width else None)
        labels = {"mlm": width or 0, "classification": 1}.get(self.task, self.longest_labels)
        return make_padded_batch(rows, self.pad_token, (self.height, width, labels) if width else None)


class Position(NamedTuple):
    """How far a run is through its data. It counts rows, so it holds for any number of ranks and any batch size."""

    epoch: int = 0
    row: int = 0


@dataclass(frozen=True)
class Batcher:
    """Makes one rank's batches of a dataset."""

    rows: Rows
    batch_size: int
    collate: Callable[[Sequence[Row]], Batch]
    # This gives a sample its final labels, as by masking tokens. Its second argument seeds any random choice.
    finish: Callable[[Sample, Sequence[int]], Sample]
    order: RowOrder
    rank: int = 0
    ranks: int = 1
    # This collates a process's first step, if given. The memory that is left after that step goes to caches.
    collate_first: Callable[[Sequence[Row]], Batch] | None = None

    def batches(self, order: Iterable[int], seed: int = 0, epoch: int = 0) -> Iterator[Batch]:
        """Yield this rank's batches. The ranks take turns, so each batch is one that a single process would make."""
        indices, size = iter(order), self.batch_size
        while turn := list(itertools.islice(indices, size * self.ranks)):
            own = turn[self.rank * size : (self.rank + 1) * size]
            batch = self.collate([[self.finish(x, (seed, epoch, at)) for x in self.rows[at]] for at in own or turn[:1]])
            yield batch if own else replace(batch, is_filler=True)

    def shuffled_batches(self, positions: range, seed: int, epoch: int) -> Iterator[Batch]:
        """Yield this rank's batches of the rows at these positions in the epoch's shuffled order."""
        return self.batches((self.order(at, seed, epoch) for at in positions), seed, epoch)

    def steps_per_epoch(self, micro_batches: int) -> int:
        return -(-len(self.rows) // (self.batch_size * micro_batches))

    def steps(self, micro_batches: int, seed: int, start: Position) -> Iterator[tuple[list[Batch], Position]]:
        """Yield each step's batches and the position after them, forever. `micro_batches` counts those of all ranks.

        Each epoch has every row once, in an order set by the seed alone. Its last step may be short.
        """
        (epoch, row), count = start, len(self.rows)
        batcher = replace(self, collate=self.collate_first or self.collate)
        while True:
            end = min(row + self.batch_size * micro_batches, count)
            batches, batcher = list(batcher.shuffled_batches(range(row, end), seed, epoch)), self
            epoch, row = (epoch, end) if end < count else (epoch + 1, 0)
            yield batches, Position(epoch, row)
