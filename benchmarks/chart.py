"""Draws docs/speed.svg from the results of `fp8 bench --json` that are kept beside this file. Needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]
# A heading, its file, then the rows: compiled bf16, the peer, and ours.
WORKLOADS = [
    ("8b-8", "8b-8", "bf16-compiled", "torchao", "fp8"),
    ("1b", "1b", "bf16-compiled", "torchao", "fp8"),
    ("qwen-1.5b", "qwen-1.5b", None, "torchao", "fp8"),
    ("8b-8,\nfloat8 head", "8b-8", "bf16-compiled", "torchao-head", "fp8-head"),
]
SERIES = {"compiled bf16": "#c4c9d0", "torchao": "#6b7684", "fp8": "#0b6bcb"}
WIDTH = 0.27


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for place, (_, file, *rows) in enumerate(WORKLOADS):
        results = json.loads((ROOT / "benchmarks" / "results" / f"{file}.json").read_text())["results"]
        times = {row["name"]: row["step_ms"] for row in results}
        for index, (row, (label, colour)) in enumerate(zip(rows, SERIES.items(), strict=True)):
            if row:
                speed, legend = times[rows[1]] / times[row], None if place else label
                bar = axes.bar(place + (index - 1) * WIDTH, speed, WIDTH, color=colour, label=legend)
                axes.bar_label(bar, fmt="%.2f", padding=2, fontsize=9)
    axes.set_xticks(range(len(WORKLOADS)), [heading for heading, *_ in WORKLOADS])
    axes.set(ylim=(0, 1.6), ylabel="Speed against torchao")
    axes.set_title("Whole training steps on one H200; higher is faster", loc="left")
    axes.legend(ncols=len(SERIES), frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
