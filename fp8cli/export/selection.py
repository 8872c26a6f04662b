"""Which weights an FP8 format stores in float8. Whatever a loader would read wrongly stays in bf16."""

import math
import re
from typing import Any, NamedTuple

from torch import nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from fp8cli.errors import Fp8Error
from fp8cli.export.formats import Float8Format
from fp8cli.export.source import Source
from fp8cli.float8.experts.gate import has_swiglu
from fp8cli.planning.block_linears import block_linears, reached_by_text
from fp8cli.planning.experts import projection_names
from fp8cli.planning.layers import Layer, find_layers

_ONE_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight$")


class Selection(NamedTuple):
    keys: set[str]  # of the weights to store in float8
    left: list[str]  # the layers that loaders must leave alone
    remarks: list[str]


def select(source: Source, name: str, format: Float8Format) -> Selection:
    model, keys = source.outline, {name: key for key, name in source.names.items()}
    if format.claims_scale_keys and (taken := [key for key in source.shapes if key.endswith(".scale")]):
        raise Fp8Error(f"transformers would take {taken[0]} for one of {name}'s own scales. Use fp8-dynamic.")
    blocks = [x for x in block_linears(model) if keys.get(f"{x.name}.weight", "").endswith(".weight")]
    # Loaders swap plain linears alone, and look for each one's scale under its key.
    plain = [x for x in blocks if type(model.get_submodule(x.name)) is nn.Linear]
    # transformers never swaps those that a model wants in high precision, and would ignore their scales.
    precise = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    plain = [x for x in plain if f"{x.name}.weight" not in source.tied and not any(part in x.name for part in precise)]
    misfits = [x for x in plain if x.in_features % format.multiple or x.out_features % format.multiple]
    # Servers join the layers that share an input, such as q, k and v, and need one format for them all.
    joined = {_parent(x.name) for x in misfits if x.sharing_input > 1}
    chosen = [x for x in plain if x not in misfits and not (x.sharing_input > 1 and _parent(x.name) in joined)]
    layers, reached = find_layers(model), reached_by_text(model)
    stacks = {x.name: _keys_of_experts(source, x, format, reached) for x in layers if x.kind == "experts"}
    if not chosen:
        if plain:
            shape = f"{misfits[0].name} is {misfits[0].in_features} -> {misfits[0].out_features}"
            raise Fp8Error(f"{name} needs sizes that are multiples of {format.multiple}; {shape}. Use fp8-dynamic.")
        raise Fp8Error(f"{type(model).__name__} has no plain linear layers that load from {name}. Use --format bf16.")

    remarks = []
    if len(chosen) < len(plain):
        remarks.append(
            f"{len(plain) - len(chosen)} layers stay in bf16, as they or a layer with the same input have a size that "
            f"is no multiple of {format.multiple}, such as {misfits[0].name}. fp8-dynamic takes any size."
        )
    reasons = {reason for reason in stacks.values() if isinstance(reason, str)}
    remarks += [f"Stacked experts stay in bf16, as {reason}." for reason in sorted(reasons)]
    if cause := _why_transformers_fails(source, format):
        remarks.append(f"transformers will not run this export, as {cause}. For it, use --format bf16.")
    experts = {layer: own for layer, own in stacks.items() if not isinstance(own, str)}

    # transformers goes by the model's names, and servers by the files'.
    stored = {keys[f"{layer.name}.weight"] for layer in chosen}.union(*experts.values())
    embeddings = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    in_files = [
        key.removesuffix(".weight")
        for key, shape in source.shapes.items()
        if len(shape) == 2 and key.endswith(".weight") and key not in stored and source.names[key] not in embeddings
    ]
    in_model = {layer.name for layer in layers} - {layer.name for layer in chosen} - set(experts)
    return Selection(stored, sorted({*in_model, *in_files}), remarks)


def _keys_of_experts(source: Source, layer: Layer, format: Float8Format, reached: set[nn.Module]) -> list[str] | str:
    """Those of their matrices, or why they cannot be in float8."""
    module: Any = source.outline.get_submodule(layer.name)
    if layer.stack is None or not layer.name.endswith(".experts") or module not in reached:
        return "loaders do not know them"
    keys = [key for name in projection_names(module) for key in source.parts.get(f"{layer.name}.{name}", ["stacked"])]
    if not all(_ONE_EXPERT.search(key) and len(source.shapes[key]) == 2 for key in keys):
        return "the files do not hold a matrix for each expert"
    if module.has_bias or module.is_transposed or (format.replaces_experts and not has_swiglu(module)):
        return "loaders would replace them by experts that compute something else"
    if any(size % format.multiple for key in keys for size in source.shapes[key]):
        return f"their sizes are no multiples of {format.multiple}"
    return keys


def _why_transformers_fails(source: Source, format: Float8Format) -> str | None:
    """The files are right, and a server may take them."""
    model, method = source.outline, format.describe([])["quant_method"]
    replaced: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION
    for name in {type(module).__name__ for module in model.modules()} & replaced.keys():
        if method in replaced[name]["quantization_methods"]:
            return f"it expects {name} in another layout"
    own = model.state_dict()
    for name, (key, *_) in source.parts.items():
        if name in own and key.endswith(".weight") and math.prod(source.shapes[key]) > own[name].numel():
            return f"it cannot split {key} in a quantized model"
    if method == "compressed-tensors" and any(x in "weight_scale" for x in model._keep_in_fp32_modules_strict or ()):
        return "it loads this model's scales in float32"
    return None


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
