"""The options that only `fp8 check` has. Imports no torch."""

# ruff: noqa: RUF009 - `option` returns a dataclass field.

import os
from dataclasses import dataclass
from pathlib import Path

from fp8cli.errors import Fp8Error, UsageError
from fp8cli.settings import flag, option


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
