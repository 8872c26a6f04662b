"""Finds the tokens whose rows in the embedding or the head were never trained.

No gradient tells such rows apart. They stay zero, or at the mean that they were resized with, or weight decay and the
softmax move them all to one point. Rows that were trained lie much further apart.
"""

from collections.abc import Collection

import torch

from fp8cli.hf.weights.reader import Weights, row_ranges

_NEAR = 0.05  # of the median row's norm


def read_rows(weights: Weights, key: str, tokens: Collection[int]) -> torch.Tensor:
    """Return these K rows [K, H] of a matrix, in float32."""
    return torch.cat([weights.read(key, slice(token, token + 1)) for token in tokens]).float()


def untrained_tokens(weights: Weights, key: str, candidates: Collection[int]) -> set[int]:
    """Return the candidates whose row of the matrix `key` [V, H] is near zero, the mean row, or another row."""
    tokens, shape = sorted(candidates), weights.shapes[key]
    own, indices = read_rows(weights, key, tokens), torch.tensor(tokens)
    nearest, total, norms = own.norm(dim=1), torch.zeros(shape[1]), []
    for rows in row_ranges(shape):
        others = weights.read(key, rows).float()
        is_itself = indices[:, None] == torch.arange(len(others)) + rows.start
        nearest = nearest.minimum(torch.cdist(own, others).masked_fill(is_itself, torch.inf).amin(dim=1))
        total += others.sum(dim=0)
        norms.append(others.norm(dim=1))
    nearest = nearest.minimum((own - total / shape[0]).norm(dim=1))
    return set(indices[nearest <= _NEAR * torch.cat(norms).median()].tolist())
