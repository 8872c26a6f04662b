"""The plugin for axolotl. It only keeps the layers reachable: the accelerate plugin converts the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fp8cli import Plugin, PluginContext

plugin = Plugin()

# axolotl turns these on by default for LoRA. They multiply by the base weights in bf16, and never call the layers.
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")


@plugin.wraps("axolotl.loaders.patch_manager", "PatchManager.__init__")
def turn_off_lora_kernels(
    context: PluginContext, original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any
) -> None:
    original(manager, *args, **kwargs)
    enabled = [name for name in _LORA_KERNELS if manager.cfg.get(name)]
    if enabled and not manager.inference:
        manager.cfg.update(dict.fromkeys(enabled, False))
        context.note(f"Turned off {', '.join(enabled)}, which would bypass the float8 layers.")
