"""Finds the submodules of a Llama-like block by name. `formula` checks what the block computes with them."""

from typing import Any, NamedTuple

from torch import nn

from fp8cli.hardware.archs import MULTIPLE

LINEARS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)
NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
MAX_WIDTH = 65536  # A fused kernel holds a whole row at once.

_PATHS = [tuple(name.split(".")) for name in (*LINEARS, *NORMS)]


class Parts(NamedTuple):
    """The submodules of one block."""

    attention: Any
    projections: list[Any]  # the modules that the block calls, in the order of LINEARS
    linears: list[Any]  # the same modules, unwrapped from any peft layer
    norms: list[Any]  # in the order of NORMS; the last two may be None

    @property
    def groups(self) -> list[list[Any]]:
        return grouped(self.linears)


class CallConvention(NamedTuple):
    """The way that a block calls its attention function and KV cache, which varies by model and by transformers."""

    attention_arguments: dict[str, Any]  # extra keywords, such as a sliding window
    cache_name: str  # the keyword under which the block takes its KV cache
    passes_cache_kwargs: bool  # whether `cache.update` gets the block's keywords


Manner = CallConvention  # Pickles of fused models from earlier releases name the class this way.

CACHE_NAMES = ("cache", "past_key_values")


def grouped(items: list[Any]) -> list[list[Any]]:
    """Split seven items, in the order of LINEARS, into the four fused GEMMs: qkv, o, gate and up, down."""
    return [items[:3], items[3:4], items[4:6], items[6:]]


def parts_of(block: nn.Module) -> Parts | None:
    """Return the block's parts, or None if one is missing. It runs per call, as frameworks may swap modules."""
    found: list[Any] = []
    for path in _PATHS:
        module: Any = block
        for name in path:
            module = None if module is None else module._modules.get(name)
        found.append(module)
    if None in found[: len(LINEARS) + 2]:
        return None
    projections = found[: len(LINEARS)]
    linears = [projection._modules.get("base_layer", projection) for projection in projections]
    return Parts(block._modules["self_attn"], projections, linears, found[len(LINEARS) :])


def epsilon_of(norm: nn.Module) -> Any:
    return vars(norm).get("variance_epsilon", vars(norm).get("eps"))


def is_norm(module: nn.Module) -> bool:
    shapes = [(name, parameter.ndim) for name, parameter in module.named_parameters()]
    return shapes == [("weight", 1)] and type(epsilon_of(module)) is float


def is_llama_like(block: nn.Module) -> bool:
    """Return whether the block has only Llama's submodules, with sizes that the fused kernels accept."""
    parts = parts_of(block)
    if parts is None or not all(isinstance(linear, nn.Linear) for linear in parts.linears):
        return False
    norms = [norm for norm in parts.norms if norm is not None]
    if len(norms) == 3 or not all(map(is_norm, norms)) or len(set(map(epsilon_of, norms[2:]))) > 1:
        return False
    known = {module for owner in (*parts.projections, *norms) for module in owner.modules()}
    if any(module._parameters or module._buffers for module in block.modules() if module not in known):
        return False
    head_dim = getattr(parts.attention, "head_dim", None)
    widths = [width for linear in parts.linears for width in (linear.in_features, linear.out_features)]
    query, key, value = (linear.out_features for linear in parts.linears[:3])
    return (
        type(head_dim) is int
        and head_dim % 2 == query % head_dim == key % head_dim == 0
        and key == value
        and all(0 < width <= MAX_WIDTH and width % MULTIPLE == 0 for width in widths)
        and all(len({linear.bias is None for linear in group}) == 1 for group in parts.groups)
    )
