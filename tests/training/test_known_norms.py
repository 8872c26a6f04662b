"""Clipping takes a norm from the GEMM that wrote the gradient only while it is still that gradient's."""

import pytest

from fp8cli.float8.known_norms import KnownNorms
from tests.float8.test_experts import converted, make_experts, routed
from tests.support import small_moe
from tests.training.stepping import batch, make_stepper, take_steps


def test_a_norm_is_known_only_while_the_gradient_is_what_the_gemm_wrote():
    module, (*inputs, dy), norms = converted(make_experts()), routed(40), KnownNorms()
    weight = module.down_proj

    def norm_after(calls=1, penalty=False):
        with norms.recording():
            loss = sum((module(*inputs) * dy).sum() for _ in range(calls))
            (loss + weight.square().sum() if penalty else loss).backward()
        return norms.of(weight)

    assert norm_after().item() == pytest.approx(weight.grad.norm().item())
    weight.grad *= 2
    assert norms.of(weight) is None
    assert norm_after() is None  # That added to the earlier gradient.
    for settings in ({"calls": 2}, {"penalty": True}):
        weight.grad = None
        assert norm_after(**settings) is None


@pytest.mark.parametrize(("grad_accum", "known"), [(1, 4), (2, 0)])
def test_every_step_clips_by_its_own_gradients_norms(device, monkeypatch, grad_accum, known):
    """On a GPU, the experts are compiled, and the later steps replay a CUDA graph."""
    stepper = make_stepper(small_moe().bfloat16(), grad_accum=grad_accum, compile=device == "cuda")
    clip, counts = stepper.adamw.clip, []

    def checked(*arguments):
        total, (parameters, norms) = clip(*arguments), stepper.adamw.gradient_norms
        assert norms.tolist() == pytest.approx([p.grad.double().norm().item() for p in parameters], rel=1e-3)
        counts.append(sum(stepper.adamw.known_norms.of(p) is not None for p in parameters))
        return total

    monkeypatch.setattr(stepper.adamw, "clip", checked)
    take_steps(stepper, [[batch(step)] * grad_accum for step in range(5)])
    assert counts == [known] * 5
    assert device == "cpu" or stepper.passes.cuda_graph.replays >= 2
