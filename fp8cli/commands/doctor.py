"""`fp8 doctor`: prints the machine, its packages and any known problems."""

import contextlib
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fp8cli.commands.options import Json, with_flags
from fp8cli.commands.output import show, show_json
from fp8cli.settings import subset
from fp8cli.training.config import PLANNING_OPTIONS


@with_flags(subset(PLANNING_OPTIONS, ["arch", "emulate"]))
def doctor(as_json: Json = False, **flags: Any) -> None:
    """Show this machine and its packages, try each recipe on it, and list known problems. For bug reports too."""
    from fp8cli.doctor.examine import examine

    with contextlib.redirect_stdout(sys.stderr):  # Some packages print when imported.
        report = examine(flags["arch"] or "auto", bool(flags["emulate"]))
    show_json(report) if as_json else _show_report(report)


def _show_report(report: Mapping[str, Any]) -> None:
    gpus = Counter("{name} ({arch}, {memory_gib} GiB)".format(**gpu) for gpu in report["gpus"])
    devices = ", ".join(f"{count} x {gpu}" for gpu, count in gpus.items()) or "the CPU; torch sees no GPU"
    show(f"System    {report['system']}")
    show(f"Device    {devices}" + (f", driver {report['driver']}" if report["driver"] else ""))
    for index, (name, version) in enumerate(report["versions"].items()):
        show(f"{'' if index else 'Versions':<10}{name} {version}")
    if report["recipes"]:
        show(f"Recipes   on {report['arch']}{', emulated' * report['emulated']}; auto takes {report['auto']}")
    for recipe in report["recipes"]:
        show("          {recipe:<18}{status}: {detail}".format(**recipe), "red" if recipe["status"] == "fails" else "")
    if report["grouped"]:
        show("Experts   grouped matmul    {status}: {detail}".format(**report["grouped"]))
    for problem in report["problems"]:
        show(f"Problem   {problem['problem']}", "yellow")
        show(f"    Fix   {problem['fix']}")
    if not report["problems"]:
        show("Problems  none known")
