"""The experts' Triton kernels against their twins, bit for bit."""

import math

import pytest
import torch

from fp8cli.float8.experts.routing import route
from fp8cli.kernels.layouts import Layouts
from fp8cli.kernels.moe import grouped
from tests.kernels.cases import assert_same_bits, float8, poison_free_memory

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")

from fp8cli.kernels.moe import grouped_triton  # noqa: E402

EXPERTS = 6


def groups_of(tokens, each=2):
    """The first expert gets most tokens, and the last none."""
    scores = torch.rand(tokens, EXPERTS, device="cuda") + torch.tensor([0.7, 0, 0, 0, 0, -9], device="cuda")
    return route(scores.topk(each).indices, EXPERTS)


def uneven(*shape, dtype=torch.bfloat16):
    sizes = (torch.rand(size, device="cuda").mul(-6).exp() for size in ((*shape[:-1], 1), shape[-1:]))
    return (torch.randn(shape, device="cuda") * math.prod(sizes)).to(dtype)


@pytest.mark.parametrize("layouts", [Layouts(True, True), Layouts(True, False), Layouts(False, True)], ids=str)
@pytest.mark.parametrize(("rows", "cols", "dtype"), [(1000, 768, torch.bfloat16), (139, 50, torch.float32)])
@pytest.mark.parametrize("source", ["tokens", "rows", "stack"])
def test_casts(source, rows, cols, dtype, layouts):
    groups = groups_of(rows)
    shape = {"tokens": (rows,), "rows": groups.tokens.shape, "stack": (EXPERTS, rows)}[source]
    for _ in range(3):
        x = uneven(*shape, cols, dtype=dtype)
        if source == "rows":
            x[groups.tokens < 0] = math.nan
        poison_free_memory()
        arguments = (x, groups, source == "tokens", float8("e4m3"), layouts)
        for actual, expected in zip(grouped_triton.cast(*arguments), grouped.cast(*arguments), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize(("cols", "each", "dtype"), [(2880, 4, torch.bfloat16), (50, 1, torch.float32)])
def test_sums(cols, each, dtype):
    groups = groups_of(333, each)
    arguments = (uneven(len(groups.tokens), cols + 14), groups.slots, cols, dtype)
    poison_free_memory()
    assert_same_bits(grouped_triton.summed(*arguments), grouped.summed(*arguments))
