"""The settings of `fp8 check` that are its own. Imports no torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from fp8cli.errors import Fp8Error, UsageError
from fp8cli.settings import flag, require_at_least


@dataclass(frozen=True)
class CheckConfig:
    sample_tokens: int | None = None
    max_kl: float | None = None
    save_plan: Path | None = None
    html: Path | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        require_at_least(self, 1, "sample_tokens")
        require_at_least(self, 0, "max_kl")
        if self.save_plan and self.max_kl is None:
            raise UsageError("--save-plan needs a budget. Add --max-kl, as in --max-kl 0.01.")
        if self.save_plan and self.html and self.save_plan.resolve() == self.html.resolve():
            raise UsageError("--save-plan and --html name the same file. Change one.")
        for name in ("save_plan", "html"):
            if path := getattr(self, name):
                self._require_writable(flag(name), path)

    def _require_writable(self, flag: str, path: Path) -> None:
        """Now, and not after minutes of measuring."""
        if path.is_dir():
            raise UsageError(f"{flag} {path} is a folder. Name a file.")
        if path.exists() and not self.overwrite:
            raise Fp8Error(f"{path} exists. Name another file, or add --overwrite.")
        nearest = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
        if not os.access(nearest, os.W_OK) or not (nearest.is_dir() or path.exists()):
            raise Fp8Error(f"Cannot write {path}. Name another place with {flag}.")
