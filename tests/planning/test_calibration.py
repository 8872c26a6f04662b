"""The cost model against steps that were timed on an H100."""

import json
import runpy
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_predictions_are_within_a_tenth_of_what_was_measured():
    calibration = runpy.run_path(str(BENCHMARKS / "calibration.py"))
    lines = [json.loads(text) for text in (BENCHMARKS / "results" / "calibration.jsonl").read_text().splitlines()]
    assert [line["shape"] for line in lines] == list(calibration["SHAPES"])
    for line in lines:
        for predicted, measured in calibration["predicted_and_measured"](line):
            assert predicted == pytest.approx(measured, rel=0.1), line["shape"]
