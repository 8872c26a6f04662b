"""TRL's trainers, in this process: the objectives that subtract log-probabilities, the head and generation."""

import copy
import math

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig

import fp8cli
from tests.support import ScaledMmCalls, byte_tokenizer, save_folder, small_model, small_moe, sqnr

trl = pytest.importorskip("trl")

PROMPTS = ["Two and two: ", "The sky is ", "A cat says ", "Ice is "]
PAIRS = {"prompt": PROMPTS, "chosen": ["four", "blue", "meow", "cold"], "rejected": ["ten", "plaid", "woof", "hot"]}
DATA = {
    "SFT": {"text": PROMPTS},
    "DPO": PAIRS,
    "KTO": {"prompt": PROMPTS, "completion": PAIRS["chosen"], "label": [True, False] * 2},
    "GRPO": {"prompt": PROMPTS},
}
SETTINGS = {"GRPO": {"num_generations": 2, "max_completion_length": 4, "beta": 0.5}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its weights are large enough for float8's rounding to show in a reward."""
    model = small_model(initializer_range=0.2)
    return str(save_folder(model, tmp_path_factory.mktemp("trl") / "llama"))


@pytest.fixture(autouse=True)
def _quiet(monkeypatch, tmp_path):
    monkeypatch.setenv("CI", "true")  # TRL then sends no telemetry.
    monkeypatch.chdir(tmp_path)


def trained(method, model, device="cpu", lora=False, steps=1, trainer_class=None, **settings):
    AcceleratorState._reset_state(reset_partial_state=True)
    usual = {"max_steps": steps, "per_device_train_batch_size": 4, "logging_steps": 1, "learning_rate": 1e-3}
    usual |= {"use_cpu": device == "cpu", "save_strategy": "no", "disable_tqdm": True, **SETTINGS.get(method, {})}
    arguments = {
        "train_dataset": Dataset.from_dict(DATA[method]),
        "processing_class": byte_tokenizer(pad_token="<eos>"),
    }
    arguments["peft_config"] = LoraConfig(r=4, target_modules="all-linear") if lora else None
    if method == "GRPO":
        arguments["reward_funcs"] = lambda completion_ids, **_: [ids[0] / 256 for ids in completion_ids]
    torch.manual_seed(0)
    config = getattr(trl, f"{method}Config")("out", **usual | settings)
    trainer = (trainer_class or getattr(trl, f"{method}Trainer"))(model, args=config, **arguments)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("method", "lora", "settings"),
    [
        ("DPO", False, {}),
        ("DPO", True, {}),
        ("DPO", False, {"precompute_ref_log_probs": True, "use_weighting": True}),
        ("KTO", False, {}),
        ("KTO", True, {"precompute_ref_log_probs": True}),
        ("GRPO", False, {"temperature": 0.7}),
        ("GRPO", True, {}),
    ],
)
def test_the_first_step_is_bf16s_with_float8_gradients(patch, folder, device, method, lora, settings):
    plain = trained(method, folder, device, lora, **settings).state.log_history[0]
    patches = patch(layers="all", fuse=True)
    with ScaledMmCalls() as calls:
        first = trained(method, folder, device, lora, **settings).state.log_history[0]
    assert first.pop("grad_norm") == pytest.approx(plain.pop("grad_norm"), rel=0.05)
    plain.pop("rewards/accuracies", None)  # All margins are zero, and the last bit of float32 breaks the ties.
    figures = {name: float(value) for name, value in plain.items() if "time" not in name and "second" not in name}
    assert {name: float(first[name]) for name in figures} == pytest.approx(figures, abs=1e-4)
    assert len(calls.calls) >= 8
    report = patches.report()
    assert f"{method}Trainer subtracts log-probabilities, so the forward pass stays in bf16" in report
    assert "with a bf16 forward" in report and "2 blocks" in report and "unfused" not in report
    assert "lm_head  " not in "".join(line for line in report.splitlines() if "never ran" in line)


def test_a_float8_forward_must_be_asked_for_and_is_said_to_be_noisy(patch, folder, caplog):
    patches = patch(forward="fp8")
    assert abs(trained("DPO", folder).state.log_history[0]["loss"] - math.log(2)) > 2e-3
    for text in (caplog.text, patches.report()):
        assert "float8's noise can swamp the difference. The forward pass has it: --forward fp8" in text


def test_a_subclass_under_a_saved_plan_is_exact_too(patch, folder):
    class Mine(trl.DPOTrainer):
        pass

    patch(plan=fp8cli.plan(small_model()), plugins="accelerate")
    assert trained("DPO", folder, trainer_class=Mine).state.log_history[0]["loss"] == pytest.approx(math.log(2), 1e-5)


def test_a_model_that_the_script_converted_is_warned_of(patch, folder):
    patches, model = patch(), small_model()
    fp8cli.convert(model)
    trained("DPO", model, lora=True)
    assert "The forward pass has it: the script converted the model itself" in patches.report()


def test_sft_keeps_its_float8_forward_and_gets_the_head(patch, folder, device):
    patches = patch(layers="all", misfit="pad")
    trainer = trained("SFT", folder, device)
    assert trainer.model.model.layers[0].mlp.up_proj.float8.forward
    assert "ran in 15 of 15 layers" in patches.report() and "subtracts" not in patches.report()


@pytest.mark.parametrize("case", ["entropy", "support", "bias"])
def test_what_the_float8_head_lacks_comes_from_trls_own(patch, case):
    from trl.trainer.utils import add_fused_lm_head

    plain, ids = small_model(initializer_range=0.2), torch.randint(256, (2, 9))
    plain.lm_head.bias = torch.nn.Parameter(torch.randn(257)) if case == "bias" else None
    model, patches = copy.deepcopy(plain), patch(include="lm_head")
    Accelerator(cpu=True).prepare(model)
    extra = {"support_ids": torch.stack([ids, (ids + 1) % 256], -1)} if case == "support" else {}
    for each in (plain, model):
        add_fused_lm_head(each, outputs=("log_probs", "entropy"))
        output = each(ids, labels=ids, fused_lm_head=True, **extra)
        (output.entropy if case == "entropy" else output.log_probs).sum().backward()
    assert min(sqnr(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)) > 90
    assert ("it scores only a part of the vocabulary" in patches.report()) == (case == "support")
    assert ("it has a bias" in patches.report()) == (case == "bias")


@pytest.mark.parametrize("make", [small_model, small_moe])
def test_generation_is_the_unconverted_models_own(patch, device, make):
    model, prompt = make().to(device), torch.arange(12, device=device).view(2, 6)
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(model.generate(prompt, **settings).logits)
    patch(layers="all", fuse=True)
    Accelerator(cpu=device == "cpu").prepare(model)
    with ScaledMmCalls() as calls:
        assert torch.equal(torch.stack(model.generate(prompt, **settings).logits), expected)
        assert not calls.calls
        model(prompt, labels=prompt).loss.backward()
    assert calls.calls and model.model.layers[0].ran_fused


def test_a_loop_that_decodes_by_itself_casts_nothing(patch):
    model, tokens = small_model(), torch.arange(2).view(2, 1)
    expected = model(tokens).logits
    patch(fuse=True, head="fp8")
    Accelerator(cpu=True).prepare(model)
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, expected)
    assert not torch.equal(model(tokens).logits, expected)
