"""Compares the experts' kernels with their references, bit for bit."""

import math

import pytest
import torch

from fp8cli.float8.experts.routing import route
from fp8cli.kernels.layouts import Layouts
from fp8cli.kernels.moe import grouped, grouped_triton
from tests.kernels.cases import assert_same_bits, float8, on_devices, poison_free_memory, repeats

pytestmark = pytest.mark.usefixtures("interpreter_on_cpu")

EXPERTS = 6


def groups_of(device, tokens, top_k=2):
    """Route tokens at random, so that the first expert gets the most and the last gets none."""
    scores = torch.rand(tokens, EXPERTS, device=device) + torch.tensor([0.7, 0, 0, 0, 0, -9], device=device)
    return route(scores.topk(top_k).indices, EXPERTS)


def uneven(device, *shape, dtype=torch.bfloat16):
    """Return random values whose rows and columns all differ in magnitude."""
    sizes = (torch.rand(size, device=device).mul(-6).exp() for size in ((*shape[:-1], 1), shape[-1:]))
    return (torch.randn(shape, device=device) * math.prod(sizes)).to(dtype)


@pytest.mark.launches("grouped_amax_kernel", "grouped_cast_kernel")
@pytest.mark.parametrize("layouts", [Layouts(True, True), Layouts(True, False), Layouts(False, True)], ids=str)
@on_devices(
    "rows, cols, dtype", cuda=[(1000, 768, torch.bfloat16), (139, 50, torch.float32)], cpu=[(139, 70, torch.bfloat16)]
)
@pytest.mark.parametrize("source", ["tokens", "rows", "stack"])
def test_casts(device, source, rows, cols, dtype, layouts):
    groups = groups_of(device, rows)
    shape = {"tokens": (rows,), "rows": groups.tokens.shape, "stack": (EXPERTS, rows)}[source]
    for _ in repeats(device):
        x = uneven(device, *shape, cols, dtype=dtype)
        if source == "rows":
            x[groups.tokens < 0] = math.nan
        poison_free_memory(device)
        arguments = (x, groups, source == "tokens", float8("e4m3", device), layouts)
        for actual, expected in zip(grouped_triton.cast(*arguments), grouped.cast(*arguments), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.launches("summed_kernel")
@pytest.mark.parametrize(("cols", "top_k", "dtype"), [(2880, 4, torch.bfloat16), (50, 1, torch.float32)])
def test_sums(device, cols, top_k, dtype):
    groups = groups_of(device, 333 if device == "cuda" else 7, top_k)
    arguments = (uneven(device, len(groups.tokens), cols + 14), groups.slots, cols, dtype)
    poison_free_memory(device)
    assert_same_bits(grouped_triton.summed(*arguments), grouped.summed(*arguments))
