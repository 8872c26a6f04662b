"""Reference attention sinks: a learned logit for each of H heads, which joins the softmax and has no value.

A sink only adds a term to the softmax's denominator, so it can follow any kernel that returns the log-sum-exp. With the
output and the log-sum-exp corrected for it, that kernel's own backward pass gives the right gradients too.
`lse` is float32 [T, H], with any strides, in units of `unit`: 1 for the natural logarithm, or log2(e) for base 2.
"""

import torch


def add_sinks(out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor, unit: float) -> None:
    """Correct the output [T, H, D] and its `lse` in place."""
    with_sinks = torch.logaddexp(lse / unit, sinks.float())
    out.mul_((lse / unit - with_sinks).exp()[..., None])
    lse.copy_(with_sinks * unit)


def sink_gradient(
    gradient: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor, unit: float
) -> torch.Tensor:
    """Return the sinks' gradient [H], from the corrected output and `lse`."""
    shares = (sinks.float() - lse / unit).exp()
    return -(shares * (gradient.float() * out).sum(2)).sum(0).to(sinks.dtype)
