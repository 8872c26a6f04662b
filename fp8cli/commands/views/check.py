"""Prints the result of `fp8 check`: the recipes side by side, their worst layers, and the plan within the budget."""

import shlex
from collections.abc import Mapping
from typing import Any

from fp8cli.accuracy import formatting
from fp8cli.commands.options import as_argument
from fp8cli.commands.output import show, show_table
from fp8cli.planner.choose import WORTHWHILE

_WORST, _MOST_FLAGGED = 5, 20


def show_check(report: Mapping[str, Any]) -> None:
    show(report["model"], "bold")
    show(formatting.inputs_line(report))
    for result in report["recipes"]:
        show()
        _show_layers(result)
    show()
    show_table(formatting.RECIPE_HEADINGS, formatting.recipe_rows(report), numeric=formatting.RECIPE_HEADINGS[1:])
    if plan := report["plan"]:
        show()
        for line in formatting.plan_lines(plan):
            show(line)
        speed = f"Its speed on {report['card']} is estimated at {plan['predicted_speedup']:.2f}x compiled bf16"
        gain = plan["predicted_float8_gain"]
        speed += f", and float8's own gain at {gain:.2f}x"
        show(*((f"{speed}.",) if gain >= WORTHWHILE else (f"{speed}: it will not pay.", "yellow")))
        if "file" in plan:
            model, data = as_argument(report["model"]), report["data"]["source"]
            words = ["fp8", "train", model, "--data", data, "--plan", plan["file"]]
            show(f"Next      {shlex.join(words)}")
        else:
            show("To keep it, add --save-plan FILE.")


def _show_layers(result: Mapping[str, Any]) -> None:
    if result["note"]:
        show(f"{result['recipe']}: {result['note']}", "bold")
        return
    flagged = [layer for layer in result["layers"] if layer["flagged"]][:_MOST_FLAGGED]
    worst = result["layers"][: max(_WORST, len(flagged))]
    show(f"{result['recipe']}: the worst {len(worst)} of {len(result['layers'])} layers", "bold")
    show_table(formatting.LAYER_HEADINGS, map(formatting.layer_row, worst), numeric=formatting.LAYER_HEADINGS[1:])
    for layer in flagged:
        show(f"Flagged   {formatting.layer_name(layer)} under {result['recipe']}: {layer['reason']}.", "yellow")
