"""What `fp8 inspect` says of several GPUs."""

import json
import runpy
import shlex
from pathlib import Path

import pytest
from transformers import LlamaConfig

from fp8cli.training.config import StepConfig
from tests.support import LLAMA_8B, read_jsonl

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WIDER = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
USABLE_GIB = 72


@pytest.fixture
def inspect(fp8, tmp_path):
    def inspect(shape, *flags, as_json=True):
        LlamaConfig(**(LLAMA_8B | shape)).save_pretrained(tmp_path / "model")
        text = fp8("inspect", "model", "--arch", "h100", *flags, *["--json"] * as_json).stdout
        return json.loads(text) if as_json else text

    return inspect


@pytest.mark.slow
def test_auto_replicates_what_fits_and_shards_the_rest(inspect):
    small, large = (inspect({"num_hidden_layers": layers}, "--processes", 8) for layers in (8, 32))
    assert [(x["strategy"], x["shards"]) for x in (small, large)] == [("ddp", 1), ("fsdp", 8)]
    assert f"a whole copy takes about {small['memory_per_gpu_gib']:.1f} GiB" in small["strategy_reason"]
    replicated = inspect({"num_hidden_layers": 32}, "--processes", 8, "--strategy", "ddp")
    assert large["memory_per_gpu_gib"] < USABLE_GIB and not large["memory"]["host_moments"]
    assert replicated["memory"]["host_moments"] > 0  # Whole copies fit only so.


@pytest.mark.slow
def test_the_fewest_gpus_are_enough_and_one_less_is_not(inspect):
    shape, flags = WIDER | {"num_hidden_layers": 20}, ["--activation-checkpointing", "--processes"]
    fewest = inspect(shape, *flags, 64)["fewest_gpus"]
    enough, too_few = (inspect(shape, *flags, count) for count in (fewest, fewest - 1))
    assert enough["memory_per_gpu_gib"] <= USABLE_GIB
    assert not enough["memory"]["host_moments"] and too_few["memory"] != enough["memory"]  # One less needs savings.
    lines = inspect(shape, *flags, 64, as_json=False).splitlines()
    assert f"Fewest    {fewest} h100 GPUs for this workload" in lines
    assert {"--processes", "64"} < set(shlex.split(lines[-1]))


def test_it_says_when_activations_alone_are_too_large(inspect):
    shape, flags = {"num_hidden_layers": 8}, ["--processes", 8, "--tokens", 2**17]
    assert inspect(shape, *flags)["fewest_gpus"] is None
    assert "For 75 GiB: " in (shown := inspect(shape, *flags, as_json=False)) and "Fewest" not in shown
    assert "No number of h100 GPUs is enough" in inspect(shape, *flags[:-1], 2**22, as_json=False)


def test_traffic_and_host_memory_follow_from_the_weights(inspect):
    shape = {"num_hidden_layers": 4}
    blocks, root = 4 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) / 2**30, 2 * 128256 * 4096 / 2**30
    gradients = 2 * (blocks + root)
    for flags, sent in [
        (["ddp"], 2 * gradients),
        (["fsdp"], 2 * blocks + 2 * root + gradients),
        (["fsdp", "--no-float8-all-gather"], 4 * blocks + 2 * root + gradients),
    ]:
        facts = inspect(shape, "--processes", 4, "--strategy", *flags)
        assert (facts["traffic_gib"], facts["host_memory_gib"]) == (pytest.approx(sent * 3 / 4, abs=0.01), 0)
    offloaded = inspect(shape, "--processes", 4, "--cpu-offload")
    assert offloaded["host_memory_gib"] == pytest.approx(4 * gradients / 4, abs=0.01)
    assert offloaded["memory_per_gpu_gib"] < facts["memory_per_gpu_gib"]


@pytest.mark.slow
def test_a_ranks_memory_estimate_is_a_little_above_what_was_measured():
    scaling = runpy.run_path(str(BENCHMARKS / "scaling.py"))
    lines = read_jsonl(BENCHMARKS / "results" / "scaling-one-rank.jsonl")
    assert [(line["shape"], line["flags"]) for line in lines] == scaling["ONE_RANK"]
    for line in lines:
        plan = scaling["planned"](line["shape"], StepConfig(**line["flags"], compile=True), "h100")[1]
        assert 1 <= plan.prediction.memory_gib / line["peak_memory_gib"] <= 1.15, line
