"""Which weights an FP8 format stores in float8. Whatever a loader would read wrongly stays in bf16."""

from typing import NamedTuple

from torch import nn

from fp8cli.errors import Fp8Error
from fp8cli.export.formats import Float8Format
from fp8cli.export.source import Source
from fp8cli.planning.block_linears import block_linears
from fp8cli.planning.layers import find_layers


class Selection(NamedTuple):
    keys: set[str]  # of the weights to store in float8
    left: list[str]  # the layers that loaders must leave alone
    remarks: list[str]


def select(source: Source, name: str, format: Float8Format) -> Selection:
    model, keys = source.outline, {name: key for key, name in source.names.items()}
    blocks = block_linears(model)
    # Loaders swap plain linears alone, and look for each one's scale under its key.
    plain = [x for x in blocks if type(model.get_submodule(x.name)) is nn.Linear and f"{x.name}.weight" in keys]
    # transformers never swaps those that a model wants in high precision, and would ignore their scales.
    precise = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    plain = [x for x in plain if f"{x.name}.weight" not in source.tied and not any(part in x.name for part in precise)]
    misfits = [x for x in plain if x.in_features % format.multiple or x.out_features % format.multiple]
    # Servers join the layers that share an input, such as q, k and v, and need one format for them all.
    joined = {_parent(x.name) for x in misfits if x.sharing_input > 1}
    chosen = [x for x in plain if x not in misfits and not (x.sharing_input > 1 and _parent(x.name) in joined)]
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
    layers = find_layers(model)
    if any(layer.kind == "experts" for layer in layers):
        remarks.append("Stacked experts stay in bf16.")

    # transformers goes by the model's names, and servers by the files'.
    stored = {keys[f"{layer.name}.weight"] for layer in chosen}
    embeddings = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    in_files = [
        key.removesuffix(".weight")
        for key, shape in source.shapes.items()
        if len(shape) == 2 and key.endswith(".weight") and key not in stored and source.names[key] not in embeddings
    ]
    in_model = {layer.name for layer in layers} - {layer.name for layer in chosen}
    return Selection(stored, sorted({*in_model, *in_files}), remarks)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
