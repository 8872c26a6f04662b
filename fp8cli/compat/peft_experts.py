"""peft's adapters on stacked experts. Covers peft 0.21 to 0.22.

peft nests one ParamWrapper around the experts for each stack. It holds A as [(E, rank), I] and B as [O, (rank, E)], and
adds their product to the stack before each call, where float8 would round it away and a gradient costs a whole GEMM.
"""

import functools
from typing import Any

import torch
from torch import nn


def _peft_class(module: nn.Module) -> type:
    """Return the class that a module had before `pass_factors`."""
    return vars(type(module)).get("peft_class", type(module))


def is_param_wrapper(module: nn.Module) -> bool:
    cls = _peft_class(module)
    return (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def expert_factors(a: torch.Tensor, b: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return views of peft's matrices: A [E, rank, I], and B transposed, [E, rank, O]."""
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 1, 0)


def _forward(self: Any, x: torch.Tensor, *args: Any, adapters: Any = None, **kwargs: Any) -> torch.Tensor:
    """Call the experts with this stack's factors added to `adapters`. Several active adapters join along the rank."""
    if self.disable_adapters and self.merged:
        self.unmerge()
    factors = []
    for name in () if self.disable_adapters or self.merged else self.active_adapters:
        if name in self.lora_A:
            a, b = expert_factors(self.lora_A[name].weight, self.lora_B[name].weight, self.num_experts)
            factors.append((a, b * self.scaling[name]))
    if factors:
        joined = factors[0] if len(factors) == 1 else tuple(torch.cat(x, 1) for x in zip(*factors, strict=True))
        adapters = {**(adapters or {}), self.parameter_name: joined}
    return self.base_layer(x, *args, adapters=adapters, **kwargs)


@functools.cache
def _passing_class(cls: type) -> type:
    def reduce(self: Any, _protocol: Any) -> Any:
        return _new_wrapper, (cls,), self.__getstate__()

    return type(cls.__name__, (cls,), {"peft_class": cls, "forward": _forward, "__reduce_ex__": reduce})


def _new_wrapper(cls: type) -> Any:
    return object.__new__(_passing_class(cls))


def pass_factors(wrapper: nn.Module, passes: bool) -> None:
    """Make a wrapper hand its factors to the experts as the keyword `adapters`, or restore peft's own forward."""
    cls = _peft_class(wrapper)
    wrapper.__class__ = _passing_class(cls) if passes else cls
