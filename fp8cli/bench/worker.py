"""Starts a contender's process. Imports no transformers, as unsloth must be imported before it."""

import importlib
import logging
import os


def load_libraries(contender: str) -> None:
    """Import what the contender needs, and silence it: the parent has already logged planning's warnings."""
    os.dup2(2, 1)  # The parent's stdout is for results.
    if contender == "unsloth":
        importlib.import_module("unsloth")
    importlib.import_module("fp8cli.bench.measure")
    importlib.import_module("transformers").logging.set_verbosity_error()
    logging.getLogger("fp8cli").setLevel(logging.ERROR)
