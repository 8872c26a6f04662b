"""The layouts that the recipes ask of the casts."""

import torch

from fp8cli.hardware.target import detect_gpu
from fp8cli.kernels.layouts import Layouts

DELAYED = ("delayed", "delayed")
ROWWISE = [
    Layouts(True, True, False, 16, ("row", "row")),
    Layouts(True, True, True, 16, ("row", "tensor")),
    Layouts(True, True, True, 16, ("tensor", "row")),
    Layouts(True, False, False, 16, ("row", "row")),
    Layouts(False, True, True, 16, ("row", "row")),
]
BLOCKWISE = [Layouts(True, True, True, 128, (granularity, granularity)) for granularity in ("1x128", "128x128")]
MX_AMD = Layouts(True, True, True, 128, ("mx", "mx"))
MX_NVIDIA = Layouts(True, True, True, 32, ("mx-swizzled", "mx-swizzled"))
ONE_LAYOUT = [
    BLOCKWISE[0]._replace(straight=False),
    BLOCKWISE[1]._replace(transposed=False),
    MX_NVIDIA._replace(transposed=False),
]
FINE = [*ROWWISE, *BLOCKWISE, MX_AMD, MX_NVIDIA, *ONE_LAYOUT]


def case_name(layouts):
    return "+".join(
        granularity if wanted else "none" for wanted, granularity in zip(layouts, layouts.granularities, strict=False)
    )


def float8(role):
    return getattr(torch, detect_gpu().arch.dtypes[role == "e5m2"])


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    different = actual.contiguous().view(-1).view(torch.uint8) != expected.contiguous().view(-1).view(torch.uint8)
    assert not different.any(), f"{different.sum()} of {different.numel()} bytes differ"


def poison_free_memory():
    """So that an element which a kernel leaves unwritten cannot be right by chance."""
    for size in (2**27, *[2**19] * 8):
        torch.full((size,), 0x55, dtype=torch.uint8, device="cuda")
