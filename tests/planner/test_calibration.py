"""The cost model against steps that were timed on an H100 or an H200."""

import json
import runpy
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp8cli.bench.compare import make_job
from fp8cli.planner.choose import WORTHWHILE
from fp8cli.planner.cost import CALIBRATED_CARDS, EXPERTS_HOST_SECONDS
from fp8cli.planner.planner import make_plan, resolve_request
from fp8cli.training.step.planning import plan_for_training
from tests.support import read_jsonl

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def lines_of(file):
    return read_jsonl(BENCHMARKS / "results" / f"{file}.jsonl")


def card_of(report):
    return report["device"].split()[1].lower()


@pytest.mark.slow
def test_predictions_are_within_a_tenth_of_what_was_measured():
    calibration = runpy.run_path(str(BENCHMARKS / "calibration.py"))
    lines = lines_of("calibration")
    assert [line["shape"] for line in lines] == list(calibration["SHAPES"])
    for line in lines:
        for predicted, measured in calibration["predicted_and_measured"](line):
            assert predicted == pytest.approx(measured, rel=0.1), line["shape"]


@pytest.mark.parametrize(
    "shape", ["gemma3-4b-12", "gemma4-12", "granite-8b-8", "phi4-6", "olmo3-7b-8", "qwen3.5-4b-8", "8b-8", "1b"]
)
def test_each_family_is_predicted_within_15_percent_of_its_benchmark(monkeypatch, shape):
    for module in ("attention_cost", "fast_path", "memory"):  # The benchmarks had flash-linear-attention.
        monkeypatch.setattr(f"fp8cli.planner.{module}.has_fla", lambda: True)
    report = json.loads((BENCHMARKS / "results" / f"{shape}.json").read_text())
    rows = {row["name"]: row for row in report["results"]}
    request = resolve_request({"arch": card_of(report), "tokens": report["batch_size"] * report["seq_len"]}, "inspect")
    plan = make_plan(make_job(shape, {}, {}, steps=1).build("meta", torch.bfloat16), request)
    assert plan.predicted_speedup == pytest.approx(rows["bf16-compiled"]["step_ms"] / rows["fp8"]["step_ms"], rel=0.15)
    assert plan.prediction.memory_gib == pytest.approx(rows["fp8"]["peak_memory_gib"], rel=0.15)


@pytest.mark.parametrize(
    ("file", "baseline"),
    [
        ("qwen3-moe-4", "bf16-compiled"),
        ("gpt-oss-20b-4", "bf16-flex"),
        ("8b-8-lora", "bf16-compiled"),
        ("llama-8b-lora-32k", "bf16-compiled"),
        ("llama-8b-fp8-base-32k", None),
        ("llama-8b-fp8-base-128k", None),
        ("qwen3-30b-a3b", None),
        ("qwen3-14b", None),
        ("8b-8-host-moments", None),
    ],
)
def test_experts_adapters_and_savings_are_predicted_within_15_percent(file, baseline):
    report = json.loads((BENCHMARKS / "results" / f"{file}.json").read_text())
    rows = {row["name"]: row for row in report["results"]}
    settings = ("batch_size", "seq_len", "grad_accum", "lora", "lora_base", "activation_checkpointing", "max_memory")
    job = make_job(report["model"], {name: report[name] for name in settings}, {}, steps=1)
    model, request = job.build("meta", torch.bfloat16), resolve_request({"arch": card_of(report)}, "inspect")
    prediction = plan_for_training(model, request, replace(job.config, compile=True)).prediction
    assert prediction.fit.shortfall is None
    assert prediction.memory_gib == pytest.approx(rows["fp8"]["peak_memory_gib"], rel=0.15)
    if baseline:
        assert prediction.speedup == pytest.approx(rows[baseline]["step_ms"] / rows["fp8"]["step_ms"], rel=0.15)


def test_the_gain_of_experts_is_within_a_tenth_of_what_was_measured():
    experts = runpy.run_path(str(BENCHMARKS / "experts.py"))
    for line in lines_of("experts"):
        predicted, measured = experts["predicted_and_measured"](line)
        assert (predicted >= WORTHWHILE) == (measured >= WORTHWHILE), line
        assert predicted == pytest.approx(measured, rel=0.1), line


def test_experts_that_wait_for_the_host_are_converted_if_they_gain():
    """The prediction is of the GPU's time. A slow host, such as the H200's, can turn a predicted gain into a loss."""
    experts = runpy.run_path(str(BENCHMARKS / "experts.py"))
    for line in lines_of("experts-host-bound"):
        predicted, measured = experts["predicted_and_measured"](line)
        if measured >= WORTHWHILE or line["card"] in CALIBRATED_CARDS:
            assert (predicted >= WORTHWHILE) == (measured >= WORTHWHILE), line


def test_the_hosts_time_for_a_layer_of_experts_is_within_15_percent_of_what_was_measured():
    measured_ms = statistics.median(line["fp8_ms"] for line in lines_of("experts-host-bound"))
    assert 1e3 * EXPERTS_HOST_SECONDS[True] == pytest.approx(measured_ms, rel=0.15)
