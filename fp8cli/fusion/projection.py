"""Runs up to three linears that share an input as one float8 GEMM, with their LoRA adapters beside it in bf16."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fp8cli.float8.frozen_linear import frozen_operand, frozen_transposed
from fp8cli.float8.operands import cast_operands_by
from fp8cli.float8.scaled_mm import FAST_ACCUMULATION_LIMIT, scaled_gemm
from fp8cli.float8.spec import Formats, Spec
from fp8cli.float8.weight_cache import cached_cast
from fp8cli.kernels.cast import stacked
from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.fused import norm, rotary, swiglu
from fp8cli.kernels.fused.swiglu import Gradient
from fp8cli.kernels.layouts import Operand

LoraTerm = tuple[torch.Tensor, torch.Tensor]  # the adapters' term of grad_input, as [T, all ranks] @ [all ranks, I]


class Kernels(NamedTuple):
    stacked: ModuleType
    norm: ModuleType
    swiglu: ModuleType
    rotary: ModuleType


@functools.cache
def kernels(in_triton: bool) -> Kernels:
    if not in_triton:
        return Kernels(stacked, norm, swiglu, rotary)
    from fp8cli.kernels.cast import stacked_triton
    from fp8cli.kernels.fused import norm_triton, rotary_triton, swiglu_triton

    return Kernels(stacked_triton, norm_triton, swiglu_triton, rotary_triton)


class BlockCall(NamedTuple):
    """The arguments of one call of a fused block that autograd does not track."""

    spec: Spec
    kernels: Kernels
    dtype: torch.dtype  # the GEMMs' output dtype
    epsilons: tuple[float, float]  # for the norms before attention and before the MLP
    heads: rotary.Heads
    recomputes_mlp: bool
    observed: Sequence[torch.Tensor]  # the linears' weights, to report to the observers

    @property
    def forward(self) -> Formats:
        assert self.spec.forward
        return self.spec.forward

    @property
    def backward(self) -> Formats:
        assert self.spec.grad_input
        return self.spec.grad_input

    def input_cast(self, amax: torch.Tensor, consumer: "Projection") -> RowCast:
        granularity, dtype, _ = self.forward[0]
        return RowCast(dtype, granularity == "row", amax, None if consumer.lora_a is None else self.dtype)


class Projection(NamedTuple):
    """The tensors of one fused GEMM, or their gradients, or their `needs_input_grad` flags. Any may be None."""

    first: Any  # weights, each [O, I]
    second: Any = None
    third: Any = None
    bias: Any = None  # [all O]
    lora_a: Any = None  # [all ranks, I]
    lora_b: Any = None  # [all O, all ranks]: block-diagonal, and scaled
    frozen_scale: Any = None  # for frozen float8 weights, which are then all stacked in `first`

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for weight in self[:3] if weight is not None]

    @property
    def trains(self) -> bool:
        return any(self[:3])


class SavedState(NamedTuple):
    """The tensors that a projection's forward pass saves for its backward pass."""

    weight_amax: Any
    lora_input: Any  # [T, I]
    lora_hidden: Any  # [T, all ranks]


def zero_amaxes(like: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """Return `count` float32 zeros, 16 bytes apart, as Triton would recompile a kernel for another alignment."""
    return like.new_zeros((count, 4), dtype=torch.float32)[:, 0].unbind()


def project(
    call: BlockCall, layer: Projection, x8: Operand, x: torch.Tensor | None, amax: torch.Tensor
) -> tuple[torch.Tensor, SavedState]:
    """Project x8 [T, I] to [T, all O]. Adapters read `x` in high precision. `amax` is a zero, for the weights' cast."""
    granularity, dtype, _ = call.forward[1]

    def cast() -> tuple[Operand, torch.Tensor]:
        return call.kernels.stacked.cast_straight(layer.weights, RowCast(dtype, granularity == "row", amax)), amax

    if layer.frozen_scale is None:
        w8, amax = cached_cast(layer.first, "stacked", cast)
    else:
        w8 = frozen_operand(layer.first, layer.frozen_scale, call.forward[1])
    spec = call.spec
    out = scaled_gemm(x8, w8, call.forward, spec, len(x8[0]), call.dtype, layer.bias, spec.fast_accumulation)
    if layer.lora_a is None or x is None:
        return out, SavedState(amax, None, None)
    hidden = x @ layer.lora_a.t()
    return out.addmm_(hidden, layer.lora_b.t()), SavedState(amax, x, hidden)


def cast_gradient(call: BlockCall, dy: torch.Tensor, amax: torch.Tensor | None, wanted: Projection) -> Gradient:
    """Cast dy [T, all O] tensorwise: straight, and also transposed if a weight trains."""
    return Gradient(*cast_operands_by(dy, call.spec, call.backward[0], amax, wanted.trains), dy)


def input_gradient(
    call: BlockCall, layer: Projection, state: SavedState, dy: Gradient, lora_term: LoraTerm | None
) -> torch.Tensor:
    """Return grad_input [T, I], with the adapters' term from `bias_lora_gradients` added."""
    format = call.backward[1]

    def cast() -> Operand:
        return call.kernels.stacked.cast_transposed(layer.weights, format.dtype, state.weight_amax)

    if layer.frozen_scale is None:
        w8_t = cached_cast(layer.first, "stacked, transposed", cast)
    else:
        w8_t = frozen_transposed(layer.first, layer.frozen_scale, format, call.spec)
    assert dy.straight
    grad_input = _backward_gemm(call, dy.straight, w8_t, call.dtype)
    return grad_input.addmm_(*lora_term) if lora_term else grad_input


def bias_lora_gradients(
    call: BlockCall, layer: Projection, wanted: Projection, state: SavedState, dy: Gradient
) -> tuple[Projection, LoraTerm | None]:
    """Return the gradients of the bias and the adapters, and the factors of the adapters' term of grad_input."""
    if dy.plain is None:
        return Projection(None), None
    gradients = Projection(None, bias=dy.plain.sum(0, dtype=layer.bias.dtype) if wanted.bias else None)
    if layer.lora_a is None:
        return gradients, None
    plain = dy.plain.to(call.dtype)
    grad_hidden = plain @ layer.lora_b
    gradients = gradients._replace(lora_a=grad_hidden.t() @ state.lora_input, lora_b=plain.t() @ state.lora_hidden)
    return gradients, (grad_hidden, layer.lora_a)


def with_weight_gradients(
    gradients: Projection, call: BlockCall, layer: Projection, dy: Gradient, x8_t: Operand
) -> Projection:
    """Run the grad_weight GEMM with x8_t [I, Tp], and return `gradients` with each weight's part filled in."""
    assert dy.transposed
    stack = _backward_gemm(call, dy.transposed, x8_t, layer.first.dtype)
    parts = stack.split_with_sizes([weight.shape[0] for weight in layer.weights])
    return Projection(*parts, *gradients[len(parts) :])


def project_backward(
    call: BlockCall,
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


def _backward_gemm(call: BlockCall, a: Operand, b: Operand, dtype: torch.dtype) -> torch.Tensor:
    rows, inner = a[0].shape
    is_fast = call.spec.fast_accumulation and inner <= FAST_ACCUMULATION_LIMIT
    return scaled_gemm(a, b, call.backward, call.spec, rows, dtype, None, is_fast)
