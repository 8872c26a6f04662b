"""Delayed scaling, and the history that it keeps."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8cli
from fp8cli.conversion.apply import scaling_histories
from fp8cli.float8.amax_history import LENGTH
from tests.support import forward_backward, sqnr


def mlp(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 24), nn.GELU(), nn.Linear(24, 32, bias=False)).to(device)
    fp8cli.convert(model, recipe="delayed", layers="all", misfit="pad")
    return model


def histories(model):
    return torch.stack(list(scaling_histories(model).values()))


def test_the_scale_comes_from_earlier_steps_and_forgets_them(device):
    layer, x, dy = mlp(device)[2], torch.randn(15, 24, device=device), torch.randn(15, 32, device=device)
    exact = x @ layer.weight.t()
    assert sqnr(forward_backward(layer, x, dy)[0], exact) > 25  # with no history yet, by the present amax
    expected = torch.stack([tensor.abs().max() for tensor in (x, layer.weight, dy)])
    assert torch.equal(histories(layer)[0, :, 0], expected) and not histories(layer)[0, :, 1:].any()
    assert sqnr(forward_backward(layer, 1e7 * x, dy)[0], 1e7 * exact) < 1  # clamped to the old amax
    assert sqnr(layer(1e7 * x), 1e7 * exact) > 25
    lost = [sqnr(forward_backward(layer, x, dy)[0], exact) < 3 for _ in range(LENGTH + 1)]
    assert lost == [True] * LENGTH + [False]


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_bad_value_shows_at_once_and_is_not_remembered(device, bad):
    model, x = mlp(device), torch.randn(15, 40, device=device)
    expected = forward_backward(model, x)[0]
    spoilt = x.clone()
    spoilt[3, 5] = bad
    assert forward_backward(model, spoilt)[0].isnan().all()
    assert torch.equal(model(x), expected)


def test_the_history_is_no_part_of_the_model_and_evaluation_leaves_it(device):
    model, x = mlp(device), torch.randn(15, 40, device=device)
    forward_backward(model, x)
    assert list(model.state_dict()) == ["0.weight", "0.bias", "2.weight"] and not list(model.buffers())
    before, reference = histories(model), copy.deepcopy(model)
    with torch.inference_mode():
        model(9 * x)
    forward_backward(reference, 9 * x)
    assert torch.equal(histories(model.bfloat16().cpu()), before.cpu()) and not torch.equal(
        histories(reference), before
    )
    fp8cli.revert(model)
    assert vars(model[0]).keys() == vars(nn.Linear(1, 1)).keys()


@pytest.mark.parametrize("route", ["to_empty", "assign"])
def test_a_model_converted_on_meta_starts_with_an_empty_history(device, route):
    model, expected, x = mlp("meta"), mlp(device), torch.randn(15, 40, device=device)
    model = model.to_empty(device=device) if route == "to_empty" else model
    model.load_state_dict(copy.deepcopy(expected.state_dict()), assign=route == "assign")
    for size in (1, 3):
        assert all(map(torch.equal, forward_backward(model, size * x), forward_backward(expected, size * x)))


WAYS = {
    "checkpointed": lambda model, _: lambda x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, _: lambda x: checkpoint(model, x, use_reentrant=True),
    "compiled": lambda model, compile: compile(model),
    "checkpoint-around-compiled": lambda model, compile: lambda x: checkpoint(compile(model), x, use_reentrant=False),
    "compiled-around-checkpoint": lambda model, compile: compile(lambda x: checkpoint(model, x, use_reentrant=False)),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_step_is_remembered_once_however_it_runs(device, way):
    plain, model = mlp(device), mlp(device)
    run = WAYS[way](model, lambda function: torch.compile(function, fullgraph=True))
    dy = torch.randn(15, 32, device=device)
    for step, size in enumerate((1.0, 4.0, 0.5, 9.0), start=1):  # a scale from the wrong step would clamp otherwise
        x = (size * torch.randn(15, 40, device=device)).requires_grad_()
        model.zero_grad()
        y = run(x)
        y.backward(size * dy)
        actual = [y, x.grad, *(parameter.grad for parameter in model.parameters())]
        assert min(map(sqnr, actual, forward_backward(plain, x, size * dy))) > 60
        torch.testing.assert_close(histories(model), histories(plain))
        assert (histories(model).count_nonzero(dim=2) == step).all()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["compiled", "compiled-around-checkpoint"])
def test_two_forward_passes_may_share_a_backward_pass(device, way):
    model, x = mlp(device), torch.randn(15, 40, device=device, requires_grad=True)
    run = WAYS[way](model, lambda function: torch.compile(function, fullgraph=True))
    (run(x) + run(2 * x)).sum().backward()
    assert histories(model)[0, 0, :3].tolist() == [x.abs().max(), 2 * x.abs().max(), 0]
