"""`fp8 bench`: times training steps and prints the comparison."""

from typing import Annotated, Any

import typer

from fp8cli.bench.workloads import CONTENDERS, PRESETS, peer_package
from fp8cli.commands.options import Json, given, with_flags
from fp8cli.commands.output import show, show_json, show_table
from fp8cli.errors import Fp8Error
from fp8cli.settings import options_of, subset, without
from fp8cli.training.config import PLANNING_OPTIONS, StepConfig


@with_flags(PLANNING_OPTIONS, options_of(StepConfig, bench=True))
def bench(
    model: Annotated[
        str, typer.Argument(help=f"A Hub id, a folder, or a shape: {', '.join(PRESETS)}.", metavar="MODEL")
    ],
    steps: Annotated[int, typer.Option(min=1, help="Steps to time, after three to warm up.")] = 10,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Time just these. Repeatable: {', '.join(CONTENDERS)}.", metavar="NAME")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Time whole training steps beside bf16 and torchao, with random weights."""
    from fp8cli.bench.compare import compare

    flags = given(flags)
    report = compare(model, without(flags, *PLANNING_OPTIONS), subset(flags, PLANNING_OPTIONS), steps, only or ())
    if as_json:
        show_json(report)
    else:
        _show_report(report)
    # A peer's failure is only reported. The command fails if the default fp8 step does, or if nothing was timed.
    failed = [row for row in report["results"] if "error" in row]
    if failed and (failed[-1]["name"] == "fp8" or len(failed) == len(report["results"])):
        is_memory = "out of GPU memory" in failed[-1]["error"]
        remedy = "Lower --batch-size, or add --activation-checkpointing" if is_memory else "Add --debug for more"
        raise Fp8Error(f"{failed[-1]['name']} could not be timed: {failed[-1]['error']}. {remedy}.")


def _show_report(report: dict[str, Any]) -> None:
    shape = "{grad_accum} x {batch_size} x {seq_len} tokens a step, median of {steps}".format(**report)
    shape += f", LoRA rank {report['lora']}" if report["lora"] else ""
    show(f"{report['model']} on {report['device']}: {shape}", "bold")
    show(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    if report["emulated"]:
        show(f"Float8 is emulated here: these times say nothing about {report['arch']}.", "bold yellow")
    timed = [row for row in report["results"] if "error" not in row]
    if timed:
        baseline = next((row for row in timed if row["name"] == "bf16-compiled"), timed[0])
        headings = ("", "ms a step", "tokens/s", f"vs {baseline['name']}", "peak GiB", "warm-up s", "float8 layers")
        rows = [
            (
                row["name"],
                f"{row['step_ms']:.1f}",
                f"{row['tokens_per_second']:,}",
                f"{baseline['step_ms'] / row['step_ms']:.2f}x",
                "-" if row["peak_memory_gib"] is None else f"{row['peak_memory_gib']:.1f}",
                f"{row['warmup_seconds']:.1f}",
                row["fp8_layers"],
            )
            for row in timed
        ]
        show()
        show_table(headings, rows, numeric=headings[1:])
    for row in report["results"]:
        if "error" in row:
            show(f"{row['name']} failed: {row['error']}")

    milliseconds = {row["name"]: row["step_ms"] for row in timed}
    peers = [name for name in CONTENDERS if peer_package(name)]
    pairs = [("fp8", other) for other in (*peers, "fp8-bf16")]
    pairs += [("fp8", "fp8-bf16-experts"), ("fp8-head", "torchao-head"), ("fp8-recompute-mlp", "torchao")]
    pairs += [("fp8-rowwise", "torchao-rowwise"), ("fp8-eager", "bf16-eager")]
    for ours, other in pairs:
        if ours in milliseconds and other in milliseconds:
            note = " (float8's own share of the gain)" if other == "fp8-bf16" else ""
            show(f"{ours} is {milliseconds[other] / milliseconds[ours]:.2f}x as fast as {other}{note}")
