"""Takes a summed loss and its gradients one tile of tokens at a time, so that no gradient of all the logits exists."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fp8cli.kernels.layouts import row_tiles

LossOf = Callable[..., torch.Tensor]  # of x, then the head's parameters, which may be None, and then the targets


class TiledLoss(torch.autograd.Function):
    """The forward pass runs each tile's backward pass too, and the backward pass only scales the gradients."""

    @staticmethod
    def forward(ctx: Any, loss_of: LossOf, tile: int, targets: torch.Tensor, *inputs: Any) -> torch.Tensor:
        x, wanted, losses = inputs[0], ctx.needs_input_grad[3:], []
        totals: list[Any] = [torch.empty_like(x) if wanted[0] else None, *[None] * len(inputs[1:])]
        for rows in row_tiles(len(x), tile):
            pairs = zip((x[rows], *inputs[1:]), wanted, strict=True)
            leaves: Any = [None if each is None else each.detach().requires_grad_(wants) for each, wants in pairs]
            with torch.enable_grad():
                losses.append(loss_of(*leaves, targets[rows]))
            for index in range(1, len(inputs)):
                if wanted[index]:  # Autograd adds to a gradient that is there, in place.
                    leaves[index].grad = totals[index]
            losses[-1].backward()
            if wanted[0]:
                totals[0][rows] = leaves[0].grad
            totals[1:] = [None if leaf is None else leaf.grad for leaf in leaves[1:]]
        ctx.gradients = totals
        return torch.stack(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: torch.Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(None if gradient is None else gradient.mul_(grad_loss) for gradient in gradients)
