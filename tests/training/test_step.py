"""Packing, the loss and accumulation, on real transformers models."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

import fp8cli
from fp8cli import Fp8Error
from fp8cli.data.examples import Sample
from fp8cli.training.batching.batches import make_batch
from fp8cli.training.batching.packing import Packing, set_up_packing
from fp8cli.training.step.loss import CausalLoss
from tests.support import GEMMA_4, HYBRID, small_model, small_moe, small_vision_model, sqnr
from tests.training.stepping import make_stepper, take_steps

SAMPLES = [
    Sample(f"a.jsonl, line {line}", np.random.default_rng(line).integers(3, 250, length))
    for line, length in enumerate((23, 5, 31, 2, 17, 40), start=1)
]
ROWS = [SAMPLES[:3], SAMPLES[3:5], SAMPLES[5:]]
SOFTCAPS = {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0, "sliding_window": 9}
NO_DROPOUT = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "head_dim": ...}


def own_loss(model, samples):
    """The model's own summed loss, each sample alone."""
    ids = [torch.tensor(sample.tokens, device=model.device)[None] for sample in samples]
    return sum(model(input_ids=x, labels=x).loss.float() * (x.numel() - 1) for x in ids)


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize(
    ("model_type", "settings", "packing"),
    [
        ("llama", {}, Packing.CU_SEQLENS),
        ("qwen3", {"tie_word_embeddings": True}, Packing.CU_SEQLENS),
        ("gpt2", NO_DROPOUT, Packing.CU_SEQLENS),
        ("phi", {}, Packing.CU_SEQLENS),  # a head with a bias
        ("mistral", {"sliding_window": 9}, Packing.CU_SEQLENS),
        ("mistral", {"sliding_window": 9, "attn_implementation": "eager"}, Packing.MASK),
        ("mamba", {"state_size": 8}, Packing.NONE),
        ("bloom", {"head_dim": ...}, Packing.NONE),
        ("gemma2", {"attn_implementation": "eager", **SOFTCAPS}, Packing.CU_SEQLENS),
        ("gemma3_text", {"sliding_window": 9}, Packing.CU_SEQLENS),
        ("gemma4_text", GEMMA_4, Packing.CU_SEQLENS),
        ("cohere", {}, Packing.CU_SEQLENS),
        ("granite", {"logits_scaling": 8.0}, Packing.CU_SEQLENS),
        ("qwen3_5_text", HYBRID, Packing.CU_SEQLENS),
        ("qwen3_next", HYBRID | {"num_experts": 0}, Packing.CU_SEQLENS),
    ],
)
def test_a_batch_has_the_loss_and_gradient_of_its_samples_alone(model_type, settings, packing):
    model = small_model(model_type, initializer_range=0.1, **settings)
    reference = copy.deepcopy(model).train()
    expected = own_loss(reference, SAMPLES)  # Packing replaces functions that all hybrid models share.
    assert set_up_packing(model, 64) is packing
    loss = CausalLoss(model, packing)
    assert loss.is_fused

    rows = [[sample] for sample in SAMPLES] if packing is Packing.NONE else ROWS
    actual = loss(make_batch(rows, packed=packing is not Packing.NONE, shape=(len(rows) + 1, 64)))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    actual.backward()
    expected.backward()
    assert sqnr(gradients(model), gradients(reference)) > 80


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_a_text_model_under_a_vision_tower_packs_as_it_would_alone(model_type):
    model = small_vision_model(model_type)
    expected = own_loss(model, SAMPLES).item()
    assert fp8cli.plan(model).prediction.packing.is_used and set_up_packing(model, 64) is Packing.CU_SEQLENS
    assert CausalLoss(model, Packing.CU_SEQLENS)(make_batch(ROWS, True)).item() == pytest.approx(expected, rel=1e-5)


def test_gemma_2_keeps_the_softcap_that_sdpa_would_drop():
    sdpa, eager = (small_model("gemma2", initializer_range=0.3, attn_implementation="eager", **SOFTCAPS) for _ in "ab")
    sdpa.config._attn_implementation = "sdpa"  # transformers 5.17 chooses it, and later releases refuse it.
    loss = CausalLoss(sdpa, set_up_packing(sdpa, 64))
    assert loss(make_batch(ROWS, True)).item() == pytest.approx(own_loss(eager, SAMPLES).item(), rel=1e-6)


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
LLAMA_4 = {"moe_layers": [], "intermediate_size_mlp": 96, "no_rope_layers": [1, 0]}


@pytest.mark.parametrize("reads_config", [True, False], ids=["by its config", "by a full row"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE}),
        ("llama4_text", LLAMA_4 | {"floor_scale": 32, "attn_scale": 1.0}),
    ],
)
def test_a_model_that_goes_wrong_only_at_length_is_not_packed_there(monkeypatch, model_type, settings, reads_config):
    if not reads_config:
        monkeypatch.setattr("fp8cli.training.batching.packing.why_not_at_length", lambda *_: None)
    model = small_model(model_type, initializer_range=0.1, **settings)
    assert set_up_packing(copy.deepcopy(model), 24) is not Packing.NONE
    assert set_up_packing(model, 64) is Packing.NONE


def test_a_resumed_run_packs_if_and_only_if_it_did(caplog):
    assert set_up_packing(small_model("qwen3_5_text", **HYBRID), 64, resumed=Packing.NONE) is Packing.NONE
    model = small_model("phi3", original_max_position_embeddings=32, rope_parameters=LONG_ROPE)
    assert set_up_packing(model, 64, resumed=Packing.MASK) is Packing.CU_SEQLENS
    assert "goes on packing samples" in caplog.text


@pytest.mark.parametrize("is_known", [True, False])
def test_an_auxiliary_loss_is_kept(is_known):
    """Beside the fused loss, if the config gives its weight."""
    model = small_moe(output_router_logits=True, router_aux_loss_coef=0.5)
    reference = copy.deepcopy(model)
    if not is_known:
        model.config.router_aux_loss_coef = 0.25
    loss = CausalLoss(model, set_up_packing(model, 64))
    assert loss.is_fused if is_known else "more than cross-entropy" in loss.why_not_fused
    actual, expected = loss(make_batch([SAMPLES[:1]], False)), own_loss(reference, SAMPLES[:1])
    assert actual.item() == pytest.approx(expected.item())
    (actual + expected).backward()
    assert sqnr(gradients(model), gradients(reference)) > 80


def test_logits_that_are_changed_in_another_way_keep_the_models_own_loss():
    model = small_model(initializer_range=0.1)
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits.clamp(min=-1))
    loss = CausalLoss(model, set_up_packing(model, 64))
    assert "more than a scale and a softcap" in loss.why_not_fused
    assert loss(make_batch(ROWS, True)).item() == pytest.approx(own_loss(model, SAMPLES).item(), rel=1e-5)


def test_a_model_that_does_not_shift_its_labels_still_learns_the_next_token():
    sizes = {"decoder_layers": 1, "decoder_ffn_dim": 32, "decoder_attention_heads": 2, "dropout": 0.0}
    model = small_model("bart", head_dim=..., pad_token_id=1, **sizes)
    loss, batch = CausalLoss(model, set_up_packing(model, 64)), make_batch([SAMPLES[:1]], False)
    expected = F.cross_entropy(model(batch.input_ids).logits[0, :-1], batch.input_ids[0, 1:], reduction="sum").item()
    assert loss(batch).item() == pytest.approx(expected)
    loss.why_not_fused = "forced"
    assert loss(batch).item() == pytest.approx(expected)


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(Fp8Error, match="sees later tokens"):
        set_up_packing(small_model("bert", head_dim=..., is_decoder=False), 64)


@pytest.mark.parametrize(("recipe", "tolerance"), [("bf16", 1e-5), ("tensorwise", 1e-2)])
def test_uneven_micro_batches_weigh_each_token_alike(recipe, tolerance):
    results = []
    for batches in ([make_batch(ROWS, True)], [make_batch([row], True) for row in ROWS]):
        stepper = make_stepper(small_model(initializer_range=0.1), {"recipe": recipe})
        results += stepper.step(batches, lr=1e-3)
    whole, split = results
    assert split.loss == pytest.approx(whole.loss, rel=tolerance)
    assert split.grad_norm == pytest.approx(whole.grad_norm, rel=3 * tolerance)
    assert split.tokens == whole.tokens == 118
    exact = own_loss(small_model(initializer_range=0.1), SAMPLES).item() / 112
    assert whole.loss == pytest.approx(exact, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
def test_compiled_blocks_share_one_unbroken_graph_and_follow_eager(device, checkpointing):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    layouts = [ROWS, [SAMPLES[:2], SAMPLES[2:3], SAMPLES[5:]], [SAMPLES[:1]], ROWS]
    losses = {}
    counters.clear()
    for compiled in (False, True):
        model = small_model(intermediate_size=250, num_hidden_layers=3).to(dtype)
        stepper = make_stepper(model, compile=compiled, activation_checkpointing=checkpointing and compiled)
        assert stepper.loss.packing is Packing.CU_SEQLENS and stepper.loss.is_fused
        results = take_steps(stepper, [[make_batch(rows, True, (3, 63))] for rows in layouts])
        losses[compiled] = [result.loss for result in results]
        assert stepper.converted.float8_layers == 22
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 2  # the block, and the final norm
    assert losses[True] == pytest.approx(losses[False], rel=1e-2)
    assert losses[True][-1] < 0.95 * losses[True][0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("gpt2", NO_DROPOUT),
        ("mistral", {"sliding_window": 9}),
        ("gemma2", {"attn_implementation": "eager", **SOFTCAPS}),
        ("gemma3_text", {"head_dim": 512, "sliding_window": 9}),
        ("qwen3_5_text", HYBRID),
    ],
)
def test_packed_samples_stay_apart_on_a_gpu(model_type, settings):
    model = small_model(model_type, initializer_range=0.05, **settings).cuda()
    reference = copy.deepcopy(model).train()
    packing = set_up_packing(model.bfloat16(), 64)
    assert packing is Packing.CU_SEQLENS
    CausalLoss(model, packing)(make_batch(ROWS, True, (4, 64)).to(model.device)).backward()
    own_loss(reference, SAMPLES).backward()
    assert sqnr(gradients(model), gradients(reference)) > 30


@pytest.mark.gpu
def test_attention_under_a_mask_stays_out_of_cudnn():
    stepper = make_stepper(small_model("mistral", sliding_window=9, head_dim=64).bfloat16())
    stepper.model.set_attn_implementation("sdpa")
    stepper.loss.packing = Packing.MASK
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        take_steps(stepper, [[make_batch(ROWS, True, (3, 64))]])
    kernels = {event.key for event in profile.key_averages() if event.key.endswith("attention_backward")}
    assert kernels and not [name for name in kernels if "cudnn" in name]


def test_running_ahead_gives_the_same_results_one_step_later(device):
    steps = [[make_batch([row], True)] for row in ROWS + ROWS[:1]]
    runs = []
    for runs_ahead, expected in ((False, [[1], [2], [3], [4], []]), (True, [[1], [], [2], [3], [4]])):
        stepper = make_stepper(small_model(), {"recipe": "bf16"})
        stepper.results.runs_ahead = runs_ahead
        returned = [stepper.step(batches, lr=1e-3 * step) for step, batches in enumerate(steps, start=1)]
        returned.append(stepper.drain())
        assert [[result.step for result in results] for results in returned] == expected
        runs.append([result for results in returned for result in results])
    for waited, ahead in zip(*runs, strict=True):
        assert (ahead.lr, ahead.tokens) == (1e-3 * ahead.step, steps[ahead.step - 1][0].tokens)
        # A GPU's attention adds up its gradients in no fixed order.
        assert (ahead.loss, ahead.grad_norm) == pytest.approx((waited.loss, waited.grad_norm), rel=1e-4)


@pytest.mark.parametrize("fault", ["activation", "gradient"])
@pytest.mark.parametrize(("runs_ahead", "later_steps"), [(False, 0), (True, 0), (True, 2)])
def test_a_step_that_is_not_finite_says_where_and_keeps_the_weights(device, fault, runs_ahead, later_steps):
    model = small_model()
    stepper, batches = make_stepper(model), [make_batch([row], True) for row in ROWS]
    stepper.results.runs_ahead = runs_ahead
    stepper.step(batches, lr=1e-3)
    # Only step 2 meets the fault, so the later ones would change the weights.
    if fault == "activation":
        token = SAMPLES[3].tokens[0]
        assert token not in SAMPLES[1].tokens
        model.model.embed_tokens.weight.data[token] = torch.nan
        message = r"loss is (nan|inf) at step 2, micro-batch \d \(a.jsonl, line .*first in model.embed_tokens.*--lr"
    else:
        factors = iter([torch.inf])
        model.model.layers[1].mlp.up_proj.weight.register_hook(lambda gradient: gradient * next(factors, 1.0))
        message = "gradient is not finite at step 2, first in model.layers.1.mlp.up_proj.weight"
    before = model.lm_head.weight.clone()
    with pytest.raises(Fp8Error, match=message):
        take_steps(stepper, [batches] + [[make_batch([[SAMPLES[1]]], True)]] * later_steps)
    assert torch.equal(model.lm_head.weight, before)


@pytest.mark.slow
def test_blocks_that_run_in_more_ways_than_the_compilers_limit_are_all_compiled(monkeypatch):
    backend = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    exclude = ["*.0.mlp.up_proj", "*.1.mlp.down_proj"]
    stepper = make_stepper(small_model(num_hidden_layers=4), {"include": "*.mlp.*", "exclude": exclude}, compile=True)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        stepper.step([make_batch(ROWS[:1], True)], lr=1e-3)
        assert torch._dynamo.config.recompile_limit == 1
    assert backend.frame_count == 3 + 1  # and the last norm


@pytest.mark.parametrize(("model_type", "is_tied"), [("gemma3_text", True), ("llama", False)])
def test_the_embeddings_gradient_is_added_by_rows(device, model_type, is_tied):
    model = small_model(model_type, tie_word_embeddings=is_tied, pad_token_id=int(SAMPLES[0].tokens[3])).to(device)
    (own_loss(reference := copy.deepcopy(model), SAMPLES) / 112).backward()
    stepper = make_stepper(model, {"recipe": "bf16"}, grad_accum=3)
    batches = [make_batch([row], True).to(model.device) for row in ROWS]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        stepper.passes(0, batches, 112)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::embedding"] == 3 and "aten::embedding_backward" not in counts
    assert counts.get("aten::index_add_") == (3 if device == "cpu" else None)  # A GPU has a kernel for it.
    assert sqnr(*(x.get_input_embeddings().weight.grad for x in (model, reference))) > 80
