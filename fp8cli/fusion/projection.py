"""Runs up to three linears that share an input as one stacked float8 matrix, beside their LoRA adapters."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fp8cli.float8.frozen_linear import frozen_operand, frozen_transposed
from fp8cli.float8.operands import rows_of
from fp8cli.float8.scaled_mm import FAST_ACCUMULATION_LIMIT, scaled_gemm, with_fastest_scales
from fp8cli.float8.spec import Formats, Spec
from fp8cli.float8.weight_cache import cached_cast
from fp8cli.fusion import adapters
from fp8cli.fusion.adapters import LoraTerm
from fp8cli.kernels.cast import stacked
from fp8cli.kernels.cast.stacked import Gradient, RowCast
from fp8cli.kernels.fused import activation, norm, rotary
from fp8cli.kernels.layouts import Operand
from fp8cli.kernels.lora import adapted_gate, gradient_cast, low_rank


class Kernels(NamedTuple):
    stacked: ModuleType
    norm: ModuleType
    activation: ModuleType
    rotary: ModuleType
    low_rank: ModuleType
    adapted_gate: ModuleType
    gradient_cast: ModuleType


@functools.cache
def kernels(in_triton: bool) -> Kernels:
    if not in_triton:
        return Kernels(stacked, norm, activation, rotary, low_rank, adapted_gate, gradient_cast)
    from fp8cli.kernels.cast import stacked_triton
    from fp8cli.kernels.fused import activation_triton, norm_triton, rotary_triton
    from fp8cli.kernels.lora import adapted_gate_triton, gradient_cast_triton, low_rank_triton

    for_adapters = (low_rank_triton, adapted_gate_triton, gradient_cast_triton)
    return Kernels(stacked_triton, norm_triton, activation_triton, rotary_triton, *for_adapters)


class UnitCall(NamedTuple):
    """What the units of one call of a block share, and autograd does not track."""

    spec: Spec
    kernels: Kernels
    dtype: torch.dtype  # the GEMMs' output dtype
    recomputes_mlp: bool
    mlp_tile: int | None  # An MLP that is recomputed takes at most this many tokens at a time.
    needs_grad: bool  # Autograd is recording.
    like: torch.Tensor  # an empty tensor with the dtype and device of the block's input
    observed: list[torch.Tensor]  # the linears' weights, to report to the observers
    # By the id of a norm's input: the same tensor as an output of that norm's unit. A residual add that reads this one
    # sends its gradient to the norm's backward kernel, which adds the two gradients without a further pass.
    streams: dict[int, torch.Tensor]

    @property
    def is_exact(self) -> bool:
        """Whether the model's own modules run the forward pass; see `units.exact`."""
        return self.spec.forward is None

    @property
    def forward(self) -> Formats:
        """The forward GEMM's formats. If there is none, casts only find amaxes, which by row takes one pass."""
        if self.spec.forward:
            return self.spec.forward
        by_row = self.backward[1]._replace(granularity="row")
        return by_row, by_row

    @property
    def backward(self) -> Formats:
        assert self.spec.grad_input
        return self.spec.grad_input

    def input_cast(self, amax: torch.Tensor) -> RowCast:
        granularity, dtype, _ = self.forward[0]
        return RowCast(dtype, granularity == "row", amax)


class Projection(NamedTuple):
    """The tensors of one fused GEMM, or their gradients, or their `needs_input_grad` flags. Any may be None."""

    first: Any  # weights, each [O, I]
    second: Any = None
    third: Any = None
    bias: Any = None  # [all O]
    lora_a: Any = None  # [all ranks, I]
    lora_b: Any = None  # [all O, all ranks]: block-diagonal, and scaled
    frozen_scale: Any = None  # for frozen float8 weights, which are then all stacked in `first`
    lora_masks: Any = None  # the Masks of any dropout; the one field that is no tensor

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for weight in self[:3] if weight is not None]

    @property
    def trains(self) -> bool:
        return any(self[:3])


class SavedState(NamedTuple):
    """The tensors that a projection's forward pass saves for its backward pass."""

    weight_amax: Any
    lora_input: Any  # [T, I], unless the kernel that made it also gives A's gradient
    lora_input_scale: Any  # if that is float8
    lora_hidden: Any  # [T, all ranks]


def zero_amaxes(like: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """Return `count` float32 zeros, 16 bytes apart, as Triton would recompile a kernel for another alignment."""
    return like.new_zeros((count, 4), dtype=torch.float32)[:, 0].unbind()


def project(
    call: UnitCall,
    layer: Projection,
    x8: Operand,
    amax: torch.Tensor,
    widths: Sequence[int] = (),
    multiplier: float = 1.0,
    x: torch.Tensor | None = None,
    lora_hidden: torch.Tensor | None = None,
) -> tuple[list[torch.Tensor], SavedState]:
    """Project x8 [T, I] to one tensor [T, all O], or to several of these `widths`, by a GEMM each.

    `amax` is a zero, for the weights' cast. The output's `multiplier` joins the weights' scale, and so costs no pass.
    Without `lora_b`, adding the adapters' term is left to the caller. `x` is x8 before its cast, for the adapters,
    and `lora_hidden` is x @ A.T if that is known. An exact call runs no GEMM, and returns only the state.
    """
    granularity, dtype, _ = call.forward[1]

    def cast() -> tuple[Operand, torch.Tensor]:
        return call.kernels.stacked.cast_straight(layer.weights, RowCast(dtype, granularity == "row", amax)), amax

    if layer.frozen_scale is None:
        w8, amax = cached_cast(layer.first, "stacked", cast)
    else:
        w8 = frozen_operand(layer.first, layer.frozen_scale, call.forward[1])
    if multiplier != 1:
        w8, layer = _times(w8, multiplier), layer._replace(bias=None if layer.bias is None else layer.bias * multiplier)
    spec, low_rank, outputs = call.spec, call.kernels.low_rank, []
    state = SavedState(amax, None, None, lora_hidden)
    if layer.lora_a is not None and lora_hidden is None:
        source = adapters.choose_input(x, x8, layer.lora_a, layer.lora_masks)
        state = SavedState(amax, *source, adapters.down(low_rank, source, layer.lora_a, layer.lora_masks))
    if call.is_exact:
        return [], state
    for start, end in itertools.pairwise(itertools.accumulate(widths or [len(w8[0])], initial=0)):
        rows = slice(start, end)
        part, bias = rows_of(w8, call.forward[1], rows), None if layer.bias is None else layer.bias[rows]
        out = scaled_gemm(x8, part, call.forward, spec, len(x8[0]), call.dtype, bias, spec.fast_accumulation)
        if (hidden := state.lora_hidden) is not None and layer.lora_b is not None:
            low_rank.expand(out, hidden if multiplier == 1 else hidden * multiplier, layer.lora_b[rows].t())
        outputs.append(out)
    return outputs, state


def _times(operand: Operand, multiplier: float) -> Operand:
    return operand[0], operand[1] * multiplier


def note_amax(gradient: torch.Tensor, amax: torch.Tensor) -> None:
    """Attach to a gradient the amax that its kernel found, so that the unit which casts it need not measure it."""
    base = gradient if gradient._base is None else gradient._base
    vars(base)["float8_amax"] = (amax, gradient._version, gradient.numel())


def _noted_amax(gradient: torch.Tensor) -> torch.Tensor | None:
    """Return the amax from `note_amax`, unless this is only part of that gradient or autograd has added to it."""
    amax, *state = vars(gradient if gradient._base is None else gradient._base).get("float8_amax", (None,))
    return amax if state == [gradient._version, gradient.numel()] else None


def cast_gradient(
    call: UnitCall,
    parts: Sequence[torch.Tensor],
    layer: Projection,
    wanted: Projection,
    state: SavedState,
    multiplier: float,
) -> Gradient:
    """Cast the parts [T, O] of the output's gradient tensorwise: straight, and also transposed if a weight trains."""
    inputs = ([part.contiguous() for part in parts], list(map(_noted_amax, parts)), call.backward[0].dtype)
    if layer.lora_a is None or wanted.trains or wanted.bias:
        dy = call.kernels.stacked.cast_gradients(*inputs, wanted.trains, wanted.bias or layer.lora_a is not None)
    else:
        dy = call.kernels.gradient_cast.cast(*inputs, state.lora_hidden, layer.lora_b)
    if multiplier == 1:
        return dy
    straight, plain = _times(dy.straight, multiplier), None if dy.plain is None else dy.plain * multiplier
    lora = dy.lora and (dy.lora[0] * multiplier, dy.lora[1] * multiplier)
    return Gradient(straight, dy.transposed and (dy.transposed[0], straight[1]), plain, lora)


def input_gradient(
    call: UnitCall, layer: Projection, state: SavedState, dy: Gradient, lora_term: LoraTerm | None
) -> torch.Tensor:
    """Return grad_input [T, I], with the adapters' term from `bias_lora_gradients` added."""
    format = call.backward[1]

    def cast() -> Operand:
        if layer.frozen_scale is not None:
            return frozen_transposed(layer.first, layer.frozen_scale, format, call.spec)
        return call.kernels.stacked.cast_transposed(layer.weights, format.dtype, state.weight_amax)

    assert dy.straight
    grad_input = _backward_gemm(call, dy.straight, cached_cast(layer.first, "stacked, transposed", cast), call.dtype)
    if lora_term:
        adapters.add_input_gradient(call.kernels.low_rank, grad_input, lora_term)
    return grad_input


def bias_lora_gradients(
    call: UnitCall, layer: Projection, wanted: Projection, state: SavedState, dy: Gradient
) -> tuple[Projection, LoraTerm | None]:
    """Return the gradients of the bias and the adapters, and the factors of the adapters' term of grad_input."""
    gradients = Projection(
        None, bias=dy.plain.sum(0, dtype=layer.bias.dtype) if wanted.bias and dy.plain is not None else None
    )
    if layer.lora_a is None:
        return gradients, None
    low_rank, x = call.kernels.low_rank, (state.lora_input, state.lora_input_scale)
    if dy.plain is not None:
        dy = gradient_cast.with_lora_gradients(dy, state.lora_hidden, layer.lora_b)
    if dy.lora is None:  # The gradient of gate and up is written only in float8.
        grad_hidden = low_rank.shrink(dy.straight, layer.lora_b.t())
        grad_b = low_rank.outer(state.lora_hidden, dy.straight).t()
    else:
        grad_hidden, grad_b = dy.lora
    term = LoraTerm(grad_hidden, layer.lora_a, layer.lora_masks)
    grad_a = None if state.lora_input is None else adapters.down_gradient(low_rank, x, term)
    return gradients._replace(lora_a=grad_a, lora_b=grad_b), term


def with_weight_gradients(
    gradients: Projection, call: UnitCall, layer: Projection, dy: Gradient, x8_t: Operand
) -> Projection:
    """Run the grad_weight GEMM with x8_t [I, Tp], and return `gradients` with each weight's part filled in."""
    assert dy.transposed
    stack = _backward_gemm(call, dy.transposed, x8_t, layer.first.dtype)
    parts = stack.split_with_sizes([weight.shape[0] for weight in layer.weights])
    return Projection(*parts, *gradients[len(parts) :])


def project_backward(
    call: UnitCall,
    layer: Projection,
    wanted: Projection,
    state: SavedState,
    dy: Gradient,
    transposed_input: Callable[[], Operand],
    wants_grad_input: bool = True,
) -> tuple[Any, Projection]:
    """Return grad_input and the layer's gradients. `transposed_input` is called only if a weight trains."""
    gradients, lora_term = bias_lora_gradients(call, layer, wanted, state, dy)
    grad_input = input_gradient(call, layer, state, dy, lora_term) if wants_grad_input else None
    if wanted.trains:
        gradients = with_weight_gradients(gradients, call, layer, dy, transposed_input())
    return grad_input, gradients


def _backward_gemm(call: UnitCall, a: Operand, b: Operand, dtype: torch.dtype) -> torch.Tensor:
    rows, inner = a[0].shape
    is_fast = call.spec.fast_accumulation and inner <= FAST_ACCUMULATION_LIMIT
    if is_fast and dtype == torch.bfloat16:
        a, b = with_fastest_scales(a, b, call.spec.arch)
    return scaled_gemm(a, b, call.backward, call.spec, rows, dtype, None, is_fast)
