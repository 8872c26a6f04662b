"""The fused block: a mixin for a decoder block's class, which falls back to that class's forward when it must."""

import functools
import logging
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fp8cli.compat.fsdp import set_unwrapped_class, unwrapped_class
from fp8cli.float8.operands import require_arch
from fp8cli.float8.spec import Spec, is_emulated
from fp8cli.fusion.gathering import CannotFuseError, gather, require, require_fusable, require_plain
from fp8cli.fusion.halves import AfterAttention, BeforeAttention
from fp8cli.fusion.projection import BlockCall, Projection, kernels
from fp8cli.fusion.structure import CACHE_NAMES, CallConvention, Parts, epsilon_of, grouped, parts_of
from fp8cli.kernels.dispatch import uses_triton
from fp8cli.kernels.fused.rotary import Heads, Rotation

log = logging.getLogger(__name__)


class Fusion(NamedTuple):
    """The settings of one fused block. Pickles rebuild it by position, so the fields must keep their order."""

    spec: Spec
    convention: CallConvention
    recomputes_mlp: bool
    classes: tuple[type, ...]  # the submodules' classes when the block was fused


class _Inputs(NamedTuple):
    call: BlockCall
    parts: Parts
    rotation: Rotation
    layers: list[Projection]


class FusedBlock(nn.Module):
    """The base class of every fused block. It is never constructed: `fuse_block` sets `__class__` on a block."""

    plain_class: ClassVar[type[nn.Module]]
    float8_fusion: Fusion
    ran_fused = False

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, FusedBlock):  # The block was reverted, but a wrapper still holds this method.
            return type(self).forward(self, hidden_states, *args, **kwargs)
        # Under torch.compile, run the unfused layers and let the compiler fuse them.
        inputs = None if torch.compiler.is_compiling() else self._fused_inputs(hidden_states, args, kwargs)
        if inputs is None:
            return super().forward(hidden_states, *args, **kwargs)
        vars(self)["ran_fused"] = True
        return _run(inputs, self.float8_fusion.convention, hidden_states, **kwargs)

    @torch.compiler.disable
    def _fused_inputs(self, x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Inputs | None:
        if not x.numel() or x.is_meta:
            return None
        try:
            cache_name = self.float8_fusion.convention.cache_name
            is_known_call = not args and not any(name in kwargs for name in CACHE_NAMES if name != cache_name)
            require(is_known_call and kwargs.get("position_embeddings"), "it is called in an unknown way")
            return _inputs(self, x, *kwargs["position_embeddings"])
        except CannotFuseError as reason:
            _say_once(type(self).__name__, str(reason))
            return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_block, (self.plain_class,), self.__getstate__()


@functools.cache
def _fused_class(cls: type) -> type:
    # Keep the class's name, because frameworks find blocks by it.
    return type(cls.__name__, (FusedBlock, cls), {"plain_class": cls, "__module__": __name__})


def _new_block(cls: type) -> Any:
    return object.__new__(_fused_class(cls))


def fuse_block(block: nn.Module, spec: Spec, convention: CallConvention, recomputes_mlp: bool) -> None:
    vars(block)["float8_fusion"] = Fusion(spec, convention, recomputes_mlp, _classes(block, parts_of(block)))
    set_unwrapped_class(block, _fused_class(unwrapped_class(block)))


def unfuse_block(block: FusedBlock) -> None:
    del block.float8_fusion
    vars(block).pop("ran_fused", None)
    set_unwrapped_class(block, block.plain_class)


@functools.cache
def _say_once(name: str, reason: str) -> None:
    log.warning("A %s runs its float8 layers one by one, which is slower than fused: %s.", name, reason)


def _classes(block: Any, parts: Parts | None) -> tuple[type, ...]:
    if parts is None:
        return ()
    mlp = block._modules["mlp"]
    return tuple(map(type, (parts.attention, mlp, mlp._modules.get("act_fn"), *parts.norms)))


def _inputs(block: FusedBlock, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> _Inputs:
    """Collect the arguments of a fused call on x [B, S, H], or raise CannotFuseError."""
    parts, fusion, device = parts_of(block), block.float8_fusion, x.device.type
    if parts is None or _classes(block, parts) != fusion.classes:
        raise CannotFuseError("its modules have been replaced")
    require_fusable(block, parts)
    attention, spec = parts.attention, fusion.spec
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    require({dtype, x.dtype} <= {torch.bfloat16, torch.float32}, "it runs in neither bfloat16 nor float32")
    is_usual = x.ndim == 3 and type(x) is torch.Tensor and x.shape[2] == parts.linears[0].in_features
    shapes = [(rows, x.shape[1], attention.head_dim) for rows in (1, x.shape[0])] if is_usual else []
    require(cos.shape == sin.shape in shapes and not (cos.requires_grad or sin.requires_grad), "its input is unusual")
    norm_weights = [None if norm is None else norm.weight for norm in parts.norms]
    rotation = Rotation(cos.flatten(0, 1).contiguous(), sin.flatten(0, 1).contiguous(), *norm_weights[2:])
    require_plain([*norm_weights[:2], *rotation], x)
    require(parts.norms[0].weight.dtype in (x.dtype, dtype) or dtype != x.dtype, "its norms have another dtype")
    layers = [gather(*group, spec, x, dtype) for group in zip(grouped(parts.projections), parts.groups, strict=True)]

    emulated = is_emulated(x, spec)
    if not emulated:
        require_arch(x, spec.arch)
    input_eps, mlp_eps, head_eps = (0.0 if norm is None else epsilon_of(norm) for norm in parts.norms[:3])
    queries, keys = (linear.out_features // attention.head_dim for linear in parts.linears[:2])
    heads = Heads(queries, keys, attention.head_dim, head_eps)
    observed = [linear._parameters["weight"] for linear in parts.linears]
    in_triton = uses_triton(x) and not emulated
    call = BlockCall(spec, kernels(in_triton), dtype, (input_eps, mlp_eps), heads, fusion.recomputes_mlp, observed)
    return _Inputs(call, parts, rotation, layers)


def _run(
    inputs: _Inputs,
    convention: CallConvention,
    hidden_states: torch.Tensor,
    position_embeddings: Any,
    attention_mask: Any = None,
    **kwargs: Any,
) -> torch.Tensor:
    (call, parts, rotation, layers), rows = inputs, hidden_states.shape[:2]
    attention, x = parts.attention, hidden_states.flatten(0, 1).contiguous()
    with torch.cuda.device_of(x):
        x, *heads = BeforeAttention.apply(call, x, parts.norms[0].weight, *rotation, *layers[0])
        query, key, value = (part.view(*rows, *part.shape[1:]).transpose(1, 2) for part in heads)  # [B, heads, S, D]
        if (cache := kwargs.pop(convention.cache_name, None)) is not None:
            cache_kwargs = {"kwargs": kwargs} if convention.passes_cache_kwargs else {}
            key, value = cache.update(key, value, attention.layer_idx, **cache_kwargs)
        attended, _ = ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation](
            *(attention, query, key, value, attention_mask),
            dropout=attention.attention_dropout if attention.training else 0.0,
            scaling=attention.scaling,
            **convention.attention_arguments,
            **kwargs,
        )
        attended = attended.reshape(len(x), -1).to(call.dtype).contiguous()
        out = AfterAttention.apply(call, attended, x, parts.norms[1].weight, *layers[1], *layers[2], *layers[3])
    return out.view(hidden_states.shape)
