"""Selects the weights that an FP8 format stores in float8. Whatever a loader would misread stays in bf16."""

import math
import re
from typing import Any, NamedTuple

from torch import nn

from fp8cli.compat.hf_models import classes_replaced_for, float32_patterns
from fp8cli.errors import Fp8Error
from fp8cli.export.formats import Float8Format
from fp8cli.export.ignore_list import IgnoreList
from fp8cli.export.recast_buffers import recast_buffer
from fp8cli.export.servers import fused_part_sizes, is_never_quantized, sglang_drops_attention_scales
from fp8cli.export.source import ExportSource
from fp8cli.model.activations import Gate
from fp8cli.model.experts import projection_names
from fp8cli.model.layers import Layer, block_linears, find_layers, reached_by_text

_ONE_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight$")


class Selection(NamedTuple):
    keys: set[str]  # of the weights to store in float8
    ignored: list[str]  # the ignore list: names and patterns of the layers that loaders must leave in bf16
    remarks: list[str]


def select(source: ExportSource, name: str, format: Float8Format) -> Selection:
    """Choose the weights that the format called `name` stores in float8, and say why others stay in bf16."""
    if format.claims_scale_keys and (taken := [key for key in source.shapes if key.endswith(".scale")]):
        raise Fp8Error(f"transformers would take {taken[0]} for one of {name}'s own scales. Use fp8-dynamic.")
    if format.freezes_buffer_dtypes and (buffer := recast_buffer(source.meta_model)):
        raise Fp8Error(
            f"{type(source.meta_model).__name__} would load from {name}, but not run: it changes the dtype of its "
            f"buffer {buffer}, which compressed-tensors does not allow. Use --format fp8-block or bf16."
        )
    float8, remarks = _keys_of_linears(source, name, format)
    layers, reached = find_layers(source.meta_model), reached_by_text(source.meta_model)
    stacks = {x.name: _keys_of_experts(source, x, format, reached) for x in layers if x.kind == "experts"}
    float8 |= {layer: keys for layer, keys in stacks.items() if not isinstance(keys, str)}
    reasons = {reason for reason in stacks.values() if isinstance(reason, str)}
    remarks += [f"Stacked experts stay in bf16, as {reason}." for reason in sorted(reasons)]

    ignore, clashing = IgnoreList(source, layers, float8), []
    while found := ignore.clashes():
        clashing += found
        float8 = {layer: keys for layer, keys in float8.items() if layer not in found}
        ignore = IgnoreList(source, layers, float8)
    if not float8:
        raise Fp8Error(f"Servers cannot tell {clashing[0]} or any other layer from one in bf16. Use --format bf16.")
    if clashing:
        remarks.append(
            f"{len(clashing)} layers stay in bf16, as a server fuses each with a bf16 layer or gives both one name, "
            f"such as {clashing[0]}."
        )
    if cause := _why_transformers_fails(source, format):
        remarks.append(f"transformers will not run this export, as {cause}. For it, use --format bf16.")
    if sglang_drops_attention_scales(source.meta_model):
        remarks.append("SGLang will run this export wrongly, as it builds this model's attention in bf16. Use vLLM.")
    return Selection({key for keys in float8.values() for key in keys}, ignore.entries(format), remarks)


def _keys_of_linears(source: ExportSource, name: str, format: Float8Format) -> tuple[dict[str, list[str]], list[str]]:
    """Return the key of each linear that can be in float8, by the layer's name, and remarks on those that cannot."""
    model, keys = source.meta_model, {name: key for key, name in source.names.items()}
    blocks = [x for x in block_linears(model) if keys.get(f"{x.name}.weight", "").endswith(".weight")]
    # Loaders swap plain linears alone, and look for each one's scale under its key.
    plain = [x for x in blocks if type(model.get_submodule(x.name)) is nn.Linear]
    # transformers never swaps those that a model wants in high precision, and would ignore their scales.
    precise = float32_patterns(model, in_any_dtype=False)
    plain = [x for x in plain if f"{x.name}.weight" not in source.tied and not any(part in x.name for part in precise)]
    if not plain:
        raise Fp8Error(f"{type(model).__name__} has no plain linear layers that load from {name}. Use --format bf16.")

    remarks = []
    if mixers := [x for x in plain if is_never_quantized(model.get_submodule(_parent(x.name)))]:
        plain, cause = [x for x in plain if x not in mixers], "vLLM cannot load a Mamba-1 mixer from float8"
        if not plain:
            raise Fp8Error(f"{cause}, and {type(model).__name__} has no other linear layers. Use --format bf16.")
        remarks.append(f"{len(mixers)} layers stay in bf16, as {cause}, such as {mixers[0].name}.")

    misfits = {x.name: shape for x in plain if (shape := _misfit(model, x, format.multiple))}
    # Servers join the layers that share an input, such as q, k and v, and need one format for them all.
    joined = {_parent(x.name) for x in plain if x.name in misfits and x.sharing_input > 1}
    chosen = [x for x in plain if x.name not in misfits and not (x.sharing_input > 1 and _parent(x.name) in joined)]
    if misfits:
        first, shape = next(iter(misfits.items()))
        if not chosen:
            raise Fp8Error(
                f"{name} needs sizes that are multiples of {format.multiple}; {first} is {shape}. Use fp8-dynamic."
            )
        remarks.append(
            f"{len(plain) - len(chosen)} layers stay in bf16, as they or a layer with the same input have a size that "
            f"is no multiple of {format.multiple}, such as {first}. fp8-dynamic takes any size."
        )
    return {x.name: [keys[f"{x.name}.weight"]] for x in chosen}, remarks


def _misfit(model: nn.Module, layer: Layer, multiple: int) -> str | None:
    """Describe the layer's shape if it, or a part that servers load separately, is not a whole number of blocks."""
    shape = f"{layer.in_features} -> {layer.out_features}"
    if layer.in_features % multiple or layer.out_features % multiple:
        return shape
    parent, _, leaf = layer.name.rpartition(".")
    parts = fused_part_sizes(model.get_submodule(parent), leaf, layer.out_features)
    return next((f"{shape}, with a part of {size}" for size in parts if size % multiple), None)


def _keys_of_experts(
    source: ExportSource, layer: Layer, format: Float8Format, reached: set[nn.Module]
) -> list[str] | str:
    """Return the keys of a stack of experts' matrices, or the reason why they cannot be in float8."""
    module: Any = source.meta_model.get_submodule(layer.name)
    if layer.stack is None or not layer.name.endswith(".experts") or module not in reached:
        return "loaders do not know them"
    keys = [key for name in projection_names(module) for key in source.parts.get(f"{layer.name}.{name}", ["stacked"])]
    if not all(_ONE_EXPERT.search(key) and len(source.shapes[key]) == 2 for key in keys):
        return "the files do not hold a matrix for each expert"
    if module.has_bias or module.is_transposed or (format.replaces_experts and layer.stack.gate != Gate()):
        return "loaders would replace them by experts that compute something else"
    if any(size % format.multiple for key in keys for size in source.shapes[key]):
        return f"their sizes are no multiples of {format.multiple}"
    return keys


def _why_transformers_fails(source: ExportSource, format: Float8Format) -> str | None:
    """Return why transformers cannot load this export, if so. The files are valid, and a server may take them."""
    model, method = source.meta_model, format.describe([])["quant_method"]
    if replaced := {type(module).__name__ for module in model.modules()} & classes_replaced_for(method):
        return f"it expects {min(replaced)} in another layout"
    own = model.state_dict()
    for name, (key, *_) in source.parts.items():
        if name in own and key.endswith(".weight") and math.prod(source.shapes[key]) > own[name].numel():
            return f"it cannot split {key} in a quantized model"
    if method == "compressed-tensors" and any(x in "weight_scale" for x in float32_patterns(model, True)):
        return "it loads this model's scales in float32"
    return None


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
