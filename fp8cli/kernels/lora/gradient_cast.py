"""Reference cast of a GEMM's output gradient dy [T, O], which also backpropagates dy through the adapters' B [O, R].

All three results come from one read of dy, in high precision.
"""

from collections.abc import Sequence

import torch

from fp8cli.kernels.cast.stacked import Gradient, cast_gradients


def cast(
    parts: Sequence[torch.Tensor],
    amaxes: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    hidden: torch.Tensor,
    lora_b: torch.Tensor,
) -> Gradient:
    """Cast dy's parts as `cast_gradients` does. `hidden` [T, R] is B's input."""
    return with_lora_gradients(cast_gradients(parts, amaxes, dtype, False, True), hidden, lora_b)._replace(plain=None)


def with_lora_gradients(dy: Gradient, hidden: torch.Tensor, lora_b: torch.Tensor) -> Gradient:
    """Fill in `dy.lora` from `dy.plain`, by two ordinary GEMMs."""
    assert dy.plain is not None
    plain = dy.plain.to(hidden.dtype)
    return dy._replace(lora=(plain @ lora_b, plain.t() @ hidden))
