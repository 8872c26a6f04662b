"""The real recipes, in torchtune's own environment."""

import json
import os
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.launching import SCRIPTS, environment_python, fp8_run, launch
from tests.support import save_folder, small_model

pytestmark = pytest.mark.slow

# An even vocabulary: on a CPU, the main branch cannot save a weight whose shards are uneven.
SHAPE = {"vocab_size": 258, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 64, "max_seq_len": 64}
FULL = {"_component_": "torchtune.models.llama3.llama3", "intermediate_dim": 250, **SHAPE}
LORA = {
    **FULL,
    "_component_": "torchtune.models.llama3.lora_llama3",
    "lora_attn_modules": ["q_proj", "v_proj"],
    "apply_lora_to_mlp": True,
    "apply_lora_to_output": False,
    "lora_rank": 4,
    "lora_alpha": 8,
}
ALL_RAN = "8 converted, 7 padded, {} skipped; float8 matmuls ran in 15 of 15 layers"
# The main branch is on no package index. To test it, name a Python that has it.
MAIN_PYTHON = os.environ.get("FP8_TEST_TORCHTUNE_MAIN")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_folder(small_model(intermediate_size=250, vocab_size=258), tmp_path_factory.mktemp("tune") / "llama")


@pytest.fixture
def tune(tmp_path, checkpoint):
    def checkpointer(output):
        return {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": str(checkpoint),
            "checkpoint_files": ["model.safetensors"],
            "output_dir": str(tmp_path / output),
            "model_type": "LLAMA3",
        }

    def run(recipe, *, processes=None, flags=(), python=None, **settings):
        loss = "LinearCrossEntropyLoss" if python else "CEWithChunkedOutputLoss"
        config = {
            "output_dir": str(tmp_path / "out"),
            "checkpointer": checkpointer("out"),
            "teacher_checkpointer": checkpointer("teacher"),
            "tokenizer": {"_component_": "tune_parts.tokenizer"},
            "dataset": {"_component_": "tune_parts.dataset"},
            "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-2, "weight_decay": 0},
            "lr_scheduler": {
                "_component_": "torchtune.training.get_cosine_schedule_with_warmup",
                "num_warmup_steps": 0,
            },
            "loss": {"_component_": f"torchtune.modules.loss.{loss}"},
            "metric_logger": {"_component_": "torchtune.training.metric_logging.StdoutLogger"},
            "device": "cpu",
            "dtype": "fp32",
            "seed": 0,
            "log_level": "INFO",
            "epochs": 1,
            "max_steps_per_epoch": 3,
            "batch_size": 1,
            "gradient_accumulation_steps": 1,
            **dict.fromkeys(("shuffle", "compile", "resume_from_checkpoint", "optimizer_in_bwd"), False),
            "enable_activation_checkpointing": True,
            **settings,
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        command = [Path(python or environment_python("torchtune")).with_name("tune"), "run"]
        command += ["--nproc_per_node", processes] if processes else []
        return fp8_run(tmp_path, *flags, "--", *command, recipe, "--config", "config.yaml", path=SCRIPTS / "tune")

    return run


def gemms(folder, rank=0):
    return [tuple(map(int, line.split())) for line in (folder / f"products-{rank}.txt").read_text().splitlines()]


def changed_weights(folder, checkpoint):
    before = load_file(checkpoint / "model.safetensors")
    (saved,) = (folder / "out").glob("epoch_0/model*.safetensors")
    after = load_file(saved)
    assert {name: weight.shape for name, weight in after.items()} == {name: w.shape for name, w in before.items()}
    return {name for name in before if not torch.equal(before[name], after[name])}, set(before)


def assert_adapters_trained(folder, checkpoint):
    """The saved model has the adapters merged in."""
    changed, names = changed_weights(folder, checkpoint)
    assert changed == {name for name in names if any(part in name for part in ("q_proj", "v_proj", "mlp"))}


def test_full_fine_tuning(tune, tmp_path, checkpoint):
    report = tune("full_finetune_single_device", model=FULL, optimizer_in_bwd=True).stderr
    assert (
        f"rank 0 of 1: TransformerDecoder (torchtune; rowwise-forward on sm90, emulated): {ALL_RAN.format(0)}" in report
    )
    assert "layers.*.mlp.w1 x2" in report and "_checkpoint_wrapped_module" not in report
    assert "output " in report and "forward stays in bf16" in report
    # The MLP's forward GEMM, and its weight gradient over 15 tokens.
    assert {(15, 64, 256), (250, 16, 64)} <= set(gemms(tmp_path))
    changed, names = changed_weights(tmp_path, checkpoint)
    assert changed == names


def test_lora_runs_the_base_gemm_of_lora_linear_in_float8(tune, tmp_path, checkpoint):
    report = tune("lora_finetune_single_device", model=LORA).stderr
    assert ALL_RAN.format(20) in report and "adapter: stays in bf16" in report
    assert (15, 64, 256) in gemms(tmp_path)
    assert (250, 16, 64) not in gemms(tmp_path), "a frozen base has no weight gradient"
    assert_adapters_trained(tmp_path, checkpoint)


def test_the_lora_layer_computes_what_torchtunes_does(tmp_path):
    result = fp8_run(tmp_path, "--", environment_python("torchtune"), SCRIPTS / "tune" / "lora_layer.py")
    y, grad_x, grad_a, grad_b, disabled_y, disabled_grad_x = map(float, result.stdout.split())
    assert all(0 < error < 0.08 for error in (y, grad_x, disabled_y, disabled_grad_x))
    assert max(grad_a, grad_b) < 1e-5, "the adapters stay exact"


def test_fused_blocks_head_and_stored_base_compute_what_torchtunes_modules_do(tmp_path, device):
    result = launch(tmp_path, environment_python("torchtune"), SCRIPTS / "tune" / "fused_model.py", device)
    cases = json.loads(result.stdout.splitlines()[-1])
    assert list(cases) == ["full", "tied", "lora", "stored", "distilled", "dpo"]
    for name, case in cases.items():
        assert case["fused"] == 2 and case["worst_gradient_error"] < 0.25, name
        assert case["units"] == ["MLP", "linears", "residual add", *["rotary embedding"] * (name != "dpo")], name
        assert case["head_calls"] == (8 if name in ("tied", "distilled") else 1 if name == "dpo" else 0), name
        assert case["loss_error"] == 0 if name == "dpo" else 0 < case["loss_error"] < 0.02, name
        assert case["stored"] == 14 * (name == "stored") and case["keeps_state"], name


def test_full_fine_tuning_on_two_processes(tune, tmp_path, checkpoint):
    sharded = ["tok_embeddings", "output"]
    report = tune("full_finetune_distributed", processes=2, model=FULL, custom_sharded_layers=sharded).stderr
    for rank in (0, 1):
        assert (
            f"rank {rank} of 2: TransformerDecoder (torchtune; rowwise-forward on sm90, emulated): {ALL_RAN.format(0)}"
            in report
        )
        assert {(15, 64, 256), (250, 16, 64)} <= set(gemms(tmp_path, rank))
    changed, names = changed_weights(tmp_path, checkpoint)
    assert changed == names


def test_lora_on_two_processes(tune, tmp_path, checkpoint):
    report = tune("lora_finetune_distributed", processes=2, model=LORA).stderr
    assert report.count(ALL_RAN.format(20)) == 2
    assert (15, 64, 256) in gemms(tmp_path, rank=1)
    assert_adapters_trained(tmp_path, checkpoint)


def test_a_teacher_stays_as_it_is(tune, tmp_path, checkpoint):
    report = tune(
        "knowledge_distillation_single_device",
        flags=["--include", "*.mlp.w1"],
        model=LORA,
        teacher_model=FULL,
        kd_loss={"_component_": "torchtune.modules.loss.ForwardKLWithChunkedOutputLoss"},
        enable_activation_checkpointing=False,
    ).stderr
    assert report.count("fp8: rank 0 of 1") == 1
    # Three steps of the student's two layers. The teacher has the same shapes, and would double this.
    assert gemms(tmp_path).count((15, 64, 256)) == 3 * 2
    assert_adapters_trained(tmp_path, checkpoint)


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "processes"), [("full", None), ("lora", None), ("lora", 1)])
def test_compiled_on_a_gpu(tune, tmp_path, checkpoint, method, processes):
    report = tune(
        f"{method}_finetune_{'distributed' if processes else 'single_device'}",
        processes=processes,
        flags=["--layers", "all", "--misfit", "pad"],
        model=FULL if method == "full" else LORA,
        device="cuda",
        compile=True,
    ).stderr
    assert ALL_RAN.format(0 if method == "full" else 20) in report and "emulated" not in report
    if method == "lora":
        assert_adapters_trained(tmp_path, checkpoint)
    else:
        changed, names = changed_weights(tmp_path, checkpoint)
        assert changed == names


@pytest.mark.skipif(not MAIN_PYTHON, reason="FP8_TEST_TORCHTUNE_MAIN is not set")
@pytest.mark.parametrize(
    ("recipe", "processes", "settings", "expected"),
    [
        ("full_finetune_distributed", 2, {"enable_fp8_training": True}, "(torchao; torchao's tensorwise"),
        ("full_finetune_distributed", 1, {"enable_fp8_training": True}, "(torchao; tensorwise"),
        ("full_finetune_distributed", 2, {"enable_fp8_training": True, "fp8_recipe_name": "rowwise"}, "'s rowwise"),
        ("full_finetune_distributed", 2, {}, "(torchtune; rowwise-forward"),
        ("full_finetune_single_device", None, {"optimizer_in_bwd": True, "lr_scheduler": None}, "(torchtune;"),
    ],
)
def test_the_main_branch(tune, tmp_path, checkpoint, recipe, processes, settings, expected):
    report = tune(recipe, processes=processes, python=MAIN_PYTHON, model=FULL, **settings).stderr
    ranks = [line for line in report.splitlines() if line.startswith("fp8: rank")]
    assert len(ranks) == (processes or 1) and all(expected in line for line in ranks)
    assert {(15, 64, 256), (250, 16, 64)} <= set(gemms(tmp_path))
    changed, names = changed_weights(tmp_path, checkpoint)
    assert changed == names
