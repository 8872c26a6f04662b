"""Copied into a run's folder as `sitecustomize`, so that every Python which the command starts runs it.

That Python may be old, or lack this package. Until it imports a plugin's target, this imports nothing.
"""

import os
import sys

FOLDER = os.path.dirname(__file__)


def mark(kind: str) -> None:
    try:
        with open(os.path.join(FOLDER, f"{kind}.{os.getpid()}"), "wb") as file:
            file.write(os.fsencode(sys.executable or "python"))
    except OSError:
        pass  # The run has ended.


def start_plugins() -> bool:
    try:
        from fp8cli.patching.activation import start_worker
    except (ImportError, SyntaxError):
        return False
    return start_worker()


class ImportTrigger:
    """An import finder that starts the plugins on the first import of one of these modules."""

    def __init__(self, names: "list[str]") -> None:
        self.names = set(names)

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self.names:
            return None
        import importlib.util

        self.names = set()
        if not start_plugins():
            mark("foreign-target")
            sys.stderr.write(f"fp8: {sys.executable!r} is in an environment without this fp8cli: no float8 here.\n")
        return importlib.util.find_spec(name)  # This now goes through the plugins' own import hook.


def join_run() -> None:
    try:
        with open(os.path.join(FOLDER, "watched"), "rb") as file:
            prefix, *names = os.fsdecode(file.read()).split("\n")
    except OSError:
        return
    # Another environment may have other plugins than the launcher knows of, so they start at once.
    if sys.prefix != prefix and start_plugins():
        return mark("started")
    mark("started" if sys.prefix == prefix else "foreign")
    sys.meta_path.insert(0, ImportTrigger(names))  # type: ignore[arg-type]


def run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which this file shadows."""
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    try:
        run_hidden_sitecustomize()
    finally:
        if os.environ.get("FP8CLI_RUN") == FOLDER:  # Otherwise a nested run owns this process.
            join_run()
