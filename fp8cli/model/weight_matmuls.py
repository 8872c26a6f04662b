"""Intercepts the matmuls by some stacked weights, while a model's own code runs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

# This takes the arguments of `F.linear`: x [..., I], one expert's matrix [O, I], and a bias [O] or None.
LinearFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]

_MATMULS = {getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("matmul", "mm", "bmm")}
_MATMULS.add(torch.Tensor.__matmul__)


class WeightMatmuls(TorchFunctionMode):
    """Hands `linear` each matmul whose second operand is a view of one of `weights`. All else runs as it is."""

    def __init__(self, weights: Iterable[torch.Tensor], linear: LinearFunction) -> None:
        super().__init__()
        self._storages, self._linear = [weight.untyped_storage() for weight in weights], linear

    def is_weight(self, value: Any) -> bool:
        is_dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
        return is_dense and any(value.untyped_storage() is storage for storage in self._storages)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (function is F.linear or function in _MATMULS) and len(args) > 1 and self.is_weight(args[1]):
            x, weight, *rest = args
            if function is F.linear and weight.ndim == 2:
                return self._linear(x, weight, rest[0] if rest else kwargs.get("bias"))
            if not (rest or kwargs) and weight.ndim == 2:  # [..., I] @ [I, O]
                return self._linear(x, weight.mT, None)
            if not (rest or kwargs) and x.ndim == weight.ndim == 3 and len(x) == len(weight):  # [E, T, I] @ [E, I, O]
                # The backward of `unbind` is one stack. Indexing would allocate a whole gradient for each expert.
                pairs = zip(x.unbind(), weight.unbind(), strict=True)
                return torch.stack([self._linear(rows, matrix.mT, None) for rows, matrix in pairs])
        return self.run_other(function, args, kwargs)

    def run_other(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)
