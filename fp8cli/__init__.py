"""Float8 training for Hugging Face models. The names in `__all__` are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

from fp8cli.errors import Fp8Error

if TYPE_CHECKING:
    from fp8cli.api import Float8Layer, Plan, convert, load, plan, revert, token_scores
    from fp8cli.patching.activation import Patches, patch
    from fp8cli.patching.plugin import Plugin, PluginContext

__version__ = "0.1.0"
__all__ = [
    "Float8Layer",
    "Fp8Error",
    "Patches",
    "Plan",
    "Plugin",
    "PluginContext",
    "convert",
    "load",
    "patch",
    "plan",
    "revert",
    "token_scores",
]

# The modules of the public names that need no torch. The other names are in `api`.
_MODULES = {
    "Patches": "patching.activation",
    "patch": "patching.activation",
    "Plugin": "patching.plugin",
    "PluginContext": "patching.plugin",
}


def __getattr__(name: str) -> Any:
    # Names are imported on first use, so that importing the package does not import torch.
    if name in __all__:
        return getattr(importlib.import_module(f"fp8cli.{_MODULES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'fp8cli' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
