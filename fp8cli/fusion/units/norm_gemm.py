"""An optional norm and the GEMM after it, forward and backward, which the Linears and Mlp units both begin with.

The norm's kernel writes float8 directly. The backward pass recomputes the transposed operand from the input, which the
norm's own gradient needs anyway. Nothing needs a residual stream that has no norm, so that is saved in float8 instead.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fp8cli.fusion.gathering import gather_norm, require
from fp8cli.fusion.graph import Graph
from fp8cli.fusion.projection import Projection, SavedState, UnitCall, note_amax, project, project_backward, zero_amaxes
from fp8cli.fusion.structure import Modules, NormInfo
from fp8cli.fusion.units.base import Cost, Kernel, Training, Unit
from fp8cli.kernels.cast.stacked import Gradient
from fp8cli.kernels.fused.normalizing import Norm, Statistics
from fp8cli.kernels.layouts import Operand


class Input(NamedTuple):
    """A unit's input and its norm's parameters, or their gradients, or their `needs_input_grad` flags."""

    x: Any  # [T, I], or None after `saved_in_float8`
    weight: Any
    bias: Any

    def norm(self, info: NormInfo) -> Norm:
        return Norm(self.weight, self.bias, info.eps, info.offset, info.is_centered)


class SavedInput(NamedTuple):
    inverse_rms: Any
    mean: Any
    amax: torch.Tensor  # of the GEMM's input
    transposed: Any = None  # float8 [I, Tp], if that is saved in place of the input
    scale: Any = None


def claim_with_any_norm(graph: Graph, unit: Any, x: int, outputs: Sequence[int]) -> bool:
    """Claim a Linears or an Mlp that reads x: together with the norm that made x if possible, and else alone."""
    if (norm := graph.norm_before(x)) and graph.claim(replace(unit, norm=norm.function), norm.inputs, outputs):
        return True
    return graph.claim(replace(unit, saves_float8=graph.is_stream(x)), [x], outputs)


def take(values: Iterator[Any], *kinds: Any) -> list[Any]:
    """Rebuild these named tuples from an autograd function's flattened arguments or saved tensors."""
    return [kind(*itertools.islice(values, len(kind._fields))) for kind in kinds]


def save(ctx: Any, *values: Any) -> None:
    """Save tensors for the backward pass, along with values of other types."""
    ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in values))
    ctx.other_values = [None if isinstance(x, torch.Tensor) else x for x in values]


def restored(ctx: Any) -> Iterator[Any]:
    return (other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.other_values, strict=True))


class SaveFirst(torch.autograd.Function):
    """Saves a unit's arguments before it runs, and returns an empty tensor whose `grad_fn` holds them.

    A checkpointed block is recomputed only as far as its last saved tensor, and so can stop short of its last GEMMs.
    """

    @staticmethod
    def forward(ctx: Any, *values: Any) -> torch.Tensor:
        save(ctx, *values)
        return values[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _gradient: torch.Tensor) -> Any:
        return (None,) * len(ctx.needs_input_grad)


def norm_parameters(call: UnitCall, modules: Modules, info: NormInfo | None) -> Sequence[Any]:
    return (None, None) if info is None else gather_norm(call, modules, info)[:2]


def as_rows(call: UnitCall, x: torch.Tensor, width: int) -> torch.Tensor:
    """Return x [..., width] as a contiguous [T, width], or raise CannotFuseError if the kernels cannot take it."""
    is_usual = type(x) is torch.Tensor and x.shape[-1] == width and x.numel() and x.device == call.like.device
    require(is_usual and x.dtype in (torch.bfloat16, torch.float32), "its input is unusual")
    return x.reshape(-1, width).contiguous()


def as_kernel(function: Any, call: UnitCall, unit: Unit, parameters: Sequence[Any]) -> Kernel:
    """Return the kernel of a unit whose autograd function maps rows [T, I] to the stream and then its outputs."""

    def kernel(x: torch.Tensor) -> Sequence[torch.Tensor]:
        stream, *outputs = function(call, unit, as_rows(call, x, unit.gemms[0][0].in_features), *parameters)
        if stream is not None:
            call.streams[id(x)] = stream.view(x.shape)
        return [out.view(*x.shape[:-1], -1) for out in outputs]

    return kernel


def norm_gemm(
    call: UnitCall,
    info: NormInfo | None,
    given: Input,
    layer: Projection,
    amaxes: Sequence[torch.Tensor],
    widths: Sequence[int] = (),
    multiplier: float = 1.0,
) -> tuple[list[torch.Tensor], SavedState, SavedInput]:
    """Return `project`'s outputs, and what to save. `amaxes` are two zeros, for the input and the weights."""
    row_cast = call.input_cast(amaxes[0])
    if info is None:
        operand, statistics = call.kernels.stacked.cast_straight([given.x], row_cast), (None, None)
    else:
        operand, statistics = call.kernels.norm.norm_cast(given.x, given.norm(info), row_cast)
    x = given.x if info is None else None  # A norm's output exists only in float8.
    return *project(call, layer, operand, amaxes[1], widths, multiplier, x), SavedInput(*statistics, amaxes[0])


def saved_in_float8(call: UnitCall, given: Input, own: SavedInput, layer: Projection) -> tuple[Input, SavedInput]:
    """Replace an input that has no norm with its operand of the grad_weight GEMM, if there will be one."""
    if call.needs_grad and any(weight.requires_grad for weight in layer.weights):
        data, scale = call.kernels.stacked.cast_transposed([given.x], call.backward[1].dtype, own.amax)
        own = own._replace(transposed=data, scale=scale)
    return given._replace(x=None), own


def norm_gemm_backward(
    call: UnitCall,
    info: NormInfo | None,
    saved: tuple[Input, Projection, SavedState, SavedInput],
    wanted: tuple[Input, Projection],
    dy: Gradient,
    grad_stream: torch.Tensor | None,
) -> tuple[Input, Projection]:
    """Return the gradients of the input and of the layer. `grad_stream` is x's from the residual add, if any."""
    (given, layer, state, own), kernels = saved, call.kernels
    normed = None if info is None else (Statistics(own.inverse_rms, own.mean), given.norm(info))

    def transposed_input() -> Operand:
        if given.x is None:
            return own.transposed, own.scale
        return kernels.stacked.cast_transposed([given.x], call.backward[1].dtype, own.amax, normed)

    wants_grad_input = any(wanted[0])  # False in the first block under LoRA.
    grad_normed, grad_layer = project_backward(call, layer, wanted[1], state, dy, transposed_input, wants_grad_input)
    if normed is None or grad_normed is None:
        return Input(grad_normed, None, None), grad_layer
    (amax,), residual = zero_amaxes(given.x, 1), None if grad_stream is None else grad_stream.contiguous()
    gradients = kernels.norm.norm_backward(grad_normed, residual, given.x, *normed, amax, any(wanted[0][1:]))
    note_amax(gradients.x, amax)
    return Input(*gradients), grad_layer


def norm_gemm_cost(has_norm: bool, saves_float8: bool, width: int, training: Training) -> Cost:
    """Return the cost of casting the input, and of the norm's gradient."""
    forward = 3 + 2 * training.reads_twice
    backward = 8 * has_norm + 3 * training.trains_weights
    for_adapters = 1 + saves_float8  # They keep the float8 input at most, or else a residual stream in bf16.
    saved = (training.trains_weights if saves_float8 else 2) + bool(training.lora_rank) * for_adapters
    return Cost(forward * width, backward * width, saved * width, 4 * width, 7 + 3 * has_norm)
