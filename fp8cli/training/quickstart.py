"""The quick start, which `fp8 train` runs when it is given no model and no config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SAMPLE = Path(__file__).parent / "sample"


def quick_start_defaults(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the quick start's options, sized for two CPU cores. Compiling would take longer than the run."""
    defaults = {"model": MODEL, "layers": "all", "steps": 10, "seq_len": 128, "batch_size": 2, "lr": 1e-4}
    defaults |= {"compile": False, "processes": flags.get("num_machines", 1)}
    sample = {"data": _SAMPLE / "train.jsonl", "eval_data": _SAMPLE / "eval.jsonl"}
    return defaults if flags.get("data") else defaults | sample
