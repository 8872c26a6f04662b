"""Formats a report's figures, alike for the terminal and the HTML page."""

from collections.abc import Mapping
from typing import Any

RECIPE_HEADINGS = ("recipe", "loss change", "KL", "gradient cosine", "FLOPs in float8", "flagged layers")
LAYER_HEADINGS = ("layer", "KL", "SQNR dB", "input to 0", "weight to 0", "gradient to 0", "gradient cosine")


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def inputs_line(report: Mapping[str, Any]) -> str:
    where = report["device"] if report["device"] != "cpu" else "the CPU"
    device = f"emulated on {where}" if report["emulated"] else where
    data = "{labelled:,} labelled tokens of {source}, in {rows} rows".format(**report["data"])
    return f"{report['arch']} ({device}), on {data}. In {report['dtype']} the loss is {report['loss']:.4f}."


def recipe_row(result: Mapping[str, Any], name: str) -> tuple[str, ...]:
    is_finite = result["kl"] is not None
    return (
        name,
        figure(result["loss_change"], "+.2%"),
        f"{result['kl']:.4f} ±{figure(result['kl_error'], '.4f')}" if is_finite else "not finite",
        figure(result["gradient_cosine"], ".3f"),
        f"{result['coverage']:.0%}",
        str(sum(layer["flagged"] for layer in result["layers"])) if "layers" in result else "",
    )


def recipe_rows(report: Mapping[str, Any]) -> list[tuple[str, ...]]:
    rows = [recipe_row(result, result["recipe"]) for result in report["recipes"]]
    return [*rows, recipe_row(report["plan"], "plan within budget")] if report["plan"] else rows


def layer_name(layer: Mapping[str, Any]) -> str:
    return layer["name"] + ("" if layer["in_plan"] else " (with --head fp8)")


def layer_row(layer: Mapping[str, Any]) -> tuple[str, ...]:
    return (
        layer_name(layer),
        figure(layer["kl"], ".5f"),
        figure(layer["sqnr_db"], ".1f"),
        *(figure(share, ".2%") for share in layer["underflow"].values()),
        figure(layer["gradient_cosine"], ".3f"),
    )


def plan_lines(plan: Mapping[str, Any]) -> list[str]:
    forwards = ", ".join(f"{count} {scaling}" for scaling, count in plan["forward"].items())
    return [
        "Within a KL of {max_kl:g}, {coverage:.1%} of linear FLOPs stay in float8.".format(**plan),
        f"Forward matmuls: {forwards}. The backward matmuls are those of {plan['recipe']}.",
        "On {labelled:,} other tokens of the data, its KL is {kl:.4f} ±{kl_error:.4f}.".format(**plan["held_out"]),
    ]
