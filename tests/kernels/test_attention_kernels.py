"""Compares the attention and convolution kernels, and the other attention backends, with their references."""

import pytest
import torch
import torch.nn.functional as F

from fp8cli.attention import backends, cudnn
from fp8cli.kernels.attention import conv, conv_triton, sinks, sinks_triton, varlen, varlen_triton
from fp8cli.kernels.attention.varlen import Scoring
from tests.kernels.cases import on_devices, poison_free_memory
from tests.support import sqnr

pytestmark = pytest.mark.usefixtures("interpreter_on_cpu")


def samples(device):
    """Samples of one token, of none, and of several blocks, and the empty ones that pad a CUDA graph's buffer."""
    starts = [0, 1, 1, 30, 530, 1100, 1100, 1100] if device == "cuda" else [0, 1, 1, 9, 75, 75]
    return torch.tensor(starts, dtype=torch.int32, device=device)


def attention_inputs(device, heads, groups, size):
    dtype, tokens = torch.bfloat16 if device == "cuda" else torch.float32, int(samples(device)[-1])
    counts = (heads, heads, groups, groups)
    return [torch.randn(tokens, count, size, device=device, dtype=dtype).requires_grad_() for count in counts]


def with_gradients(out, inputs, dy):
    return [out, *torch.autograd.grad(out, inputs, dy)]


def assert_agree(actual, expected):
    ratios = [sqnr(got, want) for got, want in zip(actual, expected, strict=True)]
    assert all(ratio > (40 if expected[0].itemsize == 2 else 100) for ratio in ratios), ratios


@pytest.mark.launches("attention_kernel", "query_gradient_kernel", "key_value_gradient_kernel")
@on_devices(
    "size, window, softcap",
    cuda=[(64, None, 2.0), (100, 33, None), (256, 200, 2.0), (512, None, None), (512, 200, None)],
    cpu=[(24, None, 2.0), (40, 19, None)],
)
def test_triton_attention(device, size, window, softcap, monkeypatch):
    if device == "cpu":  # Several blocks of tokens, and a head in two parts.
        monkeypatch.setitem(varlen_triton.BLOCKINGS, 128, [varlen_triton.Blocking(32, 32, 32, 4, 1)] * 3)
    (dy, *inputs), scoring = (
        attention_inputs(device, 4 if device == "cuda" else 2, 1 + size % 3 % 2, size),
        Scoring(size**-0.5, window, softcap),
    )
    poison_free_memory(device)
    out, lse = varlen_triton.forward(*inputs, samples(device), scoring)
    gradients = varlen_triton.backward(dy, out, lse, *inputs, samples(device), scoring)
    assert_agree([out, *gradients], with_gradients(varlen.attend(*inputs, samples(device), scoring), inputs, dy))


@pytest.mark.launches("sinks_kernel", "sink_gradient_kernel")
@on_devices("backend, window", cuda=[("triton", None), ("cudnn", None), ("cudnn", 128)], cpu=[("triton", 19)])
def test_sinks(device, backend, window, monkeypatch):
    if backend == "cudnn":
        pytest.importorskip("cudnn")
    (dy, *inputs), scoring = attention_inputs(device, 4, 2, 64 if device == "cuda" else 24), Scoring(0.15, window)
    logits = torch.tensor([-30, 0, 2.5, 6], device=device, dtype=dy.dtype, requires_grad=True)
    expected = varlen.attend(*inputs, samples(device), scoring, logits)
    dy = dy + 4 * expected.detach()  # Otherwise the terms of a sink's gradient cancel, and only their rounding is left.
    expected = with_gradients(expected, [*inputs, logits], dy)
    for kernels in (sinks_triton, sinks):
        monkeypatch.setattr(backends, "kernels_for", lambda *_, kernels=kernels: kernels)
        poison_free_memory(device)
        out = backends.attend(backend, *inputs, samples(device), longest=600, scoring=scoring, sinks=logits)
        assert_agree(with_gradients(out, [*inputs, logits], dy), expected)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["flash", "cudnn"])
@pytest.mark.parametrize(("size", "window"), [(64, None), (128, 7), (256, 200)])
def test_library_attention(device, backend, size, window):
    if backend == "cudnn":
        pytest.importorskip("cudnn")
    (dy, *inputs), scoring = attention_inputs(device, 4, 2, size), Scoring(0.1, window)
    poison_free_memory(device)
    out = backends.attend(backend, *inputs, samples(device), longest=600, scoring=scoring)
    expected = varlen.attend(*inputs, samples(device), scoring)
    assert_agree(with_gradients(out, inputs, dy), with_gradients(expected, inputs, dy))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["flash", "cudnn", "triton"])
@pytest.mark.parametrize(("size", "window"), [(64, None), (256, 200)])
def test_very_negative_scores_keep_the_gradients_finite(device, backend, size, window):
    """A kernel that scores the keys past a sample's end as 0 overflows in exp(0 - log-sum-exp)."""
    if backend == "cudnn":
        pytest.importorskip("cudnn")
    dy, *inputs = attention_inputs(device, 4, 2, size)
    inputs[0].data[..., 0], inputs[1].data[..., 0] = 30, -40
    cu_seqlens = torch.tensor([0, 1, 65, 257, 961, 1100], dtype=torch.int32, device=device)
    out = backends.attend(backend, *inputs, cu_seqlens, longest=704, scoring=Scoring(0.1, window))
    assert all(x.isfinite().all() for x in with_gradients(out, inputs, dy))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_cudnn_is_used_only_if_it_agrees(device, monkeypatch, caplog, fault):
    pytest.importorskip("cudnn")
    query, key = (torch.empty(1, heads, 512, 64, device=device, dtype=torch.bfloat16) for heads in (4, 2))
    monkeypatch.setattr(backends, "_cudnn_agrees", backends._cudnn_agrees.__wrapped__)
    assert backends.backend_for(query, key, 512, Scoring(0.1), 0.0) == "cudnn"
    right = cudnn.backward
    monkeypatch.setattr(cudnn, "backward", (lambda *x: [1.1 * y for y in right(*x)]) if fault == "wrong" else None)
    assert backends.backend_for(query, key, 512, Scoring(0.1), 0.0) == "flash"
    assert "in place of cuDNN's" in caplog.text


def test_the_first_keys_keep_to_the_sample_and_the_window(device):
    cu_seqlens = torch.tensor([0, 2, 2, 7, 7], dtype=torch.int32, device=device)
    assert varlen.first_keys(cu_seqlens, 7, None).tolist() == [0, 0, 2, 2, 2, 2, 2]
    assert varlen.first_keys(cu_seqlens, 7, 3).tolist() == [0, 0, 2, 2, 2, 3, 4]


@pytest.mark.launches("conv_kernel")
@pytest.mark.parametrize(("taps", "has_bias"), [(4, False), (2, True)])
def test_convolution(device, taps, has_bias, monkeypatch):
    cu_seqlens, width = (samples(device), 1040) if device == "cuda" else (torch.tensor([0, 1, 7, 12, 14]).int(), 20)
    if device == "cpu":
        monkeypatch.setattr(conv_triton, "RUN", 6)
    dtype, tokens = torch.bfloat16 if device == "cuda" else torch.float32, int(cu_seqlens[-1])
    shapes = [(tokens, width), (tokens, width), (width, taps), (width,)][: 3 + has_bias]
    dy, *inputs = (torch.randn(shape, device=device, dtype=dtype).requires_grad_() for shape in shapes)
    x, weight, bias = [*inputs, None][:3]
    positions = varlen.positions_in_samples(cu_seqlens, tokens)
    poison_free_memory(device)
    actual, expected = (
        with_gradients(x_.convolve(x, weight, bias, positions), inputs, dy) for x_ in (conv_triton, conv)
    )
    assert_agree(actual, expected)
    last = x[cu_seqlens[cu_seqlens < tokens][-1] :]
    alone = F.conv1d(last.t(), weight[:, None], bias, padding=taps - 1, groups=width)[:, : len(last)]
    assert_agree([expected[0][-len(last) :]], [F.silu(alone).t()])
