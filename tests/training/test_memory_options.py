import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fp8cli import Fp8Error
from fp8cli.float8.frozen_linear import StoredLinear, store_together
from fp8cli.kernels.optim import moments
from fp8cli.training.optim.adamw import AdamW
from tests.support import read_run, small_model, sqnr
from tests.training.stepping import batch, make_stepper, take_steps


def round_trip(first, root):
    noises = tuple(torch.randint(2**32, (2, *first.shape)))
    codes = moments.encode(first, root, noises)
    assert all(code.min() >= 0 and code.max() <= 255 for code in codes[:2])
    first, second = moments.decode(codes[0].byte(), codes[1].byte(), codes[2])
    return first, second.sqrt()


def test_bytes_hold_moments_without_bias():
    values = torch.randn(3, 333).sign() * torch.rand(3, 333).mul(-9).exp() * 1e-7
    trips = [round_trip(values, values.abs()) for _ in range(300)]
    for index, (exact, step) in enumerate(((values, 1 / 8), (values.abs(), 1 / 16))):
        ratios = torch.stack([trip[index] for trip in trips]) / exact
        assert (ratios - 1).abs().max() <= step * 1.001
        assert (ratios.mean(0) - 1).abs().max() < step / 6


def test_a_second_moment_far_below_its_neighbours_is_never_taken_for_zero():
    first, root = round_trip(*[torch.tensor([1.0, 1e-9, 0.0])] * 2)
    assert first.tolist() == [1, 0, 0] and root.tolist() == [1, 2**-15, 2**-15]
    assert not any(part.any() for part in round_trip(torch.zeros(5), torch.zeros(5)))


@pytest.mark.parametrize("beta2", [0.95, 0.999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_8_bit_adamw_goes_where_torchs_goes(device, beta2, dtype):
    ours, theirs = (torch.zeros(40, 100, device=device, dtype=x, requires_grad=True) for x in (dtype, torch.float32))
    optimizer = AdamW([ours], 1e-2, (0.9, beta2), in_8_bits=True)
    reference = torch.optim.AdamW([theirs], 1e-2, (0.9, beta2), weight_decay=0)
    pull, size = torch.randn(40, 100, device=device), torch.rand(40, 100, device=device).mul(-6).exp()
    for _ in range(150):
        theirs.grad = (pull + torch.randn_like(pull)) * size
        ours.grad = theirs.grad.to(dtype)
        optimizer.step()
        reference.step()
    assert sqnr(ours, theirs) > 22
    assert ours.float().norm().item() == pytest.approx(theirs.norm().item(), rel=0.02)
    held = sum(x.nbytes for x in optimizer.state[ours].values() if isinstance(x, torch.Tensor))
    assert held <= 2.04 * ours.numel()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ("--optimizer", "adamw-8bit", "--recompute-mlp"),
        ("--lora", 4, "--lora-base", "fp8", "--fuse", "--activation-checkpointing"),
    ],
)
def test_a_run_with_memory_options_learns_and_resumes_exactly(fp8, fails, tmp_path, chat_folder, chats, flags):
    command = ("train", chat_folder, "--data", chats, "--eval-data", chats, "--seq-len", 64, "--lr", 5e-3, *flags)
    fp8(*command, "--steps", 6, "--save-every", 4, "-o", "run")
    folder = tmp_path / "run"
    record, metrics = read_run(folder)
    assert (record["fp8_layers"], record["fused_blocks"]) == (15, 2)
    assert record["eval_loss"] < 0.97 * record["initial_eval_loss"]
    name = "adapter_model.safetensors" if "--lora" in flags else "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    if "--lora" in flags:
        assert all("lora_" in key for key in weights)
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(chat_folder), folder)

    (folder / "run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    other = ("--lora-base", "bf16") if "--lora" in flags else ("--optimizer", "adamw")
    assert f"{other[0]} was" in fails("train", "--resume", "-o", "run", *other, code=2)
    fp8("train", "--resume", "-o", "run")
    assert [step["loss"] for step in read_run(folder)[1]] == [step["loss"] for step in metrics]
    assert all(torch.equal(tensor, weights[key]) for key, tensor in load_file(folder / name).items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "recipe"),
    [
        ("qwen2", {}, "auto"),
        ("llama", {"intermediate_size": 250}, "rowwise"),
        ("gpt2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "head_dim": ...}, "tensorwise"),
    ],
)
def test_a_base_in_float8_has_a_byte_a_weight_and_trains_alike(device, model_type, settings, recipe):
    runs = {}
    for base in ("bf16", "fp8"):
        model = small_model(model_type, **settings).to(torch.bfloat16 if device == "cuda" else torch.float32)
        stepper = make_stepper(model, {"recipe": recipe}, lora=8, lora_base=base, fuse=True)
        runs[base] = take_steps(stepper, [[batch(step)] for step in range(4)])
        stepper.finish()
        runs[base].append(stepper.evaluate([batch(0)])["loss"])
    stored = [module for module in model.modules() if isinstance(module, StoredLinear)]
    assert len(stored) == stepper.converted.float8_layers - 1 == (8 if model_type == "gpt2" else 14)
    assert stepper.converted.fused_blocks == 2 * (model_type == "qwen2")
    held = {x.weight.untyped_storage().data_ptr(): x.weight.untyped_storage().nbytes() for x in stored}
    assert sum(held.values()) == sum(x.in_features * x.out_features for x in stored)
    assert runs["fp8"].pop() == pytest.approx(runs["bf16"].pop(), rel=3e-3)
    for ours, theirs in zip(runs["fp8"], runs["bf16"], strict=True):
        assert ours.loss == pytest.approx(theirs.loss, rel=3e-3)
        assert ours.grad_norm == pytest.approx(theirs.grad_norm, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-base", "fp8"], "Add --lora RANK"),
        (["--lora", 4, "--lora-base", "fp8", "--recipe", "blockwise"], "scaled tensorwise or rowwise"),
        (["--lora", 4, "--lora-base", "fp8", "--recipe", "bf16"], "scaled tensorwise or rowwise"),
        (["--recompute-mlp", "--no-fuse"], "needs fused blocks"),
        (["--recompute-mlp", "--recipe", "rowwise"], "Use --activation-checkpointing"),
        (["--optimizer", "adam8"], "Choose from: adamw, adamw-8bit"),
    ],
)
def test_an_option_that_would_save_nothing_is_refused(fails, chat_folder, chats, flags, message):
    assert message in fails("train", chat_folder, "--data", chats, *flags, code=2)


def test_activations_cast_to_the_stored_dtype_are_an_error():
    layer = torch.nn.Linear(16, 16)
    store_together([layer], torch.float8_e4m3fn, torch.device("cpu"))
    with pytest.raises(Fp8Error, match="Leave out --lora-base fp8"):
        layer(torch.randn(2, 16).to(layer.weight.dtype))
