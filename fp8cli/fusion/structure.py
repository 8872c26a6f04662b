"""The parts of a block that can be fused, found by their names. `formula` checks what the block does with them."""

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
WIDEST = 65536  # a kernel holds a whole row

_PATHS = [tuple(name.split(".")) for name in (*LINEARS, *NORMS)]


class Parts(NamedTuple):
    attention: Any
    projections: list[Any]  # as the block calls them, in the order of LINEARS
    linears: list[Any]  # the same, inside any adapter
    norms: list[Any]  # in the order of NORMS; the last two may be None

    @property
    def groups(self) -> list[list[Any]]:
        return grouped(self.linears)


class CallConvention(NamedTuple):
    """How a block calls what lies outside it. That differs by model, and by release of transformers."""

    attention_arguments: dict[str, Any]  # beyond the usual ones, such as a window
    cache_name: str
    tells_cache: bool  # its keywords


CACHE_NAMES = ("cache", "past_key_values")


def grouped(seven: list[Any]) -> list[list[Any]]:
    """Those that become one product each."""
    return [seven[:3], seven[3:4], seven[4:6], seven[6:]]


def parts_of(block: nn.Module) -> Parts | None:
    """Quick enough for every call: a framework may swap modules at any time."""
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


def has_the_structure(block: nn.Module) -> bool:
    parts = parts_of(block)
    if parts is None or not all(isinstance(linear, nn.Linear) for linear in parts.linears):
        return False
    norms = [norm for norm in parts.norms if norm is not None]
    if len(norms) == 3 or not all(map(is_norm, norms)) or len(set(map(epsilon_of, norms[2:]))) > 1:
        return False
    known = {module for owner in (*parts.projections, *norms) for module in owner.modules()}
    if any(module._parameters or module._buffers for module in block.modules() if module not in known):
        return False
    size = getattr(parts.attention, "head_dim", None)
    widths = [width for linear in parts.linears for width in (linear.in_features, linear.out_features)]
    query, key, value = (linear.out_features for linear in parts.linears[:3])
    return (
        type(size) is int
        and size % 2 == query % size == key % size == 0
        and key == value
        and all(0 < width <= WIDEST and width % MULTIPLE == 0 for width in widths)
        and all(len({linear.bias is None for linear in group}) == 1 for group in parts.groups)
    )
