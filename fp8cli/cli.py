"""The `fp8` command, and the one place where errors become messages. Imports no torch."""

import atexit
import functools
import gc
import logging
import os
import sys
from typing import Annotated, Any

import typer

from fp8cli import __version__
from fp8cli.commands import bench, check, convert, doctor, export, inspect, plugins, run, train
from fp8cli.commands.options import CheckingCommand, Command, with_flags
from fp8cli.commands.output import LogHandler, show, tell
from fp8cli.errors import UsageError, exit_code, explanation
from fp8cli.patching.shared_folder import SharedFolder
from fp8cli.settings import OptionSpec

_DEBUG_HELP = "Show tracebacks, and what libraries log."

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_global_flags = {"debug": False}


def _print_version(wanted: bool) -> None:
    if wanted:
        show(f"fp8 {__version__}")
        raise typer.Exit


@app.callback()
def _fp8(
    debug: Annotated[bool, typer.Option("--debug", help=_DEBUG_HELP)] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Inspect, convert and train Hugging Face models in float8."""
    _global_flags["debug"] = debug


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _set_up_logging(debug: bool) -> None:
    logger = logging.getLogger("fp8cli")
    logger.handlers, logger.propagate = [LogHandler()], False
    logger.setLevel(logging.DEBUG if debug else logging.INFO)


def _set_up_libraries(debug: bool, trust_remote_code: bool) -> None:
    if not trust_remote_code:
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Some models download and run kernels unasked.
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        # transformers imports torchao wherever it is installed, and that import alone logs warnings.
        for name in ("torchao", "torch.utils._pytree"):
            logging.getLogger(name).addFilter(_is_error)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _with_error_boundary(command: Command) -> Command:
    """Wrap a command so that it takes --debug, sets up logging, and turns errors into messages and exit codes."""

    @with_flags({"debug": OptionSpec(_DEBUG_HELP, name="debug", type=bool, negatable=False)})
    @functools.wraps(command)
    def guarded(debug: bool | None, **arguments: Any) -> None:
        debug = debug or _global_flags["debug"]
        _set_up_logging(debug)
        if command is not run.run:  # The user's command must get an unchanged environment.
            _set_up_libraries(debug, bool(arguments.get("trust_remote_code")))
        try:
            if command in (train.train, bench.bench, check.check) and SharedFolder.inherited():
                raise UsageError("This command applies its own plan. Start it outside fp8 run and fp8cli.patch.")
            command(**arguments)
        except (BrokenPipeError, typer.Exit):
            raise  # typer exits quietly after a broken pipe, as into `head`.
        except Exception as error:
            if debug:
                raise
            tell(f"Error: {explanation(error)}", "red")
            raise typer.Exit(exit_code(error)) from error

    return guarded


for _module in (inspect, check, convert, train, export, bench, doctor, plugins):
    _command = getattr(_module, _module.__name__.rpartition(".")[2])  # Each module has a function of its own name.
    app.command(cls=CheckingCommand)(_with_error_boundary(_command))
# In `fp8 run`, flags after the first word of the user's command belong to that command, even without the --.
app.command(cls=CheckingCommand, context_settings={"allow_interspersed_args": False})(_with_error_boundary(run.run))


def main() -> None:
    atexit.register(gc.freeze)  # The final garbage collection would spend a second on torch and transformers.
    if sys.stdout:  # It is None when closed. stderr already escapes what it cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="fp8")
