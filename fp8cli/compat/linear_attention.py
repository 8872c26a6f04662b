"""How transformers calls linear attention, and flash-linear-attention's autotuners.

Covers transformers 5.17 to 5.27, and flash-linear-attention 0.6.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

# The functions that a modeling file with a gated delta rule defines, and that its layers call by name.
DELTA_RULE, CONVOLUTION = "torch_chunk_gated_delta_rule", "causal_conv1d_fn"


def delta_rule_namespace(module: nn.Module) -> dict[str, Any] | None:
    """Return the globals of the module's `forward` if it calls the gated delta rule, or else None."""
    forward = inspect.unwrap(type(module).forward)
    namespace = getattr(forward, "__globals__", {})
    calls_it = DELTA_RULE in namespace and CONVOLUTION in namespace and DELTA_RULE in forward.__code__.co_names
    return namespace if calls_it else None


def delta_rule_namespaces(model: nn.Module) -> list[dict[str, Any]]:
    """Return the globals of each modeling file whose layers in this model call the gated delta rule, once each."""
    by_class = {type(module): module for module in model.modules()}
    return list({id(found): found for found in map(delta_rule_namespace, by_class.values()) if found}.values())


def reference_of(function: Any) -> Callable[..., Any]:
    """Return the plain-torch function inside transformers' wrappers, which may call a GPU package even on a CPU."""
    if isinstance(function, nn.Module):  # The `kernels` package makes it a module, whose forward closes over it.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


@functools.cache
def fla_delta_rule() -> Callable[..., Any]:
    """Import flash-linear-attention's chunked delta rule, with one config for each kernel.

    Its autotuners would otherwise compile over a hundred configs, which takes minutes.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from triton.runtime import Autotuner, KernelInterface

    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if name.startswith("fla.") else ():
            while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
                kernel = getattr(kernel, "fn", None)
            if isinstance(kernel, Autotuner):
                kernel.prune_configs = functools.partial(_one_config, kernel)
    return chunk_gated_delta_rule


def _one_config(tuner: Any, arguments: dict[str, Any]) -> list[Any]:
    """Choose among the configs that the library allows on this GPU: 4 warps and blocks of 64, or the nearest."""

    def distance(config: Any) -> tuple[int, ...]:
        blocks = sum(abs(size - 64) for size in config.kwargs.values() if isinstance(size, int))
        return abs(config.num_warps - 4), blocks, abs(config.num_stages - 2)

    return [min(type(tuner).prune_configs(tuner, arguments), key=distance)]
