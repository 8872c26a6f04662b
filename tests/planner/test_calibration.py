"""The cost model against steps that were timed on an H100."""

import json
import runpy
from pathlib import Path

import pytest

from fp8cli.planner.choose import WORTHWHILE

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.slow
def test_predictions_are_within_a_tenth_of_what_was_measured():
    calibration = runpy.run_path(str(BENCHMARKS / "calibration.py"))
    lines = [json.loads(text) for text in (BENCHMARKS / "results" / "calibration.jsonl").read_text().splitlines()]
    assert [line["shape"] for line in lines] == list(calibration["SHAPES"])
    for line in lines:
        for predicted, measured in calibration["predicted_and_measured"](line):
            assert predicted == pytest.approx(measured, rel=0.1), line["shape"]


def test_the_gain_of_experts_is_within_a_tenth_of_what_was_measured():
    """Against the newest transformers that was timed. Where the host is the limit, only the verdict must hold."""
    experts = runpy.run_path(str(BENCHMARKS / "experts.py"))
    lines = [json.loads(text) for text in (BENCHMARKS / "results" / "experts.jsonl").read_text().splitlines()]
    for line in (line for line in lines if line["transformers"] == lines[-1]["transformers"]):
        predicted, measured = experts["predicted_and_measured"](line)
        assert (predicted >= WORTHWHILE) == (measured >= WORTHWHILE), line
        assert predicted == pytest.approx(measured, rel=0.1) or line["tokens"] < 8192, line
