"""Float8 for the linears of torchtitan 0.4, which no longer uses torchao's float8. Imports torchtitan."""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torchtitan.models.common.linear import GroupedLinear, Linear

from fp8cli import Float8Layer, PluginContext

# These classes leave their GEMM to `Linear._linear`. Others, such as the async-TP layers, run a GEMM of their own.
_ORDINARY = {"Linear", "ColumnParallelLinear", "RowParallelLinear", "InvariantRowParallelLinear", "SoftCappedLinear"}
_LORA_MODULE = "torchtitan.models.common.lora"


class Float8TitanLinear(Float8Layer, Linear):
    """Replaces only the local GEMM, so the layer's `forward` keeps its activation checkpointing region."""

    plain_class = Linear

    def _linear(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        # A stacked weight is [n, out, in]. `float8_product` reads these attributes, so 2D views shadow the parameters.
        self.__dict__.update(weight=weight.flatten(0, -2), bias=None if bias is None else bias.flatten())
        try:
            return self.float8_product(input)
        finally:
            del self.__dict__["weight"], self.__dict__["bias"]


def convert(context: PluginContext, model: nn.Module, tokens: int) -> None:
    """Convert a model or a pipeline stage, which may already be sharded."""
    linears = [layer for layer in model.modules() if isinstance(layer, Linear)]
    # FSDP gives a layer a subclass of its own, so the base classes are included.
    classes = {_float8_class(cls) for layer in linears for cls in type(layer).__mro__ if _is_ordinary(cls)}
    experts = (module for module in model.modules() if isinstance(module, GroupedLinear))
    leave = dict.fromkeys(experts, "torchtitan's stacked experts stay in bf16")
    with contextlib.ExitStack() as stack:
        for layer in linears:
            stack.enter_context(_as_plain_linear(layer))
        context.convert(model, head=getattr(model, "lm_head", None), leave=leave, classes=classes, tokens=tokens)


def _is_ordinary(cls: type) -> bool:
    linears = [base for base in cls.__mro__ if issubclass(base, Linear)]
    adds_lora = any(base.__module__ == _LORA_MODULE for base in cls.__bases__)
    return bool(linears) and all(base.__name__ in _ORDINARY for base in linears[1 if adds_lora else 0 :])


@functools.cache
def _float8_class(cls: type) -> type[Float8Layer]:
    if cls is Linear:
        return Float8TitanLinear
    # With `cls` first, a LoRA layer adds its adapter's term to the float8 product.
    return type(f"Float8{cls.__name__}", (cls, Float8TitanLinear), {"plain_class": cls})


@contextlib.contextmanager
def _as_plain_linear(layer: Linear) -> Iterator[None]:
    """Show the planner, for a while, the GEMM that this rank runs in the layer."""
    attributes = vars(layer)
    saved = {name: attributes[name] for name in ("in_features", "out_features")}
    # The planner skips a layer whose forward was replaced, but torchtitan's sharding wrapper still ends in `_linear`.
    if getattr(layer.forward, "__name__", None) == "forward_with_redistribution":
        saved["forward"] = attributes.pop("forward")
    weight, shape = layer.weight, list(layer.weight.shape)
    if isinstance(weight, DTensor):
        # FSDP gathers its own shards for the GEMM, which gets a plain tensor. Only tensor parallelism makes it smaller.
        mesh = weight.device_mesh
        for axis, size, placement in zip(mesh.mesh_dim_names or (), mesh.shape, weight.placements, strict=True):
            if axis == "tp" and isinstance(placement, Shard):
                shape[placement.dim] //= size
        attributes["weight"] = torch.empty(shape, dtype=weight.dtype, device="meta", requires_grad=weight.requires_grad)
    attributes.update(in_features=shape[-1], out_features=math.prod(shape[:-1]))
    try:
        yield
    finally:
        attributes.pop("weight", None)
        attributes.update(saved)
