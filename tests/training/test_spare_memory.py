"""The weight-cast cache and the CUDA graph change a run's speed, and nothing else."""

import pytest
import torch

import fp8cli
from fp8cli import Fp8Error
from fp8cli.kernels.cast import stacked
from fp8cli.kernels.moe import stacks
from fp8cli.training.batching.packing import set_up_packing
from fp8cli.training.step import passes as step_module
from fp8cli.training.step.cuda_graph import StaticBatches
from fp8cli.training.step.loss import CausalLoss
from tests.support import GEMMA_4, HYBRID, LLAMA_8B, MOE, meta_model, small_model, small_moe, small_vision_model, sqnr
from tests.training.stepping import batch, make_stepper, take_steps


def with_spare(monkeypatch, size):
    monkeypatch.setattr(step_module, "spare_bytes", lambda _: size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "casts"),
    [({"grad_accum": 2}, [16, 8, 8]), ({"grad_accum": 2, "lora": 4}, [16, 8, 0]), ({}, [8, 8, 8])],
)
def test_weights_are_cast_once_for_each_time_that_they_change(monkeypatch, settings, casts):
    cast_straight, counts, runs = stacked.cast_straight, [], []

    def counting(parts, how):
        counts[-1] += isinstance(parts[0], torch.nn.Parameter)
        return cast_straight(parts, how)

    monkeypatch.setattr(stacked, "cast_straight", counting)
    for spare in (0, 2**40):
        with_spare(monkeypatch, spare)
        stepper, results = make_stepper(small_model(), {"head": "fp8"}, fuse=True, **settings), []
        for step in range(3):
            counts.append(0)
            results += take_steps(stepper, [[batch(2 * step + i) for i in range(settings.get("grad_accum", 1))]])
        runs.append([(result.loss, result.grad_norm) for result in results])
    assert counts == [casts[0]] * 3 + casts
    assert runs[0] == runs[1]


@pytest.mark.parametrize(("grad_accum", "reads"), [(1, [4, 4]), (3, [24, 8])])
def test_fused_experts_read_their_weights_once_for_both_passes_or_else_use_the_cache(monkeypatch, grad_accum, reads):
    cast, counts = stacks.cast, []
    monkeypatch.setattr(stacks, "cast", lambda *args: counts.append(counts.pop() + 1) or cast(*args))
    with_spare(monkeypatch, 2**40)
    stepper = make_stepper(small_moe(), grad_accum=grad_accum)
    for step in range(2):
        counts.append(0)
        take_steps(stepper, [[batch(step)] * grad_accum])
    assert counts == reads


def test_slots_give_the_loss_and_gradient_of_the_batch_that_fills_them(device):
    model = small_model().to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    loss, small = CausalLoss(model, set_up_packing(model, 64)), batch(1, 2, 0.2).to(model.device)
    slots = StaticBatches([batch(0, 4, 0.5).to(model.device)])
    assert slots.have_room_for([small]) and slots.are_shaped_like([small])
    assert not slots.have_room_for([batch(0, 16, 0.2)]) and not slots.have_room_for([batch(0, 2, 0.9)])
    assert not slots.are_shaped_like([small, small])
    slots.fill([small])
    assert slots.labelled == small.labelled < slots.batches[0].labelled
    actual, expected = (loss(x) for x in (slots.batches[0], small))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert sqnr(*(torch.autograd.grad(x, weight)[0] for x in (actual, expected))) > 35


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "recipe", "settings"),
    [
        ({"model_type": "qwen2"}, "auto", {}),
        ({"model_type": "qwen2"}, "auto", {"lora": 8}),
        ({"model_type": "qwen2"}, "auto", {"lora": 8, "lora_base": "fp8", "recompute_mlp": True}),
        ({"model_type": "qwen2"}, "bf16", {}),
        ({"model_type": "qwen2"}, "delayed", {}),
        ({"model_type": "gemma3_text", "sliding_window": 9}, "auto", {"fuse": False}),
        ({"model_type": "gemma4_text", **GEMMA_4}, "auto", {}),
        ({"model_type": "qwen3_5_text", **HYBRID}, "auto", {}),
        ({"model_type": "qwen3_next", **HYBRID, **MOE["qwen3_moe"]}, "auto", {}),
        ({"model_type": "qwen3_moe", **MOE["qwen3_moe"]}, "auto", {}),
    ],
)
def test_steps_in_a_cuda_graph_are_the_same_steps(monkeypatch, model, recipe, settings):
    # Too many samples, then too many labels, for what was recorded; and one short step.
    kinds = [(2, 0.5)] * 4 + [(16, 0.5)] * 3 + [(2, 1.0)] * 4
    steps = [[batch(2 * step + i, *kind) for i in range(2)] for step, kind in enumerate(kinds)]
    del steps[9][1]
    runs = []
    for spare in (0, 2**40):
        with_spare(monkeypatch, spare)
        stepper = make_stepper(
            small_model(**model).bfloat16(), {"recipe": recipe}, compile=True, grad_accum=2, **settings
        )
        runs.append(take_steps(stepper, steps))
    assert stepper.passes.cuda_graph.replays == 6
    assert runs[0][-1].loss < 0.98 * runs[0][0].loss
    for graphed, plain in zip(runs[1], runs[0], strict=True):
        assert graphed.loss == pytest.approx(plain.loss, rel=2e-3)
        assert graphed.grad_norm == pytest.approx(plain.grad_norm, rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_a_text_model_under_a_vision_tower_is_fused_and_graphed(model_type):
    stepper = make_stepper(small_vision_model(model_type).bfloat16(), compile=True)
    first, *_, last = take_steps(stepper, [[batch(step)] for step in range(5)])
    assert (stepper.passes.cuda_graph.replays, last.loss < first.loss) == (3, True) and stepper.converted.fused_blocks


@pytest.mark.gpu
def test_a_graphed_step_that_is_not_finite_says_where():
    model = small_model().bfloat16()
    stepper = make_stepper(model, compile=True)
    take_steps(stepper, [[batch(step)] for step in range(4)])
    assert stepper.passes.cuda_graph.replays == 2
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(Fp8Error, match=r"step 5, .*first in model\.layers\.1\.mlp\.up_proj"):
        take_steps(stepper, [[batch(step)] for step in range(3)])


@pytest.mark.gpu
def test_graphed_dropout_follows_the_seed_and_the_step():
    stepper, losses = make_stepper(small_model(attention_dropout=0.5).bfloat16(), compile=True), []
    for step in (0, 1, 2, 3, 2, 1):
        stepper.steps_taken = step
        losses += [result.loss for result in stepper.step([batch(0)], lr=0.0) + stepper.drain()]
    assert stepper.passes.cuda_graph.replays == 4
    assert losses[2] == losses[4] != losses[3] and losses[1] == losses[5]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("act", "reason"),
    [(lambda x: x.sum().item(), "waits for the GPU"), (lambda _: torch.rand(()), "draws random numbers on the host")],
)
def test_a_model_that_may_branch_on_the_host_gets_no_cuda_graph(caplog, act, reason):
    model = small_model().bfloat16()
    model.model.rotary_emb.register_forward_hook(lambda _module, inputs, output: (act(inputs[0]), output)[1])
    stepper = make_stepper(model, compile=True)
    assert len(take_steps(stepper, [[batch(step)] for step in range(4)])) == 4
    assert stepper.passes.cuda_graph.replays == 0 and f"the model {reason}" in caplog.text


@pytest.mark.gpu
def test_a_recording_that_fails_costs_no_step(monkeypatch, caplog):
    passes, runs = step_module.ForwardBackward._run, []

    def failing(*arguments):
        losses = passes(*arguments)
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("out of memory")
        return losses

    monkeypatch.setattr(step_module.ForwardBackward, "_run", failing)
    for compiled in (False, True):
        stepper = make_stepper(small_model().bfloat16(), compile=compiled, grad_accum=2)
        runs.append([x.loss for x in take_steps(stepper, [[batch(step), batch(9)] for step in range(5)])])
    assert "out of memory" in caplog.text and runs[1] == pytest.approx(runs[0], rel=2e-3)


def test_a_missing_cuda_graph_is_a_warning_only_where_the_host_is_slower_than_the_gpu(caplog):
    for model, is_warned in ((meta_model(**LLAMA_8B), False), (small_model(), True)):
        step_module._log_no_cuda_graph(fp8cli.plan(model), "too little memory is free")
        assert ("too little memory is free" in caplog.text) == is_warned
