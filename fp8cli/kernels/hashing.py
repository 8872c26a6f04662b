"""An integer hash, from which stochastic rounding and dropout draw bits that are the same on every device."""

import torch

# Odd multipliers, from MurmurHash3's finalizer.
MIX_A, MIX_B = 0x85EBCA6B, 0xC2B2AE35
WORD = 0xFFFFFFFF


def mix(h: torch.Tensor) -> torch.Tensor:
    """Return a 32-bit hash of each 32-bit element. Both are held in int64."""
    h = ((h ^ (h >> 16)) * MIX_A) & WORD
    h = ((h ^ (h >> 13)) * MIX_B) & WORD
    return h ^ (h >> 16)
