"""axolotl, LlamaFactory and TRL with images, each through its own command. `make test-frameworks` runs these."""

import json
import math
import os
import re

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.launching import SCRIPTS, environment_python, launch, read_evidence
from tests.support import TEMPLATE, logits_of, save_folder, small_model, write_records

pytestmark = pytest.mark.frameworks

PRIVATE = {
    **dict.fromkeys(("AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1"),
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
}
RECORDS = [
    {"instruction": f"How was day {day}?", "input": "", "output": "It rained.", "rejected": "Who knows!"}
    for day in range(12)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = small_model(intermediate_size=250, max_position_embeddings=256)
    return save_folder(model, tmp_path_factory.mktemp("llama"), chat_template=TEMPLATE, pad_token="<eos>")


@pytest.fixture(scope="module")
def even_base(tmp_path_factory):
    """With widths that need no padding, so that its blocks can be fused."""
    model = small_model(max_position_embeddings=512)
    return save_folder(model, tmp_path_factory.mktemp("llama"), chat_template=TEMPLATE, pad_token="<eos>")


@pytest.fixture
def compare(tmp_path):
    """Runs a command alone and under `fp8 run`. Returns the report and the evidence, if the losses are close."""

    def run(environment, program, *words, config=None, plain_config=None, flags=()):
        programs = environment_python(environment).parent
        path = os.pathsep.join(map(str, (SCRIPTS / "trainers", SCRIPTS)))
        variables = {**PRIVATE, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "HF_HOME": str(tmp_path / "hf")}
        for name, settings in (("plain", plain_config or config), ("float8", config)):
            (tmp_path / name).mkdir()
            (tmp_path / name / "config.yaml").write_text(yaml.safe_dump(settings))
        # The framework's environment runs `fp8` too, as it does for a user.
        command, fp8 = [programs / program, *words], [programs / "python", "-m", "fp8cli", "run", *flags, "--"]
        report = launch(tmp_path / "float8", *fp8, *command, path=path, variables=variables).stderr
        launch(tmp_path / "plain", *command, path=path, variables=variables)
        facts, plain = read_evidence(tmp_path / "float8"), read_evidence(tmp_path / "plain")
        assert plain["products"] == []
        assert facts["changed"] == plain["changed"] != []
        assert len(facts["losses"]) == 6 and facts["losses"][-1] < facts["losses"][0] - 0.1
        assert facts["losses"] == pytest.approx(plain["losses"], abs=0.03)
        return report, facts

    return run


def assert_every_layer_ran(report, facts, method, at_least=14):
    ((ran, planned),) = re.findall(r"rank 0 of 1: .*\(\w+; .* float8 matmuls ran in (\d+) of (\d+) layers", report)
    assert int(ran) == int(planned) >= at_least
    shapes = [gemm["shape"] for gemm in facts["products"]]
    # GEMMs over the MLP's width of 250 are padded, and only a trained weight has a gradient.
    assert any(shape[1:] == [256, 64] and shape[0] != 250 for shape in shapes)
    assert any(shape[0] == 250 and shape[2] == 64 for shape in shapes) == (method == "full")


def assert_forward_is_exact_only_for_dpo(facts, stage):
    # Only the forward GEMMs have rowwise scales. DPO's first loss is log 2 if the policy equals its reference.
    assert any(gemm["rowwise"] for gemm in facts["products"]) == (stage == "sft")
    assert (facts["losses"][0] == pytest.approx(math.log(2), abs=1e-6)) == (stage == "dpo")


def assert_blocks_ran_fused(report, facts):
    assert re.search(r"float8 matmuls ran in (1[45]) of \1 layers", report)
    # Only a fused block merges the gate and up projections, of 96 outputs each, into one GEMM.
    assert any(gemm["shape"][1:] == [64, 192] for gemm in facts["products"])


def assert_saved_model_loads(tmp_path, base, method, loader=AutoModelForCausalLM):
    """It loads with no float8, and has moved from the base as the plain run's model has."""

    def load(folder):
        if method == "lora":
            return PeftModel.from_pretrained(loader.from_pretrained(base), folder)
        model, problems = loader.from_pretrained(folder, output_loading_info=True)
        assert not any(problems.values())
        return model

    before = logits_of(loader.from_pretrained(base))
    moved, plain = ((logits_of(load(tmp_path / name / "out")) - before).flatten() for name in ("float8", "plain"))
    assert torch.cosine_similarity(moved, plain, dim=0) > 0.9


def axolotl_config(tmp_path, base, method, stage):
    dataset = {"path": str(write_records(tmp_path / "data.jsonl", RECORDS)), "ds_type": "json", "type": "alpaca"}
    config = {
        "base_model": str(base),
        "datasets": [dataset],
        "output_dir": "out",
        "sequence_len": 256,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "max_steps": 6,
        "learning_rate": 2e-3,
        "optimizer": "adamw_torch",
        "warmup_steps": 0,
        "logging_steps": 1,
        "gradient_checkpointing": True,
        "dataset_num_proc": 1,
        "bf16": True,
        "seed": 0,
    }
    if method == "lora":
        config |= {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True, "learning_rate": 5e-3}
    if stage == "dpo":
        fields = {"field_prompt": "instruction", "field_chosen": "output", "field_rejected": "rejected"}
        formats = {"prompt_format": "{prompt}", "chosen_format": "{chosen}", "rejected_format": "{rejected}"}
        config |= {"rl": "dpo", "datasets": [dataset | {"split": "train", "type": fields | formats}]}
    return config


@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize("method", ["full", "lora"])
def test_axolotl(compare, tmp_path, base, method, stage):
    config = axolotl_config(tmp_path, base, method, stage)
    # Its LoRA kernels need a GPU, so the plain run goes without them. `fp8 run` must turn them off by itself.
    plain_config = config | {"lora_mlp_kernel": False}
    report, facts = compare("axolotl", "axolotl", "train", "config.yaml", config=config, plain_config=plain_config)
    assert facts["trainer"] == {"sft": "AxolotlTrainer", "dpo": "AxolotlDPOTrainer"}[stage]
    assert ("axolotl: Turned off lora_mlp_kernel" in report) == ((method, stage) == ("lora", "sft"))
    assert_every_layer_ran(report, facts, method)
    assert_forward_is_exact_only_for_dpo(facts, stage)
    assert_saved_model_loads(tmp_path, base, method)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_axolotl_with_fused_blocks(compare, tmp_path, even_base, method):
    config = axolotl_config(tmp_path, even_base, method, "sft") | {"sample_packing": True, "sequence_len": 384}
    plain_config = config | {"lora_mlp_kernel": False}
    command = ["axolotl", "train", "config.yaml"]
    report, facts = compare("axolotl", *command, config=config, plain_config=plain_config, flags=["--fuse"])
    assert_blocks_ran_fused(report, facts)


def llamafactory_config(tmp_path, base, method, stage):
    write_records(tmp_path / "data.jsonl", RECORDS)
    columns = {"prompt": "instruction", "chosen": "output", "rejected": "rejected"}
    datasets = {
        "sft": {"file_name": "data.jsonl"},
        "dpo": {"file_name": "data.jsonl", "ranking": True, "columns": columns},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(datasets))
    return {
        "model_name_or_path": str(base),
        "stage": stage,
        "do_train": True,
        "finetuning_type": method,
        "dataset_dir": str(tmp_path),
        "dataset": stage,
        "template": "default",
        "output_dir": "out",
        "per_device_train_batch_size": 2,
        "max_steps": 6,
        "learning_rate": 5e-3 if method == "lora" else 2e-3,
        "logging_steps": 1,
        "bf16": True,
        "use_cpu": True,
        "report_to": "none",
    }


@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize("method", ["full", "lora"])
def test_llamafactory(compare, tmp_path, base, method, stage):
    config = llamafactory_config(tmp_path, base, method, stage)
    report, facts = compare("llamafactory", "llamafactory-cli", "train", "config.yaml", config=config)
    assert facts["trainer"] == {"sft": "CustomSeq2SeqTrainer", "dpo": "CustomDPOTrainer"}[stage]
    assert_every_layer_ran(report, facts, method)
    assert_forward_is_exact_only_for_dpo(facts, stage)
    assert_saved_model_loads(tmp_path, base, method)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_llamafactory_with_fused_blocks(compare, tmp_path, even_base, method):
    config = llamafactory_config(tmp_path, even_base, method, "sft")
    report, facts = compare("llamafactory", "llamafactory-cli", "train", "config.yaml", config=config, flags=["--fuse"])
    assert_blocks_ran_fused(report, facts)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_trl_with_images(compare, tmp_path, base, method):
    report, facts = compare("trl-images", "python", SCRIPTS / "sft_images.py", base, method)
    # The language model has 14 linears, the vision tower 6 and the projector 2.
    assert_every_layer_ran(report, facts, method, at_least=22)
    # The vision tower's MLP, on two images of five tokens each.
    assert [10, 32, 48] in [gemm["shape"] for gemm in facts["products"]]
    assert_saved_model_loads(tmp_path, tmp_path / "plain" / "base", method, AutoModelForImageTextToText)
