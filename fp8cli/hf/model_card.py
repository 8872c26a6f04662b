"""Writes a trained model's README.md and its loss plot, from the run's record and metrics."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import yaml

from fp8cli import limits
from fp8cli.errors import Fp8Error, printable
from fp8cli.hf.aux_files import AuxFiles
from fp8cli.hf.loss_plot import loss_plot
from fp8cli.settings import flag
from fp8cli.yaml_files import parse_yaml

CARD, PLOT, BASE_CARD = "README.md", "loss.svg", "README.base.md"

_MARK = "<!-- Written by fp8. -->"
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)\n---", re.DOTALL)
_INHERITED = ("license", "license_name", "license_link")
_PIPELINES = {"causal": "text-generation", "mlm": "fill-mask", "classification": "text-classification"}
_SETTINGS = (
    *("steps", "epochs", "seq_len", "lr", "schedule", "warmup", "optimizer", "betas", "weight_decay", "clip"),
    *("lora", "lora_alpha", "lora_dropout", "lora_targets", "add_token", "eval_fraction", "eval_every", "keep_best"),
    *("patience", "seed"),
)


def set_base_card_aside(files: AuxFiles) -> None:
    """Keep the base model's card under another name, for its attribution and its terms."""
    card = files.pop(CARD, None)
    if card is not None and not (isinstance(card, bytes) and _MARK.encode() in card):
        files.setdefault(BASE_CARD, card)


def card_files(
    record: Mapping[str, Any], metrics: Iterable[Mapping[str, Any]], files: AuxFiles, is_merged: bool = False
) -> AuxFiles:
    """Return the card and the plot. `files` are the model's others. Of a local path, only the last name is given."""
    lines, config = list(metrics), record["config"]
    base = record.get("base") or record.get("paths", {}).get("model") or config["model"]
    is_adapter = bool(config.get("lora")) and not is_merged
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "base_model": None if PurePath(base).is_absolute() else base,
        "pipeline_tag": _PIPELINES.get(record.get("task", "causal")),
        **_inherited(files.get(BASE_CARD)),
        "tags": ["fp8cli"],
    }
    what = "A LoRA adapter for" if is_adapter else "A merged LoRA fine-tune of" if is_merged else "A fine-tune of"
    summary = f"{what} {_code(_public_name(base))}, trained with `fp8 train`."
    if record.get("paths", {}).get("model", base) != base:
        summary += f" It goes on from the adapter {_code(_public_name(record['paths']['model']))}."
    summary += f" The base model's own card, with its terms, is [{BASE_CARD}]({BASE_CARD})." * (BASE_CARD in files)
    sections = [
        f"---\n{yaml.safe_dump({key: x for key, x in header.items() if x}, sort_keys=False)}---\n{_MARK}",
        f"# {_code(PurePath(config.get('push_to_hub') or config.get('output') or 'model').name or 'model')}",
        summary,
        f"## Losses\n\n{_losses(record, lines)}\n\n![The loss by step]({PLOT})",
        "Held-out figures are of the weights as training saved them, with no float8, and before any export."
        * ("eval_data" in record),
        f"## Data\n\n{_data(record)}",
        f"## Settings\n\n{_settings(record)}",
        f"## Recipe\n\n{_recipe(record)}",
    ]
    held_out = [(0, record.get("initial_eval_loss")), *((line["step"], line.get("eval_loss")) for line in lines)]
    plot = loss_plot(
        [(x["step"], x["loss"]) for x in lines], [(step, x) for step, x in held_out if isinstance(x, float)]
    )
    return {CARD: ("\n\n".join(filter(None, sections)) + "\n").encode(), PLOT: plot.encode()}


def _inherited(base_card: bytes | Path | None) -> dict[str, Any]:
    """Return the licence's entries in the front matter of the base model's card."""
    match = _FRONT_MATTER.match(base_card[: limits.LARGEST_SETTINGS]) if isinstance(base_card, bytes) else None
    try:
        header = parse_yaml(match[1], limits.LARGEST_SETTINGS) if match else {}
        return {key: header[key] for key in _INHERITED if isinstance(header.get(key), str)}
    except (yaml.YAMLError, AttributeError, Fp8Error):
        return {}


def _losses(record: Mapping[str, Any], lines: list[Mapping[str, Any]]) -> str:
    rows = [(f"Training loss at step {line['step']}", f"{line['loss']:.4f}") for line in lines[:1] + lines[1:][-1:]]
    step = record.get("saved_step", record["config"]["steps"])
    for name in ("loss", "accuracy"):
        for prefix, when in (("initial_eval", "before training"), ("eval", f"of these weights, from step {step}")):
            if (value := record.get(f"{prefix}_{name}")) is not None:
                rows.append((f"Held-out {name} {when}", f"{value:.4f}"))
    return _table(("Measure", "Value"), rows)


def _data(record: Mapping[str, Any]) -> str:
    rows = []
    for use, key in (("training", "data"), ("held out", "eval_data")):
        for source in record[key].get("sources", [record[key]]) if key in record else ():
            name = PurePath(source["path"]).name if "path" in source else "unnamed"
            counts = f"{source['records']:,}", f"{source['tokens']:,}", f"{source.get('weight', 1):g}"
            rows.append((_code(source["path"] if source.get("is_on_the_hub") else name), use, *counts))
    return _table(("Source", "Use", "Records", "Tokens an epoch", "Weight"), rows)


def _settings(record: Mapping[str, Any]) -> str:
    config = record["config"]
    values = {flag(name): config[name] for name in _SETTINGS if config.get(name) or name == "seed"}
    values |= {flag("global_batch_size"): record.get("global_batch_size")}
    own = record.get("lora_settings", {}).items()
    values |= {key: x for key, x in own if x and x != "none" and key not in ("r", "lora_alpha", "lora_dropout")}
    rows = [(_code(name), _code(" ".join(map(str, x)) if isinstance(x, list) else x)) for name, x in values.items()]
    ends = ", ".join(str(extension["after"]) for extension in record.get("extensions", ()))
    return _table(("Setting", "Value"), rows) + f"\n\nThe run was extended after step {ends}." * bool(ends)


def _recipe(record: Mapping[str, Any]) -> str:
    place = f"{record.get('world_size', 1)} x {_code(record['device'])}, with weights in {record['dtype']}"
    float8 = (
        f"{record['fp8_layers']} layers ran in float8, by the recipe {_code(record['recipe'])} for {record['arch']}"
    )
    float8 = f"{float8}{', emulated' * record['emulated']}" if record["fp8_layers"] else "No layer ran in float8"
    versions = ", ".join(f"{name} {version}" for name, version in record.get("versions", {}).items())
    return f"Trained on {place}. {float8}. Versions: {_code(versions)}."


def _public_name(model: str) -> str:
    return PurePath(model).name if PurePath(model).is_absolute() else model


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    headings = list(headings)
    lines = [headings, ["---"] * len(headings), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _code(value: object) -> str:
    """Return a code span, in which no text is markup. Its fence is longer than any run of backticks in the text."""
    text = printable(value).replace("\n", "\\n")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"
