"""Lays rows of samples out as tensors, and deals them out in steps."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from fp8cli.data.examples import Sample
from fp8cli.data.rows import Row, Rows, shuffled
from fp8cli.kernels.loss.cross_entropy import IGNORED


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor  # [B, S]
    labels: torch.Tensor  # causal: [B, S], unshifted, and ignored on each sample's first token; else [B, L]
    tokens: int  # without padding
    labelled: int
    locations: tuple[str, ...]  # in the data
    # Causal models:
    position_ids: torch.Tensor | None = None  # [B, S], from 0 in each sample
    cu_seqlens: torch.Tensor | None = None  # where each sample starts in the flattened batch, and the end, if packed
    # The others:
    attention_mask: torch.Tensor | None = None
    token_type_ids: torch.Tensor | None = None
    is_filler: bool = False  # counts for nothing: it keeps a rank that has no rows left in step with the others

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: torch.Tensor) -> torch.Tensor:
            # A copy from ordinary memory would make the host wait for the GPU's queue.
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        moved = {name: move(value) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]


def make_batch(rows: Sequence[Row], packed: bool, shape: tuple[int, int] | None = None) -> Batch:
    """For a causal model. Padded to `shape`, or else to the longest row; no sample attends to what follows it."""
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
    """For a model that attends both ways, one sample a row. `shape` is rows, tokens and labels."""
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


class Position(NamedTuple):
    """How far a run is through its data, in rows of the whole job: no rank or micro-batch size enters into it."""

    epoch: int = 0
    row: int = 0


@dataclass(frozen=True)
class Batcher:
    """The batches of one data set."""

    rows: Rows
    batch_size: int
    collate: Callable[[Sequence[Row]], Batch]
    # Gives a sample its final labels. The numbers seed whatever it draws.
    finish: Callable[[Sample, Sequence[int]], Sample]
    rank: int = 0
    ranks: int = 1

    def batches(self, order: Iterable[int], seed: int = 0, epoch: int = 0) -> Iterator[Batch]:
        """This rank's. The ranks take turns, so each batch is one that a single process would have made."""
        indices, size = iter(order), self.batch_size
        while turn := list(itertools.islice(indices, size * self.ranks)):
            own = turn[self.rank * size : (self.rank + 1) * size]
            batch = self.collate([[self.finish(x, (seed, epoch, at)) for x in self.rows[at]] for at in own or turn[:1]])
            yield batch if own else replace(batch, is_filler=True)

    def shuffled_batches(self, positions: range, seed: int, epoch: int) -> Iterator[Batch]:
        """This rank's batches of the rows at these positions in an epoch's order."""
        return self.batches((shuffled(at, len(self.rows), f"{seed} {epoch}") for at in positions), seed, epoch)

    def steps_per_epoch(self, micro_batches: int) -> int:
        return -(-len(self.rows) // (self.batch_size * micro_batches))

    def steps(self, micro_batches: int, seed: int, start: Position) -> Iterator[tuple[list[Batch], Position]]:
        """Without end: each step's batches, and the position after them. `micro_batches` counts those of all ranks.

        Each epoch has every row once, in an order set by the seed alone; its last step may be short.
        """
        (epoch, row), count = start, len(self.rows)
        while True:
            end = min(row + self.batch_size * micro_batches, count)
            batches = list(self.shuffled_batches(range(row, end), seed, epoch))
            epoch, row = (epoch, end) if end < count else (epoch + 1, 0)
            yield batches, Position(epoch, row)
