"""The plugin for code that calls torchao's float8 itself, such as torchtitan and torchtune's `enable_fp8_training`.

Plain tensorwise in one process gets fp8cli's layer. Another recipe keeps torchao's, and so does a distributed job,
whose all-gather and tensor parallelism need that class. Their GEMMs are padded.

torchtitan 0.4 no longer calls torchao's float8. This plugin covers it all the same, with fp8cli's layer.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import fp8cli
from fp8cli import Plugin, PluginContext

if TYPE_CHECKING:
    import torch
    from torch import nn

plugin = Plugin()

ModuleFilter = Callable[["nn.Module", str], bool]

MULTIPLE = 16
# The script has chosen its layers. Only the user's flags narrow that.
_AS_ASKED: dict[str, Any] = {"layers": "all", "misfit": "pad", "head": "fp8"}


@plugin.wraps("torchao.float8.float8_linear_utils", "convert_to_float8_training")
def convert_to_float8_training(
    context: PluginContext,
    original: Callable[..., Any],
    module: nn.Module,
    *,
    module_filter_fn: ModuleFilter | None = None,
    config: Any = None,
    **kwargs: Any,
) -> nn.Module:
    from torch import nn

    leave = refused_layers(module, module_filter_fn)
    linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    if all(layer in leave for layer in linears):
        context.note(f"The script's filter lets no layer of {type(module).__name__} through.")
        return module
    is_ordinary = all(type(layer) is nn.Linear or isinstance(layer, fp8cli.Float8Layer) for layer in linears)
    if is_plain_tensorwise(config) and is_ordinary and not _is_distributed() and not kwargs:
        # As in torchao, a second call adds to the first.
        leave = {layer: reason for layer, reason in leave.items() if not isinstance(layer, fp8cli.Float8Layer)}
        fp8cli.revert(module)
        context.convert(module, leave=leave, recipe="tensorwise", **_AS_ASKED, emulate=_emulates(config))
        return module
    chosen = _select(context, module, config, leave)
    return original(module, module_filter_fn=lambda layer, _: layer in chosen, config=config, **kwargs)


@plugin.wraps("torchao.float8.float8_ops", "addmm_float8_unwrapped")
def scaled_gemm(
    context: PluginContext,
    original: Callable[..., Any],
    a_data: torch.Tensor,
    a_scale: torch.Tensor,
    b_data: torch.Tensor,
    b_scale: torch.Tensor,
    output_dtype: torch.dtype,
    output_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> torch.Tensor:
    """Multiply a [M, K] by b [K, N], with K and N padded by zeros. Rowwise scales are [M, 1] and [1, N]."""
    import torch.nn.functional as F

    inner, columns = b_data.shape
    extra_inner, extra_columns = -inner % MULTIPLE, -columns % MULTIPLE
    a_data, b_data = _padded(a_data, 0, extra_inner), _padded(b_data.t(), extra_columns, extra_inner).t()
    if extra_columns:
        b_scale = F.pad(b_scale, (0, extra_columns), value=1.0) if b_scale.ndim == 2 else b_scale
        bias = None if bias is None else F.pad(bias, (0, extra_columns))
    out = original(a_data, context.witness(a_scale), b_data, b_scale, output_dtype, output_scale, bias, **kwargs)
    return out[:, :columns].contiguous() if extra_columns else out


@plugin.wraps("torchao.float8.float8_linear", "Float8Linear.forward")
def forward(_context: PluginContext, original: Callable[..., Any], layer: Any, input: torch.Tensor) -> torch.Tensor:
    if input.numel():
        return original(layer, input)
    # An empty input has no amax. One token of zeros has one, and adds nothing to any gradient.
    import torch

    token = torch.cat([input.reshape(0, layer.in_features), input.new_zeros(1, layer.in_features)])
    return original(layer, token)[:0].reshape(*input.shape[:-1], layer.out_features)


@plugin.wraps("torchtitan.components.quantization.float8", "Float8LinearConverter.__init__", optional=True)
def build_torchtitans_converter(
    _context: PluginContext, original: Callable[..., Any], converter: Any, *args: Any, **kwargs: Any
) -> None:
    """Make the layers that the converter builds pad their token count."""
    original(converter, *args, **kwargs)
    if config := getattr(converter, "torchao_config", None):
        converter.torchao_config = dataclasses.replace(config, pad_inner_dim=True)


@plugin.wraps("torchtitan.components.quantization.float8", "Float8LinearConverter.convert", optional=True)
def convert_torchtitan(context: PluginContext, original: Callable[..., Any], converter: Any, model: Any) -> Any:
    """Plan for a stand-in model of meta linears, since torchtitan converts a tree of configs and not of modules."""
    from torch import nn

    if isinstance(model, nn.Module) or not converter.enabled:  # before 0.3 it calls convert_to_float8_training
        return original(converter, model)
    from torchtitan.models.common.linear import Linear

    meta_model, layers, leave = type(type(model).__qualname__.partition(".")[0], (nn.Module,), {})(), {}, {}
    for name, config, *_ in model.traverse(Linear.Config):
        layers[name] = _add(meta_model, name, nn.Linear(config.in_features, config.out_features, device="meta"))
        # Its filter drops sizes that are no multiple of 16, so it is shown the padded ones.
        sizes = {side: -(-getattr(config, side) // MULTIPLE) * MULTIPLE for side in ("in_features", "out_features")}
        if not converter.filter_fn(dataclasses.replace(config, **sizes), name):
            leave[layers[name]] = "left out by torchtitan's filter"
    chosen = _select(context, meta_model, converter.torchao_config, leave)
    own_filter, converter.filter_fn = converter.filter_fn, lambda _, name: layers[name] in chosen
    try:
        return original(converter, model)
    finally:
        converter.filter_fn = own_filter


@plugin.wraps("torchtitan.training_engine", "TrainingEngine.initialize", optional=True)
def initialize_torchtitan(context: PluginContext, original: Callable[..., Any], engine: Any, **kwargs: Any) -> None:
    """Convert torchtitan 0.4's model once it is built and sharded, since pipeline stages are copies of the original."""
    if engine.has_quantization:
        raise fp8cli.Fp8Error(
            "This config uses torchtitan's own MXFP8 or NVFP4 layers, whose GEMMs fp8 run cannot observe. "
            "Remove that converter from the config, or start the command without fp8 run."
        )
    original(engine, **kwargs)
    from fp8cli_plugins.torchtitan_linear import convert

    for part in engine.model_parts:
        convert(context, part, engine.config.training.num_tokens_per_microbatch_per_dp_rank)


def refused_layers(model: nn.Module, module_filter: ModuleFilter | None) -> dict[nn.Module, str]:
    """Return the modules that torchao would not convert, with reasons. Its filters see only `nn.Linear`."""
    from torch import nn

    refused = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear):
            if not any(True for _ in module.children()):
                refused[module] = "torchao converts only nn.Linear"
        elif module_filter and not module_filter(module, name):
            refused[module] = "left out by the script's filter"
    return refused


def is_plain_tensorwise(config: Any) -> bool:
    return _recipe(config) == "tensorwise"


def _recipe(config: Any) -> str:
    from torchao.float8.config import Float8LinearConfig, Float8LinearRecipeName

    def arithmetic(config: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(config).items() if name.startswith(("cast_", "gemm_", "round_"))}

    asked = arithmetic(config or Float8LinearConfig())
    names = (name.value for name in Float8LinearRecipeName)
    return next((name for name in names if arithmetic(Float8LinearConfig.from_recipe_name(name)) == asked), "custom")


def _emulates(config: Any) -> bool:
    return config is not None and config.emulate


def _select(context: PluginContext, model: nn.Module, config: Any, leave: dict[nn.Module, str]) -> set[nn.Module]:
    if _emulates(config):
        context.note("The script sets emulate=True, so torchao multiplies in float32.")
    return context.select(model, f"torchao's {_recipe(config)}", leave=leave, **_AS_ASKED, emulate=_emulates(config))


def _is_distributed() -> bool:
    import torch.distributed as distributed

    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _padded(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Return a row-major copy of the matrix, with this many rows and columns of zeros added."""
    import torch
    import torch.nn.functional as F

    if rows or columns:
        matrix = F.pad(matrix.view(torch.uint8), (0, columns, 0, rows)).view(matrix.dtype)
    # A single row counts as contiguous whatever its stride, which the flat view resets.
    return matrix.contiguous().view(-1).view(matrix.shape)


def _add(root: nn.Module, name: str, layer: nn.Module) -> nn.Module:
    from torch import nn

    *path, leaf = name.split(".")
    for part in path:
        if part not in dict(root.named_children()):
            root.add_module(part, nn.Module())
        root = root.get_submodule(part)
    root.add_module(leaf, layer)
    return layer
