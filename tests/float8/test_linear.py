"""The layer, in the tensorwise recipe. Emulated on the CPU, and for real where there is a GPU."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import fp8cli
from fp8cli.float8.observers import observe_float8
from tests.support import ScaledMmCalls, forward_backward, sqnr


def pair(module, device="cpu", dtype=torch.float32, **options):
    """A converted module, and its exact copy."""
    module = module.to(device, dtype)
    exact = copy.deepcopy(module)
    assert fp8cli.convert(module, recipe="tensorwise", layers="all", misfit="pad", **options).float8_layers
    return module, exact


def assert_close_to_exact(module, exact, x, dy=None, output_db=25, gradient_db=22):
    actual, expected = forward_backward(module, x, dy), forward_backward(exact, x, dy)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert sqnr(ours, theirs) >= (gradient_db if index else output_db), f"result {index}"


@pytest.mark.parametrize("tokens", [1, 15])
def test_trains_on_any_number_of_tokens(device, tokens):
    layer, _ = pair(nn.Linear(32, 32, bias=False), device)
    x = torch.randn(tokens, 32, device=device)
    target = x @ torch.randn(32, 32, device=device) / 6
    optimizer, losses = torch.optim.SGD(layer.parameters(), lr=0.2), []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(layer(x), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("make", [lambda: nn.Linear(32, 24), lambda: Conv1D(24, 32)], ids=["linear", "conv1d"])
def test_no_tokens_give_an_empty_output_and_zero_gradients(device, make):
    layer, _ = pair(make(), device)
    y, dx, dw, db = forward_backward(layer, torch.randn(2, 0, 32, device=device))
    assert (y.shape, dx.shape, dw.shape) == ((2, 0, 24), (2, 0, 32), layer.weight.shape)
    assert not dw.any() and not db.any()


@pytest.mark.parametrize("sizes", [(712, 896), (32, 24), (64, 50257)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_stays_inside_the_cast(device, sizes, dtype):
    layer, exact = pair(nn.Linear(*sizes), device, dtype)
    x, dy = (torch.randn(3, 11, size, device=device, dtype=dtype) for size in sizes)
    with ScaledMmCalls() as spy:
        assert_close_to_exact(layer, exact, x, dy)
    assert len(spy.calls) == 3
    assert all(size % 16 == 0 for _, b in spy.calls for size in b.shape)
    assert {k: v.shape for k, v in layer.state_dict().items()} == {k: v.shape for k, v in exact.state_dict().items()}
    assert layer(x).is_contiguous()


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    lead=st.lists(st.integers(1, 7), max_size=3),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    kind=st.sampled_from(["linear", "unbiased", "conv1d"]),
)
def test_any_shape_is_exact_on_values_that_float8_holds(device, lead, sizes, kind):
    def signs(*shape):
        return (torch.randint(2, shape) * 2.0 - 1).to(device)

    torch.manual_seed(0)
    layer = Conv1D(*sizes[::-1]) if kind == "conv1d" else nn.Linear(*sizes, bias=kind == "linear")
    for parameter in layer.parameters():
        parameter.data = signs(*parameter.shape)
    layer, exact = pair(layer, device)
    x, dy = signs(*lead, sizes[0]), signs(*lead, sizes[1])
    for ours, theirs in zip(forward_backward(layer, x, dy), forward_backward(exact, x, dy), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("target", [{}, {"arch": "mi300x", "emulate": True}], ids=["own", "fnuz"])
def test_a_gradient_with_stride_zero(device, compiled, target):
    model, exact = pair(nn.Sequential(nn.Linear(2048, 4096), nn.Linear(4096, 128)), device, **target)
    if compiled:
        model.forward = torch.compile(model.forward, fullgraph=True)
    assert_close_to_exact(model, exact, torch.randn(64, 2048, device=device))


@pytest.mark.parametrize(
    ("arch", "e4m3", "e5m2", "limit"),
    [
        ("h100", torch.float8_e4m3fn, torch.float8_e5m2, 448),
        ("mi300x", torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, 240),
        ("mi355x", torch.float8_e4m3fn, torch.float8_e5m2, 448),
    ],
)
def test_the_arch_sets_the_types_of_all_three_gemms(arch, e4m3, e5m2, limit):
    layer, _ = pair(nn.Linear(32, 48), arch=arch)
    with ScaledMmCalls() as spy:
        forward_backward(layer, 1e4 * torch.randn(15, 32))
    assert [(a.dtype, b.dtype) for a, b in spy.calls] == [(e4m3, e4m3), (e5m2, e4m3), (e5m2, e4m3)]
    assert [operand.float().abs().max() for operand in spy.calls[0]] == [limit, limit]


@pytest.mark.parametrize("size", [1e-25, 1e-12, 1e12, 1e30])
def test_very_small_and_large_values_keep_their_precision(device, size):
    layer, exact = pair(nn.Linear(64, 48, bias=False), device)
    x, dy = torch.randn(33, 64, device=device), torch.randn(33, 48, device=device)
    assert_close_to_exact(layer, exact, size * x, dy)
    assert_close_to_exact(layer, exact, x, size * dy)


@pytest.mark.parametrize("size", [0.0, 1e-42])
def test_zeros_give_zeros(device, size):
    layer, _ = pair(nn.Linear(32, 32, bias=False), device)
    x = torch.full((15, 32), size, device=device)
    assert all(result.abs().max() <= 32 * size for result in forward_backward(layer, x, x))
    nn.init.zeros_(layer.weight)
    assert not layer(torch.randn_like(x)).any()


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
@pytest.mark.parametrize("target", [{}, {"arch": "mi300x", "emulate": True}], ids=["own", "fnuz"])
def test_inf_and_nan_stay_visible(device, bad, where, target):
    layer, exact = pair(nn.Linear(32, 32, bias=False), device, torch.bfloat16, **target)
    x, dy = (torch.randn(15, 32, device=device, dtype=torch.bfloat16) for _ in range(2))
    for tensor in {"input": [x], "weight": [layer.weight.data, exact.weight.data], "gradient": [dy]}[where]:
        tensor[3, 5] = bad
    for ours, theirs in zip(forward_backward(layer, x, dy), forward_backward(exact, x, dy), strict=True):
        assert not (ours.isfinite() & ~theirs.isfinite()).any()


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_fp32_weights_under_autocast(device, input_dtype):
    layer, exact = pair(nn.Linear(40, 24), device)
    x = torch.randn(15, 40, device=device, dtype=input_dtype)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
        assert_close_to_exact(layer, exact, x, torch.randn(15, 24, device=device, dtype=torch.bfloat16))
    assert layer.weight.grad.dtype == layer.bias.grad.dtype == torch.float32


@pytest.mark.parametrize(("frozen", "wants_input", "gemms"), [(True, True, 2), (False, False, 2), (True, False, 1)])
def test_only_the_gemms_that_autograd_asks_for_run(device, frozen, wants_input, gemms):
    layer, _ = pair(nn.Linear(32, 48).requires_grad_(not frozen), device)
    layer.bias.requires_grad_()
    with ScaledMmCalls() as spy:
        layer(torch.randn(15, 32, device=device, requires_grad=wants_input)).sum().backward()
    assert len(spy.calls) == gemms
    assert (layer.weight.grad is None) == (not layer.weight.requires_grad) == frozen
    if frozen:
        assert all(a.shape[0] == 15 for a, _ in spy.calls)  # tokens are padded for the weight gradient alone


def test_inference_mode(device):
    layer, _ = pair(nn.Linear(40, 24), device)
    x = torch.randn(15, 40, device=device)
    with torch.inference_mode():
        inferred = layer(x.clone())
    assert torch.equal(inferred, layer(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_changes_nothing(device, reentrant):
    model, _ = pair(nn.Sequential(nn.Linear(40, 24), nn.GELU(), nn.Linear(24, 8)), device)
    x = torch.randn(15, 40, device=device, requires_grad=True)
    state = copy.deepcopy(model.state_dict())
    expected = [result.clone() for result in forward_backward(model, x)]
    model.zero_grad()
    y = checkpoint(model, x, use_reentrant=reentrant)
    y.sum().backward()
    assert all(map(torch.equal, [y, x.grad, *(p.grad for p in model.parameters())], expected))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_converted_and_independent(duplicate):
    layer, exact = pair(nn.Linear(40, 24))
    reference, x = duplicate(layer), torch.randn(15, 40)
    before = layer(x)
    assert torch.equal(reference(x), before) and not torch.equal(before, exact(x))
    nn.init.zeros_(reference.weight)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_moving_after_conversion(device, dtype):
    layer, exact = pair(nn.Linear(40, 24))
    x, dy = (torch.randn(15, size, device=device, dtype=dtype) for size in (40, 24))
    assert_close_to_exact(layer.to(device, dtype), exact.to(device, dtype), x, dy)


def test_conversion_on_meta(device):
    layer, exact = pair(nn.Linear(40, 24), "meta")[0], nn.Linear(40, 24, device=device)
    assert forward_backward(layer, torch.empty(15, 40, device="meta"))[0].shape == (15, 24)
    layer.to_empty(device=device).load_state_dict(exact.state_dict())
    with ScaledMmCalls() as spy:
        assert_close_to_exact(layer, exact, torch.randn(15, 40, device=device))
    assert len(spy.calls) == 3


def test_the_output_may_be_changed_in_place(device):
    model, _ = pair(nn.Sequential(nn.Linear(32, 24), nn.ReLU(inplace=True)), device)
    for shape in ((1, 32), (2, 5, 32)):
        y, _, _, db = forward_backward(model, torch.randn(shape, device=device))
        assert torch.equal(db, (y > 0).flatten(0, -2).sum(0).float())


def test_wrong_input_is_refused_as_nn_linear_would():
    layer, _ = pair(nn.Linear(30, 16))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(torch.randn(4, 32))
    with pytest.raises(RuntimeError, match="same dtype"):
        layer(torch.randn(4, 30).bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_path_through_the_layer_keeps_its_gradients_when_compiled(device, dtype):
    class Branches(nn.ModuleList):
        def forward(self, x):
            return torch.cat([layer(x) for layer in self], dim=-1)

        def get_output_embeddings(self):
            return self[0]  # its forward stays in bf16

    layers = [nn.Linear(32, size, bias=bias) for size in (32, 24) for bias in (False, True)]
    model, exact = pair(Branches([nn.Linear(32, 32, bias=False), *layers, Conv1D(32, 32)]), device, dtype)
    model.forward = torch.compile(model.forward, fullgraph=True)
    x, dy = (torch.randn(45, size, device=device, dtype=dtype) for size in (32, 176))
    assert_close_to_exact(model, exact, x, dy)


@pytest.mark.slow
def test_a_new_length_every_batch_compiles_a_bounded_number_of_times(device):
    model, exact = pair(nn.Sequential(nn.Linear(40, 250), nn.GELU(), Conv1D(32, 250)), device)
    counter = CompileCounterWithBackend("inductor")
    model.forward = torch.compile(model.forward, backend=counter, fullgraph=True)
    for length in (15, 16, 17, 31, 32, 48, 100, 129, 256, 7):
        with observe_float8() as seen:
            x = torch.randn(3, length, 40, device=device)
            assert_close_to_exact(model, exact, x, torch.randn(3, length, 32, device=device), 22, 19)  # two layers deep
        assert seen == {model[0].weight.data_ptr(), model[2].weight.data_ptr()}
    assert counter.frame_count == 2


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_next_pass_sees_weights_changed_by_any_route(device, compiled):
    model, exact = pair(nn.Sequential(nn.Linear(32, 32, bias=False)), device)
    layer, x = model[0], torch.randn(15, 32, device=device)
    if compiled:
        model.forward = torch.compile(model.forward, fullgraph=True)
    routes = [
        lambda: layer.weight.data.mul_(-3),
        lambda: setattr(layer.weight, "data", torch.randn_like(layer.weight)),
        lambda: layer.load_state_dict({"weight": torch.randn_like(layer.weight)}),
        lambda: torch.optim.AdamW(layer.parameters(), lr=2.0, fused=True).step(),
        lambda: setattr(layer, "weight", nn.Parameter(torch.randn_like(layer.weight))),
    ]
    for change in routes:
        before = forward_backward(model, x)[0]
        change()
        exact.load_state_dict(model.state_dict())
        assert sqnr(model(x), exact(x)) > 25 > sqnr(before, exact(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equals_torchao_on_aligned_shapes(device, dtype):
    torchao = pytest.importorskip("torchao.float8")
    ours, theirs = pair(nn.Sequential(nn.Linear(256, 384, bias=False)), device, dtype)
    torchao.convert_to_float8_training(theirs, config=torchao.Float8LinearConfig(emulate=device == "cpu"))
    x, dy = (torch.randn(4, 32, size, device=device, dtype=dtype) for size in (256, 384))
    # The casts are equal; only the rounding of the sums may differ. Another scale would give 25 dB.
    assert_close_to_exact(ours, theirs, x, dy, output_db=70, gradient_db=70)


@pytest.mark.slow
def test_compiled_siblings_share_one_cast_of_their_input(device):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(32, 48), nn.Linear(32, 48)

        def forward(self, x):
            return self.gate(x) * self.up(x)

    model, _ = pair(Gated(), device)
    model.forward = torch.compile(model.forward, fullgraph=True)
    x = torch.randn(15, 32, device=device, requires_grad=True)
    model(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    assert sum(event.name == "fp8cli::cast" for event in profile.events()) == 3


@pytest.mark.gpu
def test_a_layer_converted_for_another_gpu_refuses_to_run():
    layer, _ = pair(nn.Linear(32, 32), "cuda")
    layer.float8 = layer.float8._replace(arch="gfx1250")
    with pytest.raises(fp8cli.Fp8Error, match="converted for gfx1250"):
        layer(torch.randn(4, 32, device="cuda"))
