"""The plugin for Lightning's Trainer and Fabric, under each name that they can be installed as."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fp8cli import Plugin, PluginContext
from fp8cli_plugins.trained import is_frozen

if TYPE_CHECKING:
    from torch import nn

plugin = Plugin()


# This runs after a callback's `setup`, which would miss a model that is built in `setup` or `configure_model`.
@plugin.wraps("pytorch_lightning.trainer.call", "_call_configure_model")
@plugin.wraps("lightning.pytorch.trainer.call", "_call_configure_model")
def configure_model(context: PluginContext, original: Callable[..., Any], trainer: Any) -> None:
    original(trainer)
    if trainer.state.fn == "fit":
        module = trainer.lightning_module
        _convert(context, trainer.strategy, module, compile=bool(module._compiler_ctx) or None)


@plugin.wraps("lightning_fabric.fabric", "Fabric.setup_module")
@plugin.wraps("lightning_fabric.fabric", "Fabric.setup")
@plugin.wraps("lightning.fabric.fabric", "Fabric.setup_module")
@plugin.wraps("lightning.fabric.fabric", "Fabric.setup")
def set_up(
    context: PluginContext, original: Callable[..., Any], fabric: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    # The user's own function may split the layers or convert them; any other strategy may flatten their weights.
    comes_last = hasattr(fabric.strategy, "_parallelize_fn")
    if not comes_last:
        _convert(context, fabric.strategy, module)
    result = original(fabric, module, *args, **kwargs)
    if comes_last:
        _convert(context, fabric.strategy, module)
    return result


def _convert(context: PluginContext, strategy: Any, module: nn.Module, **defaults: Any) -> None:
    if not is_frozen(module):
        # A LightningModule holds whole models, such as a teacher or a fixed encoder.
        children = module.children() if hasattr(module, "training_step") else ()
        frozen = [child for child in children if is_frozen(child) and any(True for _ in child.children())]
        will_shard = any(cls.__name__ in ("FSDPStrategy", "DeepSpeedStrategy") for cls in type(strategy).__mro__)
        context.convert(
            module, leave=dict.fromkeys(frozen, "part of a frozen model"), will_shard=will_shard, **defaults
        )
