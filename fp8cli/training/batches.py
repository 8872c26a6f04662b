"""Packs samples into rows, and rows into batches."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fp8cli.kernels.cross_entropy import IGNORED
from fp8cli.training.data import Sample

Row = list[Sample]


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor  # [B, S]
    labels: torch.Tensor  # [B, S], unshifted; ignored on padding and on each sample's first token
    position_ids: torch.Tensor  # [B, S], from 0 in each sample
    boundaries: torch.Tensor | None  # where each sample starts in the flattened batch, and the end; None if unpacked
    tokens: int  # without padding
    labelled: int
    lines: tuple[int, ...]  # of the data file

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: torch.Tensor) -> torch.Tensor:
            # A copy from ordinary memory would make the host wait for the GPU's queue.
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        return replace(
            self,
            input_ids=move(self.input_ids),
            labels=move(self.labels),
            position_ids=move(self.position_ids),
            boundaries=None if self.boundaries is None else move(self.boundaries),
        )


def pack(samples: Sequence[Sample], seq_len: int) -> list[Row]:
    """Best fit, longest first: samples stay whole, and little of a row is left to padding."""
    rows: list[Row] = []
    rows_by_space: dict[int, list[Row]] = defaultdict(list)
    spaces: list[int] = []  # the keys above that have rows, sorted
    for sample in sorted(samples, key=lambda sample: -len(sample.tokens)):
        at = bisect.bisect_left(spaces, len(sample.tokens))
        if at == len(spaces):
            rows.append([])
            row, space = rows[-1], seq_len
        else:
            space = spaces[at]
            row = rows_by_space[space].pop()
            if not rows_by_space[space]:
                del spaces[at]
        row.append(sample)
        space -= len(sample.tokens)
        if not rows_by_space[space]:
            bisect.insort(spaces, space)
        rows_by_space[space].append(row)
    return rows


def make_batch(rows: Sequence[Row], packed: bool, shape: tuple[int, int] | None = None) -> Batch:
    """Padded to `shape`, or else to the longest row. Padding comes last in a row, so no sample can attend to it."""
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
            labels[index, at + 1 : end] = sample.tokens[1:]
            positions[index, at:] = np.arange(width - at)
            starts.add(index * width + at)
            at = end
    samples = [sample for row in rows for sample in row]
    tokens = sum(len(sample.tokens) for sample in samples)
    return Batch(
        torch.from_numpy(input_ids),
        torch.from_numpy(labels),
        torch.from_numpy(positions),
        torch.tensor(sorted(starts), dtype=torch.int32) if packed else None,
        tokens,
        labelled=tokens - len(samples),
        lines=tuple(sorted({sample.line for sample in samples if sample.line})),
    )


class Batcher:
    """The batches of one data set. `fixed_width` gives every batch one shape, so that one compiled graph serves."""

    def __init__(self, rows: Sequence[Row], batch_size: int, fixed_width: int | None = None) -> None:
        self.rows, self.batch_size = rows, batch_size
        self.shape = (batch_size, fixed_width) if fixed_width else None
        self.packed = any(len(row) > 1 for row in rows)

    def batches(self, order: Sequence[int]) -> Iterator[Batch]:
        for start in range(0, len(order), self.batch_size):
            rows = [self.rows[index] for index in order[start : start + self.batch_size]]
            yield make_batch(rows, self.packed, self.shape)

    def steps_per_epoch(self, micro_batches: int) -> int:
        return -(-len(self.rows) // (self.batch_size * micro_batches))

    def steps(self, micro_batches: int, seed: int) -> Iterator[list[Batch]]:
        """Without end. Each epoch has every row once, in an order set by the seed alone; its last step may be short."""
        rows_per_step = self.batch_size * micro_batches
        for epoch in itertools.count():
            order = np.random.default_rng([seed, epoch]).permutation(len(self.rows)).tolist()
            for start in range(0, len(order), rows_per_step):
                yield list(self.batches(order[start : start + rows_per_step]))
