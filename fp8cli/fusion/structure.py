"""Describes the modules that fused units stand in for: linears, and norms, which are recognised by running them."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8cli.compat.fsdp import unwrapped_class
from fp8cli.float8.frozen_linear import Float8StoredLinear
from fp8cli.float8.linear import Float8Layer, Float8Linear, has_own_lora
from fp8cli.kernels.fused.normalizing import Norm, apply_norm
from fp8cli.model.blocks import blocks_of

MAX_WIDTH = 65536  # A fused kernel holds a whole row at once.
_TOLERANCE = 2e-5

Modules = Mapping[str, Any]  # a block's submodules, by their names within it


class LinearInfo(NamedTuple):
    name: str
    in_features: int
    out_features: int
    has_bias: bool


class NormInfo(NamedTuple):
    name: str
    width: int
    eps: float
    offset: float
    is_centered: bool
    parameters: tuple[str, ...]  # the names of its weight and its bias, if it has them

    def of(self, modules: Modules) -> Norm:
        """Return the norm with the parameters that its module holds now."""
        own = modules[self.name]._parameters
        return Norm(own.get(_weight_name(self.parameters)), own.get("bias"), self.eps, self.offset, self.is_centered)


def _weight_name(parameters: Iterable[str]) -> str:
    """Return the name of a norm's weight, which some libraries call `scale`."""
    return next((name for name in parameters if name != "bias"), "weight")


class CallConvention(NamedTuple):
    """Unused, but the pickles of models that earlier releases fused hold one."""

    attention_arguments: Any
    cache_name: Any
    passes_cache_kwargs: Any


Manner = CallConvention  # The oldest pickles name it this way.


def base_linear(module: nn.Module) -> Any:
    """Return the linear that a module is, or that it wraps as peft's layers do, or else None."""
    base = module._modules.get("base_layer", module)
    return base if isinstance(base, nn.Linear) or has_own_lora(base) else None


def is_known_linear(layer: Any) -> bool:
    """Return whether a unit can stand in for a converted layer. A plugin's may compute more than a linear does."""
    return isinstance(layer, Float8Linear | Float8StoredLinear) or (
        isinstance(layer, Float8Layer) and has_own_lora(layer)
    )


def inner_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model's blocks, from inside any wrappers that checkpoint or compile them."""
    for block in blocks_of(model):
        while inner := block._modules.get("_checkpoint_wrapped_module", block._modules.get("_orig_mod")):
            block = inner
        yield block


def agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether two float32 tensors are equal but for rounding."""
    return actual.shape == expected.shape and bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def describe_norm(name: str, module: nn.Module, width: int) -> NormInfo | None:
    """Return the kind of norm that a module computes over `width` features, or None if it is no norm that we know."""
    parameters = {key: value.shape for key, value in module._parameters.items() if value is not None}
    is_bare = not (module._modules or module._buffers) and len(parameters.keys() - {"bias"}) <= 1
    if not is_bare or set(parameters.values()) - {(width,)} or not 1 < width <= MAX_WIDTH:
        return None
    cls: Any = unwrapped_class(module)
    settings = tuple(
        (key, value) for key, value in vars(module).items() if isinstance(value, float | int | str | tuple)
    )
    kind = _norm_kind(cls, cls.forward, settings, tuple(parameters), width)
    return kind and NormInfo(name, width, *kind, tuple(parameters))


@functools.lru_cache(maxsize=256)
def _norm_kind(
    cls: type[nn.Module], _forward: Any, settings: Any, parameters: tuple[str, ...], width: int
) -> tuple[float, float, bool] | None:
    """Return (eps, offset, is_centered), by running a copy with random parameters on small, usual and huge rows."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

    module = object.__new__(cls)
    nn.Module.__init__(module)
    vars(module).update(settings, training=True)
    for name in (_weight_name(parameters), "bias"):
        module.register_parameter(name, nn.Parameter(1 + random(width) / 4) if name in parameters else None)
    weight, bias = module._parameters.values()
    tiny, dy = (random(1, 2, width) + 1) * 1e-4, random(1, 2, width)

    def results(function: Any, x: torch.Tensor) -> list[torch.Tensor]:
        out = function(x.requires_grad_().clone())
        return [out, *torch.autograd.grad(out, [x, *module.parameters()], dy)]

    try:
        with torch.enable_grad():
            observed = (module(tiny.clone()) - module(torch.zeros_like(tiny))).detach()
            for offset, is_centered in itertools.product((0.0, 1.0) if weight is not None else (0.0,), (False, True)):
                # Where the values are far smaller than its root, the output shrinks by the square root of eps.
                shrinking = (
                    apply_norm(tiny, Norm(weight, None, 0.0, offset, is_centered)).norm() / observed.norm()
                ) ** 2
                variance = tiny.var(-1, correction=0).mean() if is_centered else tiny.square().mean()
                estimate = ((shrinking - 1) * variance).item()
                known = [value for _, value in settings if isinstance(value, float) and 0 < value < 0.1]
                for eps in (*known, float(f"{estimate:.1e}")):
                    formula = functools.partial(apply_norm, norm=Norm(weight, bias, eps, offset, is_centered))
                    rows = (tiny * size for size in (1.0, 1e4, 1e7))
                    pairs = (zip(results(module, x), results(formula, x), strict=True) for x in rows)
                    if eps > 0 and all(agree(*pair) for pair in itertools.chain.from_iterable(pairs)):
                        return eps, offset, is_centered
    except Exception:  # Any module without children is tried, and some take other inputs.
        return None
    return None
