import contextlib
import copy
import functools
import re
import sys

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import AORecipeKwargs
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import fp8cli
from fp8cli.bench.workloads import PRESETS
from fp8cli.planner.planner import make_plan, resolve_request
from tests.launching import SCRIPTS, assert_trained_in_float8, fp8_run, free_port, read_evidence
from tests.plugins.scripts.evidence import evidence
from tests.support import float8_names, meta_model, small_model, small_moe

ROWS = torch.randint(256, (8, 15), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    for name in ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_USE_CPU"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


def llama():
    return small_model(intermediate_size=250)


def trainer_for(device, model=None, model_init=None, **settings):
    arguments = TrainingArguments(
        "out",
        max_steps=2,
        per_device_train_batch_size=1,
        learning_rate=1e-2,
        use_cpu=device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data, model_init=model_init)


def one_step(accelerator, model, optimizer):
    with evidence(model) as facts:
        tokens = ROWS[:1].to(accelerator.device)
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
    return facts


def test_a_trainer_runs_experts_in_float8(patch, device):
    patches, model = patch(layers="all", include=["*.experts"]), small_moe()
    before = model.model.layers[0].mlp.experts.down_proj.detach().clone()
    trainer_for(device, model).train()
    patches.check()
    assert "2 converted, 0 padded, 11 skipped" in patches.report()
    assert not torch.equal(model.model.layers[0].mlp.experts.down_proj.cpu(), before)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "lora"])
def test_trl_sft_trainer(tmp_path, llama_folder, method):
    report = fp8_run(tmp_path, "--", sys.executable, SCRIPTS / "sft.py", llama_folder, method).stderr
    assert_trained_in_float8(read_evidence(tmp_path), weight_gradients=method == "full")
    assert f"8 converted, 7 padded, {0 if method == 'full' else 28} skipped; float8 matmuls ran in 15 of 15" in report
    assert re.search(r"unfused +2 blocks +\w", report)
    (saved,) = (tmp_path / "final").glob("*.safetensors")
    assert {weight.dtype for weight in load_file(saved).values()} == {torch.float32}


@pytest.mark.slow
def test_accelerate_launch_with_its_own_float8_reaches_both_ranks(tmp_path, llama_folder):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    command = [*launcher, f"--main_process_port={free_port()}", SCRIPTS / "accelerate_loop.py", llama_folder]
    report = fp8_run(tmp_path, "--", *command, variables={"ACCELERATE_USE_CPU": "true"}).stderr
    for rank in (0, 1):
        assert_trained_in_float8(read_evidence(tmp_path, rank), world=2)
        assert re.search(f"rank {rank} of 2: LlamaForCausalLM .* ran in 15 of 15 layers", report)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_trainer_with_bf16_beside_float8(patch, device, lora):
    patches, model = patch(layers="all", misfit="pad"), llama()
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    trainer = trainer_for(device, model, bf16=True)
    with evidence(model) as facts:
        trainer.train()
    assert_trained_in_float8(facts, weight_gradients=not lora)
    assert "ran in 15 of 15 layers" in patches.report()


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_runs_fused_blocks_under_its_own_checkpointing(patch, device, lora):
    patches, model = patch(layers="all", fuse=True), small_model("qwen3")
    blocks = model.model.layers
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    before = {name: weight.clone() for name, weight in model.named_parameters() if weight.requires_grad}
    trainer_for(device, model, bf16=True, gradient_checkpointing=True).train()
    assert [block.ran_fused for block in blocks] == [True, True]
    assert "ran in 15 of 15 layers" in patches.report()
    assert [name for name, weight in before.items() if torch.equal(weight, model.get_parameter(name).cpu())] == []


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_trainer_is_seen_to_run_float8(patch, backend, request):
    patches = patch(layers="all", misfit="pad")
    device = "cuda" if backend == "inductor" else "cpu"
    model = llama()
    before = copy.deepcopy(model.state_dict())
    # A Trainer that compiles turns TF32 on for the process, in a way that Lightning then refuses.
    for backends in (torch.backends, torch.backends.cuda.matmul):
        request.addfinalizer(functools.partial(setattr, backends, "fp32_precision", backends.fp32_precision))
    trainer_for(device, model, torch_compile_backend=backend, bf16=True).train()
    assert "ran in 15 of 15 layers" in patches.report()
    assert not any(torch.equal(before[name], weight.cpu()) for name, weight in model.state_dict().items())


def test_model_init_and_an_evaluation_before_training(patch):
    patches = patch()
    trainer = trainer_for("cpu", model_init=llama)
    trainer.evaluate()
    assert not float8_names(trainer.model)
    trainer.train()
    assert len(float8_names(trainer.model)) == 15
    patches.check()


def test_only_the_model_that_trains_is_converted(patch):
    patch()
    accelerator = Accelerator(cpu=True)
    student, teacher, reference, frozen, critic = (llama() for _ in range(5))
    accelerator.prepare(teacher, student, critic, torch.optim.SGD(student.parameters()))
    accelerator.prepare_model(reference, evaluation_mode=True)
    accelerator.prepare(frozen.requires_grad_(False))
    assert [len(float8_names(model)) for model in (student, teacher, reference, frozen, critic)] == [15, 0, 0, 0, 0]
    accelerator.prepare(torch.optim.SGD(critic.parameters()))
    assert [len(float8_names(model)) for model in (teacher, critic)] == [0, 15]


@pytest.mark.parametrize("method", ["prepare", "prepare_model"])
def test_a_model_alone_is_converted_once(patch, method):
    patches, model, accelerator = patch(), llama(), Accelerator(cpu=True)
    for _ in range(2):
        getattr(accelerator, method)(model)
    assert len(float8_names(model)) == 15
    assert patches.report().count("rank 0") == 1


def test_the_scripts_own_conversion_is_kept(patch):
    patches, model = patch(), llama()
    fp8cli.convert(model, include=["*.up_proj"])
    accelerator = Accelerator(cpu=True)
    one_step(accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters())))
    assert len(float8_names(model)) == 2
    assert "in layers that the command converted itself" in patches.report()
    patches.check()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_accelerates_own_float8_keeps_its_filter_and_recipe(patch, recipe):
    from torchao.float8 import Float8LinearConfig

    patches, model = patch(), llama()
    config = Float8LinearConfig.from_recipe_name(recipe)
    handler = AORecipeKwargs(config=config, module_filter_func=lambda _, name: ".mlp." in name)
    accelerator = Accelerator(cpu=True, mixed_precision="fp8", kwargs_handlers=[handler])
    facts = one_step(accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), weight_decay=0)))
    assert_trained_in_float8(facts)
    assert len(facts["products"]) == 6 * 3
    assert any(gemm["rowwise"] for gemm in facts["products"]) == (recipe == "rowwise")
    assert patches.report().count("0 converted, 6 padded, 9 skipped") == 1


@pytest.mark.parametrize(("shape", "backend", "converted"), [("8b-8", "no", 57), ("1b", "no", 0), ("1b", "eager", 113)])
def test_auto_declines_what_was_measured_to_be_slower(patch, pretend_gpu, shape, backend, converted):
    """On an H200, Trainer ran `1b` slower in plain float8 layers unless it compiled."""
    pretend_gpu("NVIDIA H200", "sm90")
    patch(fuse=False)
    model, accelerator = (
        meta_model(**PRESETS[shape].config),
        Accelerator(device_placement=False, dynamo_backend=backend),
    )
    refusal = pytest.raises(fp8cli.Fp8Error, match=r"will not pay.*--layers all.*--compile")
    with contextlib.nullcontext() if converted else refusal:
        accelerator.prepare(model)
    assert len(float8_names(model)) == converted


@pytest.mark.parametrize(
    ("lora", "options", "is_fused"),
    [(False, {}, True), (True, {}, False), (True, {"tokens": 16384}, True), (True, {"fuse": True}, True)],
)
def test_a_script_that_compiles_gets_the_units_unless_the_gpu_would_wait_for_them(pretend_gpu, lora, options, is_fused):
    """On an H200, torchtune's compiled LoRA ran faster unfused at 8192 tokens."""
    pretend_gpu("NVIDIA H200", "sm90")
    model = meta_model(**PRESETS["8b-8"].config).requires_grad_(not lora)
    prediction = make_plan(model, resolve_request({"compile": True, **options}, "run")).prediction
    assert prediction.fused_blocks == 8 * is_fused
    assert ["would wait" in reason for reason in prediction.unfused_blocks] == [True] * (not is_fused)


@pytest.mark.parametrize("setting", [None, "ref_model", "orpo_alpha"])
def test_a_trainer_outside_trl_that_compares_log_probabilities_keeps_an_exact_forward(patch, setting):
    patch()
    trainer = trainer_for("cpu", llama())
    if setting:
        setattr(*((trainer, setting, llama()) if setting == "ref_model" else (trainer.args, setting, 0.1)))
    trainer.train()
    assert (trainer.model.model.layers[0].mlp.up_proj.float8.forward is None) == bool(setting)
