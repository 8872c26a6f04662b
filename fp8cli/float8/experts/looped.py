"""Float8 for stacked experts outside transformers' registry: their own `forward` runs, with its matmuls replaced.

Each expert's matrix then acts as the weight of a float8 linear, with scales of its own.
"""

from typing import Any

import torch

from fp8cli.compat.fsdp import is_fsdp_managed, is_shard
from fp8cli.compat.modules import children_of
from fp8cli.errors import Fp8Error
from fp8cli.float8.derived import DerivedLayer
from fp8cli.float8.linear import float8_linear
from fp8cli.float8.linear_gemms import describe_call
from fp8cli.float8.observers import notify_observers
from fp8cli.model.experts import weights_of
from fp8cli.model.weight_matmuls import WeightMatmuls


class Float8LoopedExperts(DerivedLayer):
    """The mixin for experts that `describe_own_experts` has described."""

    # The compiler cannot tell which storage a tensor views, and would unroll the loop over the experts.
    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if "parametrizations" in children_of(self):
            raise Fp8Error(
                "An adapter is added into these float8 experts' weights, where float8 would round it away. "
                "Add adapters before converting the model, or --exclude the experts."
            )
        weights = weights_of(self)
        if any(map(is_shard, weights)):
            raise Fp8Error("These float8 experts were split over GPUs, which they cannot run under. --exclude them.")
        # Sharded and frozen experts are cast again in the backward pass: saved copies would add half the model's size.
        recasts = is_fsdp_managed(self) or not weights[0].requires_grad

        def linear(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            is_transposed = not matrix.is_contiguous()  # The casts read the matrix in the order that it is stored in.
            matrix = matrix.mT if is_transposed else matrix
            if x.numel() and any(describe_call(x, matrix, self.float8, is_transposed).formats(0)):
                notify_observers(weights[0], x)  # The casts report one expert's matrix, which the proof does not know.
            return float8_linear(x, matrix, bias, self.float8, None, is_transposed, recasts)

        with WeightMatmuls(weights, linear):
            return super().forward(*args, **kwargs)
