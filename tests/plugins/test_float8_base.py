"""--lora-base fp8 under `fp8 run`, where the script may still save, load or merge the base."""

import copy

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

import fp8cli
from tests.plugins.test_accelerate import trainer_for
from tests.support import small_model, small_moe, sqnr

IDS = torch.arange(24).view(2, 12)


def adapted(base):
    targets = ["c_attn"] if base.config.model_type == "gpt2" else ["q_proj", "v_proj"]
    return get_peft_model(base, LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


def stored(model):
    return [name for name, weight in model.named_parameters() if weight.dtype == torch.int8]


def assert_same_state(model, state):
    now = model.state_dict()
    assert now.keys() == state.keys()
    assert [name for name in state if not torch.equal(now[name].cpu(), state[name])] == []


def test_a_trainer_trains_the_adapters_on_a_stored_base_in_fused_blocks(patch, device):
    patches, model = patch(lora_base="fp8", fuse=True), adapted(small_model().bfloat16())
    before = copy.deepcopy(model.state_dict())
    trainer_for(device, model, bf16=True).train()
    assert len(stored(model)) == 14 and "ran in 15 of 15" in patches.report() and "unfused" not in patches.report()
    changed = {name for name, weight in model.state_dict().items() if not torch.equal(weight.cpu(), before[name])}
    assert changed == {name for name in before if "lora_" in name}
    assert model.generate(IDS.to(device), min_new_tokens=2, max_new_tokens=2).shape == (2, 14)


@pytest.mark.parametrize("make", [small_model, small_moe, lambda: small_model("gpt2")], ids=["llama", "moe", "gpt2"])
@pytest.mark.parametrize("ending", ["merge", "revert", "other weights"])
def test_the_original_base_is_never_lost(patch, make, ending):
    plain = adapted(make()).eval()
    model, state, exact = copy.deepcopy(plain), plain.state_dict(), plain(IDS).logits
    patch(lora_base="fp8")
    Accelerator(cpu=True).prepare(model)
    count, rounded = len(stored(model)), model(IDS).logits
    assert count >= 8 and 15 < sqnr(rounded, exact) < 60
    assert_same_state(model, state)
    model.load_state_dict(state)
    assert len(stored(model)) == count and torch.equal(model(IDS).logits, rounded)

    if ending == "merge":
        model, plain = model.merge_and_unload(), plain.merge_and_unload()
    elif ending == "other weights":
        for weight in plain.parameters():
            weight.data *= 1.5
        model.load_state_dict(plain.state_dict())
    assert bool(stored(model)) == (ending == "revert")
    assert 15 < sqnr(model(IDS).logits, plain(IDS).logits) < 60
    fp8cli.revert(model)
    assert_same_state(model, plain.state_dict())
    assert torch.equal(model(IDS).logits, plain(IDS).logits)


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2", "qwen3_moe", "gpt_oss"])
def test_a_step_of_generation_multiplies_by_the_stored_weights_without_a_cast(patch, device, model_type):
    base = (small_moe if model_type in ("qwen3_moe", "gpt_oss") else small_model)(model_type)
    for name, parameter in base.named_parameters():  # Float8 holds these weights exactly, under any layer's scale.
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
        elif parameter.ndim > 1:
            parameter.data = torch.randint(-1, 2, parameter.shape) / 16
    stacks = ["gate_up_proj", "down_proj"] if model_type in ("qwen3_moe", "gpt_oss") else None
    targets = ["c_attn" if model_type == "gpt2" else "q_proj"]
    config = LoraConfig(r=4, target_modules=targets, target_parameters=stacks, init_lora_weights=False)
    plain = get_peft_model(base, config).to(device).eval()
    model, ids = copy.deepcopy(plain), IDS.reshape(-1, 1).to(device)
    patch(lora_base="fp8", layers="all")
    Accelerator(cpu=device == "cpu").prepare(model)
    assert len(stored(model)) >= 8 and all(any(x in name for name in stored(model)) for x in stacks or ())
    with torch.no_grad():
        exact, decoded = plain(ids).logits, model(ids).logits
    assert sqnr(decoded, exact) > (45 if device == "cuda" else 90)  # The kernel multiplies float32 as tf32.
    assert sqnr(model(ids).logits, exact) < 40


def test_what_cannot_be_stored_is_refused(patch, monkeypatch):
    patch(lora_base="fp8")
    with pytest.raises(fp8cli.Fp8Error, match="this script trains all of its layers"):
        Accelerator(cpu=True).prepare(small_model())
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(Accelerator, "distributed_type", "FSDP")
    with pytest.raises(fp8cli.Fp8Error, match="cannot be sharded"):
        accelerator.prepare(adapted(small_model()))
    patch(lora_base="fp8", forward="bf16")
    with pytest.raises(fp8cli.Fp8Error, match="rounds the base, so the forward pass cannot be exact"):
        accelerator.prepare(adapted(small_model()))
