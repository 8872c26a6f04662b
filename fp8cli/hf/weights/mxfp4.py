"""Decodes stacked experts that are stored in MXFP4, as gpt-oss's are.

A weight NAME [E, I, O] is stored transposed, in blocks of 32 along I:

    NAME_blocks    uint8 [E, O, I / 32, 16]    two e2m1 values in each byte, the low bits first
    NAME_scales    uint8 [E, O, I / 32]        e8m0: the biased exponent of a power of two
"""

import torch

BLOCKS, SCALES = "_blocks", "_scales"
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decoded_shape(blocks: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the weight's shape, or None if these are not the shapes of its blocks and scales."""
    return (scales[0], 32 * scales[2], scales[1]) if len(scales) == 3 and blocks == (*scales, 16) else None


def decode(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return the weight in bf16, which holds it exactly. It is decoded one expert at a time, to bound the memory."""
    values, byte = torch.tensor([*_MAGNITUDES, *(-x for x in _MAGNITUDES)]), torch.arange(256)
    pairs = torch.stack([values[byte & 15], values[byte >> 4]], dim=1)
    weight = torch.empty((len(scales), 32 * scales.shape[2], scales.shape[1]), dtype=torch.bfloat16)
    for matrix, codes, exponents in zip(weight, blocks, scales.view(torch.float8_e8m0fnu), strict=True):
        matrix.copy_((pairs[codes.int()].flatten(2) * exponents.float()[..., None]).flatten(1).t())
    return weight
