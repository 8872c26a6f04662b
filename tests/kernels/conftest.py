"""Runs the kernel tests that take a `device` on the GPU, and on the CPU in Triton's interpreter."""

import importlib.util
from pathlib import Path

import pytest
import torch

if importlib.util.find_spec("triton") is None:
    collect_ignore = [path for path in Path(__file__).parent.glob("test_*.py") if path.name != "test_references.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "launches(*kernels): the Triton kernels that a test compares with references")


@pytest.fixture
def interpreter_on_cpu(device, request, monkeypatch):
    """On the CPU, interpret the kernels, and check that the test launches all that its `launches` marker names."""
    if device != "cpu":
        yield
        return
    pytest.importorskip("triton", minversion="3.7", reason="needs the interpreter of Triton 3.7")
    from tests.kernels.interpreter import interpreting

    # These grids are sized to fill a GPU. With fewer programs, small inputs also take several rounds of each loop.
    monkeypatch.setattr("fp8cli.kernels.cast.tensorwise_triton.PARTIAL_AMAXES", 2)
    monkeypatch.setattr("fp8cli.kernels.optim.grad_norm_triton.PARTIAL_SUMS", 2)
    monkeypatch.setattr("fp8cli.kernels.fused.norm_triton.BACKWARD_WARPS", 4)
    # In deterministic mode, `torch.empty` fills its result with NaN, so an element that a kernel skips cannot pass.
    torch.use_deterministic_algorithms(True)
    with interpreting() as launched:
        yield
    torch.use_deterministic_algorithms(False)
    assert launched >= {name for marker in request.node.iter_markers("launches") for name in marker.args}
