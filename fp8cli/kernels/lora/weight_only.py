"""A GEMM of a few high-precision rows by a float8 weight, for generation on a LoRA base that is stored in float8.

Generation is bound by the host's launches and by reading the weights. Scaled-mm would add the launches of a cast.
"""

import torch


def linear(
    x: torch.Tensor,  # [..., I]
    weight: torch.Tensor,  # float8 [O, I], or [E, O, I] with `experts`
    scale: torch.Tensor,  # float32 []
    bias: torch.Tensor | None,  # [O], or [E, O] with `experts`
    experts: torch.Tensor | None = None,  # the expert of each row of x [rows, I]
) -> torch.Tensor:
    """Return `F.linear` with the dequantized weight, as [..., O] in the dtype of x. It has no gradient."""
    if experts is None:
        out = x.float() @ weight.float().t()
    else:
        out = x.new_empty((len(x), weight.shape[1]), dtype=torch.float32)
        for expert in experts.unique():
            out[experts == expert] = (x[experts == expert].float() @ weight[expert].float().t()).float()
        bias = None if bias is None else bias[experts]
    return (out * scale if bias is None else out * scale + bias).to(x.dtype)
