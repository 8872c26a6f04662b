import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

import fp8cli
from fp8cli.conversion.proof import prove_float8_ran, prove_optimized
from fp8cli.float8.observers import observe_float8
from tests.support import ScaledMmCalls, small_model

IDS = torch.arange(3, 18)[None]


def train_once(model):
    """The names of the modules that ran a float8 GEMM."""
    with observe_float8() as seen:
        model(input_ids=IDS, labels=IDS).loss.backward()
    modules = [(name, module) for name, module in model.named_modules() if hasattr(module, "float8")]
    return {name for name, module in modules if module.weight.data_ptr() in seen}


def test_keeps_parameters_state_flags_and_hooks():
    model = small_model(intermediate_size=250)
    layer = model.model.layers[0].mlp.up_proj
    model.model.layers[1].mlp.requires_grad_(False)
    calls = []
    layer.register_forward_hook(lambda *_: calls.append("forward"))
    layer.weight.register_hook(lambda _: calls.append("gradient"))

    def facts():
        state = {key: (value.shape, value.data_ptr()) for key, value in model.state_dict().items()}
        return state, [(name, id(p), type(p), p.requires_grad) for name, p in model.named_parameters()]

    before = facts()
    assert len(fp8cli.convert(model).float8_layers) == len(train_once(model)) == 15
    assert facts() == before
    assert calls == ["forward", "gradient"]


def test_an_optimizer_made_earlier_updates_every_weight():
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    plan = fp8cli.convert(model)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    train_once(model)
    optimizer.step()
    after = model.state_dict()
    assert all(not torch.equal(after[f"{x.name}.weight"], before[f"{x.name}.weight"]) for x in plan.float8_layers)


def test_planning_changes_nothing_and_revert_undoes_everything():
    model = small_model("gpt2", head_dim=...).eval()
    text, logits = repr(model), model(IDS).logits
    fp8cli.plan(model)
    assert repr(model) == text
    fp8cli.convert(model)
    assert "emulated" in repr(model) and not torch.equal(model(IDS).logits, logits)
    fp8cli.revert(model)
    assert repr(model) == text and torch.equal(model(IDS).logits, logits)


def test_converting_twice():
    model = small_model()
    first = fp8cli.convert(model)
    logits = model(IDS).logits
    assert fp8cli.convert(model) == first
    assert torch.equal(model(IDS).logits, logits)
    fp8cli.convert(model, include="*.layers.0.mlp.up_proj")
    assert train_once(model) == {"model.layers.0.mlp.up_proj"}


def test_generate(device):
    model = small_model().to(device).eval()
    fp8cli.convert(model, layers="all")
    with ScaledMmCalls() as spy:
        tokens = model.generate(IDS.to(device), max_new_tokens=4, min_new_tokens=4, do_sample=False)
    assert tokens.shape == (1, 19)
    assert len(spy.calls) == 4 * (14 if device == "cpu" else 10)  # a GPU fuses; the head's forward is exact


def test_a_tied_head_stays_tied_also_after_saving(tmp_path):
    model = small_model(tie_word_embeddings=True)
    fp8cli.convert(model, head="fp8")
    assert "lm_head" in train_once(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_peft_bases_run_in_float8_and_adapters_are_untouched():
    model = get_peft_model(small_model(), LoraConfig(r=16, target_modules="all-linear"))
    plan = fp8cli.convert(model)
    adapters = [layer for layer in plan.layers if "lora_" in layer.name]
    assert len(adapters) == 28
    assert all("adapter" in x.reason and type(model.get_submodule(x.name)) is nn.Linear for x in adapters)
    ran = train_once(model)
    assert sum(name.endswith(".base_layer") for name in ran) == 14
    assert all((p.grad is not None) == ("lora_" in name) for name, p in model.named_parameters())


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mamba", {"state_size": 8}),
        ("bloom", {"head_dim": ...}),
        ("bloom", {"head_dim": ..., "pretraining_tp": 2, "slow_but_exact": True}),
        ("mixtral", {"num_local_experts": 4}),
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32}),
        ("phi3", {}),
    ],
)
def test_exactly_the_planned_layers_run(model_type, settings):
    model = small_model(model_type, **settings)
    plan = fp8cli.convert(model)
    assert train_once(model) == {layer.name for layer in plan.float8_layers} != set()


class Bypassing(nn.Module):
    """Uses a weight in a way that its source does not give away."""

    def __init__(self):
        super().__init__()
        self.called, self.bypassed, self.unused = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return self.called(x) @ next(self.bypassed.parameters())


@pytest.mark.parametrize(
    ("options", "outcome"),
    [({}, "bypassed trained without float8"), ({"include": "unused"}, "None of the 1"), ({"exclude": "bypassed"}, 1)],
)
def test_the_proof_catches_layers_that_did_not_run(options, outcome):
    model = Bypassing()
    plan = fp8cli.convert(model, **options)
    with observe_float8() as seen:
        model(torch.randn(4, 16)).sum().backward()
    if outcome == 1:
        assert prove_float8_ran(model, plan, seen) == 1
    else:
        with pytest.raises(fp8cli.Fp8Error, match=outcome):
            prove_float8_ran(model, plan, seen)


def test_the_proof_catches_a_weight_outside_the_optimizer():
    model = Bypassing()
    plan, parameters = fp8cli.convert(model), list(model.parameters())
    prove_optimized(model, plan, parameters)
    model.called.weight = nn.Parameter(model.called.weight.clone())
    with pytest.raises(fp8cli.Fp8Error, match="does not hold the weight of called"):
        prove_optimized(model, plan, parameters)
