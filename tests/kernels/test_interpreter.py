"""Checks that every kernel runs in the interpreter, and that the interpreter's harness can be trusted."""

import importlib
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.cases import all_kernels, assert_same_bits, find_kernels

# Kernels that need an operation which the interpreter lacks, as {name: reason}. test_compile_ahead.py compiles them.
COMPILED_ONLY = {}


def test_every_kernel_is_interpreted_or_listed_as_compiled_only():
    """`interpreter_on_cpu` fails a test that does not launch the kernels which its `launches` marker names."""
    interpreted = set()
    for path in Path(__file__).parent.glob("test_*.py"):
        members = vars(importlib.import_module(f"tests.kernels.{path.stem}"))
        for test in (member for name, member in members.items() if name.startswith("test_")):
            markers = [marker for marker in getattr(test, "pytestmark", []) if marker.name == "launches"]
            interpreted.update(*(marker.args for marker in markers))
    assert all_kernels() - interpreted == COMPILED_ONLY.keys()
    assert all(COMPILED_ONLY.values())


@triton.jit
def _offsets(SIZE: tl.constexpr):
    return tl.arange(0, SIZE)


@triton.jit()
def copy(x_ptr, out_ptr, SIZE: tl.constexpr):
    tl.store(out_ptr + _offsets(SIZE), tl.load(x_ptr + _offsets(SIZE)))


def test_a_kernel_is_found_whatever_its_name():
    assert find_kernels([Path(__file__)]) == {"copy"}


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.usefixtures("interpreter_on_cpu")
class TestHarness:
    def test_float8_rounds_to_nearest_even_and_saturates(self):
        x = torch.tensor([17.0, 19.0, 31.0, 1e6, -1e6, 2**-9, 2**-10, 3 * 2**-10])
        out = torch.empty(8, dtype=torch.float8_e4m3fn)
        copy[(1,)](x, out, 8)
        assert_same_bits(out.float(), torch.tensor([16.0, 20.0, 32.0, 448.0, -448.0, 2**-9, 0.0, 2**-8]))

    @pytest.mark.parametrize("sizes", [(7, 8), (8, 7)], ids=["load", "store"])
    def test_an_access_out_of_bounds_fails(self, sizes):
        with pytest.raises(triton.TritonError, match="1 addresses are out of bounds"):
            copy[(1,)](*map(torch.zeros, sizes), 8)

    @pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32])
    def test_an_unwritten_element_is_nan(self, dtype):
        assert torch.zeros(()).new_empty(8, dtype=dtype).float().isnan().all()
