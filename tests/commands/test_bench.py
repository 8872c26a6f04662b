import json

import pytest
import torch

from fp8cli.bench.measure import BenchJob
from fp8cli.bench.peers import convert_with_torchao, peer_step, share_our_attention
from fp8cli.data.examples import Sample
from fp8cli.training.batching.batches import make_batch
from fp8cli.training.config import StepConfig
from fp8cli.training.lora import add_adapters
from tests.support import small_model


@pytest.mark.slow
def test_times_real_steps_from_a_config_alone(fp8, tmp_path):
    small_model().config.save_pretrained(tmp_path / "shape")
    report = json.loads(fp8("bench", "shape", "--steps", 2, "--batch-size", 2, "--grad-accum", 3, "--json").stdout)
    assert (report["emulated"], report["device"], report["seq_len"]) == (True, "cpu", 64)
    assert {row["name"]: row["fp8_layers"] for row in report["results"]} == {"bf16-eager": 0, "fp8-bf16": 0, "fp8": 15}
    for row in report["results"]:
        assert row["tokens_per_second"] * row["step_ms"] / 1000 == pytest.approx(3 * 2 * 64, rel=0.01)


@pytest.mark.slow
def test_the_table_never_passes_emulation_off_as_speed(fp8, llama_folder):
    text = fp8("bench", llama_folder, "--steps", 1, "--only", "fp8-bf16", "--only", "fp8", "--lora", 2).stdout
    assert "LoRA rank 2" in text and "say nothing about sm90" in text and "float8's own share" in text


@pytest.mark.parametrize(
    ("name", "parameters"), [("8b-8", 2_795_573_248), ("1b", 1_235_814_400), ("qwen-1.5b", 1_543_714_304)]
)
def test_the_presets_have_their_models_sizes(name, parameters):
    assert BenchJob(name, StepConfig(), {}, 1).build("meta", torch.bfloat16).num_parameters() == parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "with_head", "lora", "converted"),
    [
        ("tensorwise", False, None, 14),
        ("tensorwise", True, None, 15),
        ("tensorwise", False, 16, 14),
        ("rowwise", False, None, 14),
    ],
)
def test_torchaos_step_really_trains(recipe, with_head, lora, converted):
    pytest.importorskip("torchao")
    model, config = small_model(vocab_size=272), StepConfig(lr=1e-2, lora=lora)
    if lora:
        add_adapters(model, config)
    batch = make_batch([[Sample("", torch.arange(32).numpy())]], packed=False)
    share_our_attention(model, config)
    assert convert_with_torchao(model, with_head, emulated=True, recipe=recipe) == converted
    cast = model.model.layers[0].mlp.up_proj.get_submodule("base_layer" if lora else "").config.cast_config_input
    assert cast.scaling_granularity.value == {"rowwise": "axiswise"}.get(recipe, recipe)
    before = model(batch.input_ids, labels=batch.labels).loss
    with torch.compiler.set_stance("force_eager"):
        peer_step(model, config, compiled=True)([batch])
        after = model(batch.input_ids, labels=batch.labels).loss
    assert after < (0.97 if lora else 0.9) * before
