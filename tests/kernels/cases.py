"""What the kernel tests share: the names of all kernels, the layouts that recipes use, and comparison helpers."""

import ast
from pathlib import Path

import pytest
import torch

import fp8cli
from fp8cli.hardware.archs import OCP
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
BLOCK_SCALED = [*BLOCKWISE, MX_AMD, MX_NVIDIA, *ONE_LAYOUT]
FINE = [*ROWWISE, *BLOCK_SCALED]


def case_name(layouts):
    return "+".join(
        granularity if wanted else "none" for wanted, granularity in zip(layouts, layouts.granularities, strict=False)
    )


def find_kernels(source_files):
    """Return the names of the `@triton.jit` functions that are launched: those that no other jit function calls."""
    sources = [text for path in source_files if "triton" in (text := path.read_text())]
    functions = [node for text in sources for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    jitted = [node for node in functions if any("jit" in ast.unparse(x) for x in node.decorator_list)]
    calls = [node for function in jitted for node in ast.walk(function) if isinstance(node, ast.Call)]
    called = {ast.unparse(call.func).removeprefix("tiles.") for call in calls}
    return {function.name for function in jitted} - called


def all_kernels():
    return find_kernels(Path(fp8cli.__file__).parent.rglob("*.py"))


def on_devices(names, cuda, cpu):
    """Parametrize a test by `device` and `names`, with one list of cases for the GPU and one for the interpreter."""
    cases = [
        pytest.param(device, *(case if "," in names else [case]), marks=marks)
        for device, marks, listed in (("cuda", pytest.mark.gpu, cuda), ("cpu", (), cpu))
        for case in listed
    ]
    return pytest.mark.parametrize(f"device, {names}", cases)


def repeats(device):
    """Repeat a comparison on the GPU, where a race or a stale register may show in only some launches."""
    return range(3 if device == "cuda" else 1)


def float8(role, device):
    """Return the device's dtype for "e4m3" or "e5m2". The interpreter lacks AMD's fnuz types."""
    return getattr(torch, (detect_gpu().arch.dtypes if device == "cuda" else OCP)[role == "e5m2"])


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    different = actual.contiguous().view(-1).view(torch.uint8) != expected.contiguous().view(-1).view(torch.uint8)
    assert not different.any(), f"{different.sum()} of {different.numel()} bytes differ"


def poison_free_memory(device):
    """Fill the GPU's cached memory, so that an element which a kernel leaves unwritten cannot be right by chance."""
    if device == "cuda":  # On the CPU, `interpreter_on_cpu` has every new tensor filled.
        for size in (2**27, *[2**19] * 8):
            torch.full((size,), 0x55, dtype=torch.uint8, device=device)
