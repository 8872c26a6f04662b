import math

import pytest
import torch
from torch import nn

from fp8cli.training.optim.adamw import AdamW


def parameter(values, dtype):
    return nn.Parameter(values.to(dtype, copy=True))


def test_in_float32_it_is_torchs_adamw_after_torchs_clipping(device):
    start = torch.randn(40, 30, device=device)
    ours, theirs = parameter(start, torch.float32), parameter(start, torch.float32)
    settings = {"lr": 1e-2, "betas": (0.9, 0.95), "weight_decay": 0.1}
    optimizer, reference = AdamW([ours], **settings), torch.optim.AdamW([theirs], **settings)
    for step in range(30):
        ours.grad = torch.randn_like(start) * (1e-3 if step % 2 else 1)
        theirs.grad = ours.grad.clone()
        torch.testing.assert_close(optimizer.clip(1.0), nn.utils.clip_grad_norm_([theirs], 1.0))
        optimizer.step()
        reference.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_bf16_follows_float32_over_a_long_decay(device):
    """Each update is a fortieth of bf16's spacing, and each step's decay of the moments is under half of it."""
    start = torch.full((2048,), 1.5, device=device)
    ours, exact, nearest = (parameter(start, dtype) for dtype in (torch.bfloat16, torch.float32, torch.bfloat16))
    settings = {"lr": 2e-4, "betas": (0.999, 0.999), "weight_decay": 0.1}
    optimizers = [AdamW([ours], **settings), *(torch.optim.AdamW([p], **settings) for p in (exact, nearest))]
    for step in range(3000):
        for optimizer, p in zip(optimizers, (ours, exact, nearest), strict=True):
            p.grad = torch.full_like(p, 1.0 if step < 300 else 2**-7)
            optimizer.step()

    def means(optimizer, p):
        state = optimizer.state[p]
        return [x.float().mean().item() for x in (start - p, state["exp_avg"], state["exp_avg_sq"])]

    actual, expected, rounded = map(means, optimizers, (ours, exact, nearest))
    assert actual == pytest.approx(expected, rel=0.02)
    # Rounding to nearest is what this guards against: there the weights never move, and the moments never decay.
    assert rounded[0] == 0 and rounded[2] > 5 * expected[2]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(device, bad):
    good, other = (parameter(torch.ones(8, device=device), torch.bfloat16) for _ in range(2))
    good.grad, other.grad = torch.ones_like(good), torch.full_like(other, bad)
    optimizer = AdamW([good, other], lr=0.5)
    assert not optimizer.clip(0).isfinite()
    optimizer.step()
    assert (good == 1).all() and (other == 1).all()


def test_the_rounding_follows_the_seed():
    def run(seed):
        p = parameter(torch.ones(4096), torch.bfloat16)
        p.grad = torch.ones_like(p)
        AdamW([p], lr=1e-3, seed=seed).step()
        return p

    assert torch.equal(run(0), run(0)) and not torch.equal(run(0), run(1))
