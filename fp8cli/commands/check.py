"""`fp8 check`: measures what float8 costs a model in accuracy, and writes the plan and page that were asked for."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8cli.commands.options import PLANNING_AND_WORKLOAD, Json, Model, given, with_flags, with_help
from fp8cli.commands.output import show_json
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.settings import flag, option, options_of, read_settings, subset
from fp8cli.training.config import TRAIN_OPTIONS, TrainConfig

_FROM_TRAINING = options_of(TrainConfig, check=True) | with_help(
    TRAIN_OPTIONS,
    "Data",
    seq_len="Tokens per row. Default: 256 on a CPU, 1024 on a GPU, or the model's limit.",
    batch_size="Rows per batch.",
    seed="Chooses the rows.",
)


@dataclass(frozen=True)
class CheckConfig:
    sample_tokens: int | None = option(
        None, "Tokens to measure on. Default: 1024 on a CPU, 16384 on a GPU.", ge=1, le=2**30, panel="Data"
    )
    max_kl: float | None = option(
        None, "Find the fastest plan whose KL from the unconverted model is at most this.", ge=0, metavar="NATS"
    )
    save_plan: Path | None = option(None, "Write that plan, for --plan.")
    html: Path | None = option(None, "Write a page with a heat map of the layers.")
    overwrite: bool = option(False, "Replace those files.", negatable=False)

    def __post_init__(self) -> None:
        if self.save_plan and self.max_kl is None:
            raise UsageError("--save-plan needs a budget. Add --max-kl, as in --max-kl 0.01.")
        if self.save_plan and self.html and self.save_plan.resolve() == self.html.resolve():
            raise UsageError("--save-plan and --html name the same file. Change one.")
        for name in ("save_plan", "html"):
            if path := getattr(self, name):
                self._require_writable(flag(name), path)

    def _require_writable(self, flag: str, path: Path) -> None:
        """Check that an output file can be written, before minutes are spent measuring."""
        if path.is_dir():
            raise UsageError(f"{flag} {path} is a folder. Name a file.")
        if path.exists() and not self.overwrite:
            raise Fp8Error(f"{path} exists. Name another file, or add --overwrite.")
        nearest = next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())
        if not os.access(nearest, os.W_OK) or not (nearest.is_dir() or path.exists()):
            raise Fp8Error(f"Cannot write {path}. Name another path with {flag}.")


@with_flags(options_of(CheckConfig), _FROM_TRAINING, PLANNING_AND_WORKLOAD)
def check(model: Model, as_json: Json = False, **flags: Any) -> None:
    """Measure what each recipe costs this model in accuracy, on your data, layer by layer."""
    flags = given(flags)
    if "data" not in flags:
        raise UsageError("No data is given. Add --data with a file, a folder or a Hub dataset.")
    own = CheckConfig(**read_settings(CheckConfig, subset(flags, options_of(CheckConfig))))
    config = TrainConfig(**read_settings(TrainConfig, subset(flags, _FROM_TRAINING) | {"model": model}))

    from fp8cli.accuracy import check as checking
    from fp8cli.accuracy.page import render_page
    from fp8cli.commands.views.check import show_check
    from fp8cli.hf.folder.disk import require_unlocked

    folders = [path.parent for path in (own.save_plan, own.html) if path]
    for folder in folders:
        require_unlocked(folder)
    report, plan = checking.check(config, subset(flags, PLANNING_AND_WORKLOAD), own.sample_tokens, own.max_kl)
    try:
        for folder in folders:
            require_unlocked(folder)  # Check again, as measuring takes minutes.
            folder.mkdir(parents=True, exist_ok=True)
        if plan and own.save_plan:
            plan.save(own.save_plan)
            report["plan"]["file"] = str(own.save_plan)
        if own.html:
            own.html.write_text(render_page(report), encoding="utf-8")
    finally:  # Show the measurements even if the disk is full.
        show_json(report) if as_json else show_check(report)
