"""`fp8 run`: runs another training command with the plugins active."""

import os
from typing import Annotated, Any

import typer

from fp8cli.commands.options import PLANNING_AND_WORKLOAD, given, with_flags
from fp8cli.commands.output import is_debugging, tell
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.settings import subset
from fp8cli.training.config import TRAIN_OPTIONS

Words = Annotated[list[str] | None, typer.Argument(help="The command, after --.", metavar="-- COMMAND...")]
Plugins = Annotated[list[str] | None, typer.Option(help="Use only this plugin. Repeatable.", metavar="NAME")]


@with_flags(PLANNING_AND_WORKLOAD, subset(TRAIN_OPTIONS, ["lora_base"]))
def run(command: Words = None, plugin: Plugins = None, **flags: Any) -> None:
    """Run someone else's training command with float8 turned on, and report what ran."""
    from fp8cli.patching.activation import checked_options, open_run
    from fp8cli.patching.discovery import chosen_plugins
    from fp8cli.patching.process import run_command
    from fp8cli.patching.report import read_report
    from fp8cli.patching.shared_folder import Settings

    if not command:
        raise UsageError("Give the command to run, as in: fp8 run -- python train.py")
    if os.name != "posix":
        raise Fp8Error("fp8 run needs POSIX signals. Use WSL, or call fp8cli.patch() at the top of the script.")
    names = plugin or []
    folder = open_run(Settings(checked_options(given(flags)), names, is_debugging()), chosen_plugins(names))
    try:
        environment = dict(os.environ)
        folder.add_to(environment)
        code = run_command(command, environment)
        report = read_report(folder)
    finally:
        folder.remove()
    for line in report.lines:
        tell(line if line.startswith(" ") else f"fp8: {line}")
    if code:
        if report.error:  # Repeat it, since a launcher buries it under tracebacks.
            tell(f"Error: {report.error}", "red")
        raise typer.Exit(code)
    if report.fault:
        raise Fp8Error(report.fault)
    if report.error:
        tell(f"fp8: The command continued after this error. {report.error}", "yellow")
