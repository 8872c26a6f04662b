import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8cli
from fp8cli.float8.head_loss import head_loss
from fp8cli.hardware.archs import arch_named
from fp8cli.kernels.loss import cross_entropy
from fp8cli.kernels.loss.cross_entropy import UNCHANGED, LogitTransform
from fp8cli.model.token_rows import add_token_rows, token_rows_of
from fp8cli.plans.recipes import make_recipe
from tests.support import ScaledMmCalls, sqnr, target_for


class Model(nn.Module):
    def __init__(self, vocabulary, bias):
        super().__init__()
        self.head = nn.Linear(72, vocabulary, bias=bias)

    def get_output_embeddings(self):
        return self.head


def both_ways(
    device, mode, vocabulary=1001, bias=True, frozen=False, dtype=torch.float32, transform=UNCHANGED, **options
):
    """(loss, gradients...) from the fused function, and from the plain formula."""
    model = Model(vocabulary, bias).to(device, dtype).requires_grad_(not frozen)
    exact = copy.deepcopy(model.head)
    fp8cli.convert(model, **options or {"head": mode})
    x = (3 * torch.randn(3, 99, 72, device=device)).to(dtype)
    targets = torch.randint(vocabulary, (3, 99), device=device)
    targets[:, ::7] = -100
    results = []
    for head in (model.head, exact):
        hidden = x.clone().requires_grad_()
        if head is exact:
            logits = head(hidden).flatten(0, 1).float() * transform.scale
            logits = logits if transform.softcap is None else (logits / transform.softcap).tanh() * transform.softcap
            loss = F.cross_entropy(logits, targets.flatten(), reduction="sum")
        else:
            loss = head_loss(head, hidden, targets, transform=transform)
        (loss / 37).backward()
        results.append([loss, hidden.grad, *(p.grad for p in head.parameters() if p.requires_grad)])
    assert not results[0][1][:, ::7].any()
    return results


@pytest.mark.parametrize(
    ("mode", "loss_error", "gradient_db", "gemms"),
    [("bf16", 1e-6, 90, 0), ("backward", 1e-6, 22, 2), ("fp8", 3e-3, 20, 5)],
)
@pytest.mark.parametrize(("vocabulary", "bias"), [(1001, True), (1001, False), (1024, False)])
def test_matches_plain_cross_entropy_across_chunks(
    device, monkeypatch, mode, loss_error, gradient_db, gemms, vocabulary, bias
):
    monkeypatch.setattr(cross_entropy, "CHUNK_ELEMENTS", 128 * 1024)  # 297 tokens make three chunks
    with ScaledMmCalls() as spy:
        ours, exact = both_ways(device, mode, vocabulary, bias)
    assert len(spy.calls) == gemms + (bias and mode != "bf16")
    assert ours[0].item() == pytest.approx(exact[0].item(), rel=loss_error)
    for gradient, expected in zip(ours[1:], exact[1:], strict=True):
        assert sqnr(gradient, expected) > gradient_db


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bf16", "backward"])
def test_in_bf16_with_a_gpt2_vocabulary(device, mode):
    ours, exact = both_ways(device, mode, 50257, bias=False, dtype=torch.bfloat16)
    assert ours[0].item() == pytest.approx(exact[0].item(), rel=1e-5)
    for gradient, expected in zip(ours[1:], exact[1:], strict=True):
        assert gradient.dtype == torch.bfloat16
        assert sqnr(gradient, expected) > (40 if mode == "bf16" else 22)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "rowwise-hp-wgrad", "blockwise", "mxfp8"])
@pytest.mark.parametrize("gradients", ["tensorwise", "the recipe's"])
def test_every_recipe_across_chunks(device, monkeypatch, recipe, gradients):
    monkeypatch.setattr(cross_entropy, "CHUNK_ELEMENTS", 128 * 1024)
    target = target_for(recipe, device)
    plan = fp8cli.plan(Model(1001, True), recipe=recipe, head="fp8", **target)
    if gradients != "tensorwise":
        gemms = make_recipe(recipe, arch_named(plan.arch)).layer
        plan = replace(plan, layers=(replace(plan.layers[0], products=gemms),))
    ours, exact = both_ways(device, "fp8", plan=plan, **target)
    assert ours[0].item() == pytest.approx(exact[0].item(), rel=3e-3)
    assert min(map(sqnr, ours[1:], exact[1:])) > 20


@pytest.mark.parametrize(("mode", "gradient_db"), [("bf16", 90), ("backward", 22)])
@pytest.mark.parametrize("transform", [LogitTransform(1 / 16), LogitTransform(0.5, 1.5)])
def test_scaled_and_capped_logits(device, mode, gradient_db, transform):
    ours, exact = both_ways(device, mode, transform=transform)
    assert ours[0].item() == pytest.approx(exact[0].item(), rel=1e-6)
    assert min(map(sqnr, ours[1:], exact[1:])) > gradient_db


def test_the_logits_gradient_may_be_used_up_in_several_gemms(device, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_ELEMENTS", 128 * 1024)
    monkeypatch.setattr("fp8cli.float8.head_loss.tokens_per_gemm", lambda *_: 256)
    with ScaledMmCalls() as spy:
        ours, exact = both_ways(device, "backward", bias=False)
    assert [len(first) for first, _ in spy.calls] == [256, 41, 1001]
    assert min(map(sqnr, ours[1:], exact[1:])) > 22


def test_a_frozen_head_runs_one_backward_gemm(device):
    with ScaledMmCalls() as spy:
        ours, exact = both_ways(device, "backward", frozen=True)
    assert len(spy.calls) == 1
    assert sqnr(ours[1], exact[1]) > 22


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_logit_shows_in_the_loss(device, bad):
    head = nn.Linear(8, 40, device=device)
    head.bias.data[17] = bad
    assert not head_loss(head, torch.randn(5, 8, device=device), torch.arange(5, device=device)).isfinite()


def test_ignored_tokens_are_left_out_of_the_gemms():
    head, results = nn.Linear(32, 48, bias=False), []
    fp8cli.convert(head, recipe="tensorwise")
    hidden, targets = torch.randn(2, 300, 32).clamp(-2, 2).requires_grad_(), torch.randint(48, (2, 300))
    targets[torch.rand(2, 300) < 0.7] = -100
    for labelled in (None, int((targets != -100).sum())):
        with ScaledMmCalls() as record:
            loss = head_loss(head, hidden, targets, labelled)
            results.append((loss, *torch.autograd.grad(loss, (hidden, head.weight))))
        assert len(record.calls[0][0]) == (256 if labelled else 600)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("tile", [None, 128])
@pytest.mark.parametrize(("mode", "gradient_db"), [("bf16", 90), ("backward", 22)])
def test_trained_token_rows_are_those_rows_of_the_weight(device, monkeypatch, mode, gradient_db, tile):
    monkeypatch.setattr(cross_entropy, "CHUNK_ELEMENTS", 128 * 1024)
    model, tokens, transform = Model(1001, True).to(device).requires_grad_(False), [3, 1000], LogitTransform(0.5, 4.0)
    add_token_rows(nn.Embedding(1001, 72, device=device), model.head, tokens)
    deltas = nn.init.normal_(token_rows_of(model.head).deltas, std=0.1)
    x = (3 * torch.randn(297, 72, device=device)).requires_grad_()
    targets = torch.tensor([3, 7, -100] * 99, device=device)
    weight = model.head.weight.index_add(0, torch.tensor(tokens, device=device), deltas)
    logits = F.linear(x, weight, model.head.bias)
    assert sqnr(model.head(x), logits) > 90
    exact = F.cross_entropy((logits * 0.5 / 4).tanh() * 4, targets, reduction="sum")
    fp8cli.convert(model, head=mode)
    loss = head_loss(model.head, x, targets, 198, transform, tile)
    assert loss.item() == pytest.approx(exact.item(), rel=1e-5)
    ours, expected = (torch.autograd.grad(each / 37, [x, deltas]) for each in (loss, exact))
    assert sqnr(ours[0], expected[0]) > gradient_db and sqnr(ours[1], expected[1]) > 90


@pytest.mark.parametrize("way", ["fused", "capped", "linear", "compiled"])
def test_what_all_rows_of_a_head_share_stays_out_of_grad_input(device, way):
    """As in GPT-2's head, some columns are nearly constant. Their exact gradient is tiny, and a norm amplifies it."""
    model = Model(1001, bias=False).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    model.head.weight.data[:, :4] = 0.25 + 0.002 * torch.randn(1001, 4)
    exact, transform = copy.deepcopy(model.head).float(), LogitTransform(1.0, 1.0 if way == "capped" else None)
    fp8cli.convert(model, head="backward")
    x, targets = torch.randn(99, 72).to(model.head.weight), torch.randint(1001, (99,), device=device)
    ours, theirs = x.clone().requires_grad_(), x.float().clone().requires_grad_()
    logits = exact(theirs).tanh() if way == "capped" else exact(theirs)
    F.cross_entropy(logits, targets, reduction="sum").backward()
    if way in ("fused", "capped"):
        head_loss(model.head, ours, targets, transform=transform).backward()
    else:
        head = torch.compile(model.head, backend="aot_eager", fullgraph=True) if way == "compiled" else model.head
        F.cross_entropy(head(ours).float(), targets, reduction="sum").backward()
    assert sqnr(ours.grad, theirs.grad) > 22
    assert sqnr(ours.grad[:, :4], theirs.grad[:, :4]) > (20 if way in ("fused", "capped") else 10)
