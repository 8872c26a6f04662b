"""The cost model against steps that were timed on an H100 or an H200."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from fp8cli.bench.compare import make_job
from fp8cli.planner.choose import WORTHWHILE
from fp8cli.planner.planner import make_plan, resolve_request

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.slow
def test_predictions_are_within_a_tenth_of_what_was_measured():
    calibration = runpy.run_path(str(BENCHMARKS / "calibration.py"))
    lines = [json.loads(text) for text in (BENCHMARKS / "results" / "calibration.jsonl").read_text().splitlines()]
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
    card, tokens = report["device"].split()[1].lower(), report["batch_size"] * report["seq_len"]
    request = resolve_request({"arch": card, "tokens": tokens}, "inspect")
    plan = make_plan(make_job(shape, {}, {}, steps=1).build("meta", torch.bfloat16), request)
    assert plan.predicted_speedup == pytest.approx(rows["bf16-compiled"]["step_ms"] / rows["fp8"]["step_ms"], rel=0.15)
    assert plan.prediction.memory_gib == pytest.approx(rows["fp8"]["peak_memory_gib"], rel=0.15)


def test_the_gain_of_experts_is_within_a_tenth_of_what_was_measured():
    """Against the newest transformers that was timed. Where the host is the limit, only the verdict must hold."""
    experts = runpy.run_path(str(BENCHMARKS / "experts.py"))
    lines = [json.loads(text) for text in (BENCHMARKS / "results" / "experts.jsonl").read_text().splitlines()]
    for line in (line for line in lines if line["transformers"] == lines[-1]["transformers"]):
        predicted, measured = experts["predicted_and_measured"](line)
        assert (predicted >= WORTHWHILE) == (measured >= WORTHWHILE), line
        assert predicted == pytest.approx(measured, rel=0.1) or line["tokens"] < 8192, line
