"""Units under --forward bf16: the model's own modules compute the outputs, and only the backward pass is fused.

The outputs must equal those of an unconverted model bit for bit. One value that rounds the other way changes the
rounding of every later one, which leaves as much noise in a log-probability as bf16 itself has.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fp8cli.float8.observers import notify_observers
from fp8cli.fusion.projection import Projection, UnitCall
from fp8cli.fusion.structure import Modules
from fp8cli.fusion.tracing import Op
from fp8cli.fusion.units.base import Unit
from fp8cli.fusion.units.norm_gemm import restored

# A unit repeats these ops as they are. It would round any other way of writing the same formula differently.
_REPEATED = {"silu", "gelu", "mul", "__mul__", "__rmul__", "add", "__add__", "dropout", "chunk", "split", "__getitem__"}


def can_repeat(ops: Iterable[Op]) -> bool:
    return all(getattr(op.function, "__name__", None) in _REPEATED for op in ops if callable(op.function))


@torch.no_grad()
def own_projections(unit: Unit, modules: Modules, x: torch.Tensor) -> list[torch.Tensor]:
    """Call the unit's norm and its first linears, adapters included, on x [T, I]. Return their outputs [T, O]."""
    normed = x[None] if unit.norm is None else modules[unit.norm.name](x[None])
    return [own_linear(modules[linear.name], normed) for linear in unit.gemms[0]]


def own_linear(module: Any, x: torch.Tensor) -> torch.Tensor:
    """Map x [1, T, I] to [T, O]. The result is no view, as a model may not write to one from an autograd function."""
    return torch.ops.aten._unsafe_view(module(x), (x.shape[1], -1))


def notify_of_gemms(layer: Projection, wanted: Projection, wants_grad_input: bool, x: torch.Tensor) -> None:
    """Report a projection's weights if its backward pass has a float8 GEMM. Under LoRA, the very first has none."""
    for weight in layer.weights if wants_grad_input or wanted.trains else ():
        notify_observers(weight, x)


class ExactOutputs(torch.autograd.Function):
    """From x [T, I] to x itself, if there is a norm, and the results of `outputs()`, with a fused backward pass.

    `saver` comes from `SaveFirst`. `backward` takes the call, the unit, what that saved, and the outputs' gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: UnitCall,
        unit: Unit,
        outputs: Callable[[], Sequence[torch.Tensor]],
        backward: Callable[..., Sequence[Any]],
        saver: torch.Tensor,
        *values: Any,
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.unit, ctx.fused_backward, ctx.saver = call._replace(streams={}), unit, backward, saver.grad_fn
        return values[0].view_as(values[0]) if unit.norm else None, *outputs()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: torch.Tensor | None, *gradients: torch.Tensor | None) -> Any:
        call, wanted = ctx.call, ctx.needs_input_grad[5:]
        if all(gradient is None for gradient in gradients):  # Only the residual stream was used.
            return *[None] * 5, grad_stream, *[None] * (len(wanted) - 1)
        with torch.cuda.device_of(call.like), torch.autocast(call.like.device.type, enabled=False):
            return *[None] * 5, *ctx.fused_backward(call, ctx.unit, restored(ctx.saver), wanted, grad_stream, gradients)
