"""Renders a report as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jinja2

from fp8cli.accuracy import formatting
from fp8cli.errors import printable
from fp8cli.model.names import split_index

# The ends of each colour scale. They are fixed, so that pages and recipes can be compared.
KL_RANGE, SQNR_RANGE, UNDERFLOW_RANGE = (1e-6, 1e-1), (40.0, 15.0), (1e-4, 1.0)


class Cell(NamedTuple):
    kl: float  # each from 0, the best, to 1
    sqnr: float
    underflow: float
    flagged: bool
    title: str


def render_page(report: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fp8cli.accuracy", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    ranges = {"kl": KL_RANGE, "sqnr": SQNR_RANGE, "underflow": UNDERFLOW_RANGE}
    return environment.get_template("page.html").render(
        report=report, wording=formatting, heat_map=heat_map, ranges=ranges, map=map
    )


def heat_map(layers: Iterable[Mapping[str, Any]]) -> tuple[list[int], dict[str, dict[int | None, Cell]]]:
    """Return the block numbers, and a row of cells for each name that blocks repeat or that is in no block."""
    rows: dict[str, dict[int | None, Cell]] = {}
    for layer in layers:
        pattern, block = split_index(formatting.layer_name(layer))
        rows.setdefault(pattern, {})[block] = _cell(layer)
    blocks = sorted({block for cells in rows.values() for block in cells if block is not None})
    return blocks, dict(sorted(rows.items(), key=lambda row: (None in row[1], row[0])))


def _shown(value: object) -> object:
    """Escape control characters, except in a macro's result, which is escaped already."""
    return value if hasattr(value, "__html__") else printable(value)


def _cell(layer: Mapping[str, Any]) -> Cell:
    name, *figures = formatting.layer_row(layer)
    lines = [f"{heading}: {text}" for heading, text in zip(formatting.LAYER_HEADINGS[1:], figures, strict=True)]
    underflow = max(share or 0.0 for share in layer["underflow"].values())
    is_broken = layer["flagged"] and layer["forward"] and layer["kl"] is None
    return Cell(
        1.0 if is_broken else _heat(math.log(layer["kl"] or KL_RANGE[0]), *map(math.log, KL_RANGE)),
        1.0 if is_broken else _heat(SQNR_RANGE[0] if layer["sqnr_db"] is None else layer["sqnr_db"], *SQNR_RANGE),
        _heat(math.log(underflow or UNDERFLOW_RANGE[0]), *map(math.log, UNDERFLOW_RANGE)),
        layer["flagged"],
        "\n".join([name, *lines, *filter(None, [layer["reason"]])]),
    )


def _heat(value: float, best: float, worst: float) -> float:
    return round(min(max((value - best) / (worst - best), 0.0), 1.0), 2)
