"""An example plugin: float8 for PyTorch-Ignite's supervised trainer."""

from collections.abc import Callable
from typing import Any

from fp8cli import Plugin, PluginContext

plugin = Plugin()


@plugin.wraps("ignite.engine", "create_supervised_trainer")
def create_trainer(context: PluginContext, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    context.convert(model)
    return original(model, *args, **kwargs)
