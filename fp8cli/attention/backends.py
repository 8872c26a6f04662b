"""Chooses and runs a variable-length attention kernel on a GPU. Shapes are those of `kernels.attention.varlen`.

cudnn    the fastest, if its frontend is installed and it agrees with the reference on this GPU
flash    torch's FlashAttention, for heads of up to 256. It alone has dropout
triton   ours, for softcapping and wider heads, and for sinks where cuDNN is not usable
"""

import contextlib
import functools
import importlib.util
import logging
import math
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8cli.attention import cudnn
from fp8cli.compat.torch_ops import causal_varlen_attention, default_torch_state, define_op
from fp8cli.errors import first_line
from fp8cli.kernels.attention import sinks as sink_references
from fp8cli.kernels.attention import varlen
from fp8cli.kernels.attention.varlen import Scoring
from fp8cli.kernels.dispatch import HAS_TRITON, kernels_for

log = logging.getLogger(__name__)

WIDEST_FLASH_HEAD, WIDEST_HEAD = 256, 512
_SHORTEST_CUDNN_ROW = 256  # Shorter rows would not repay the time that cuDNN takes to build a graph.
_MAX_RELATIVE_ERROR = 0.02  # bf16 rounding leaves about 0.004.


def has_cudnn_frontend() -> bool:
    return importlib.util.find_spec("cudnn") is not None and not torch.version.hip


def masked_sdpa_kernels(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keep SDPA away from cuDNN, whose backward pass under a mask can return NaN for finite inputs (pytorch#196678)."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else contextlib.nullcontext()


def backend_for(
    query: torch.Tensor, key: torch.Tensor, longest: int, scoring: Scoring, dropout: float, has_sinks: bool = False
) -> str | None:
    """Name the kernel for query [B, H, S, D] and key [B, G, S, D], or return None if they need a dense mask."""
    size = query.shape[-1]
    if not query.is_cuda or query.itemsize != 2:
        return None
    ours = "triton" if HAS_TRITON and size <= WIDEST_HEAD and not dropout else None
    if scoring.softcap or size > WIDEST_FLASH_HEAD or size % 8:
        return ours
    is_plain = not dropout and longest >= _SHORTEST_CUDNN_ROW
    if is_plain and _cudnn_is_usable(query.shape[1], key.shape[1], size, scoring.window is not None, query.dtype):
        return "cudnn"
    return ours if has_sinks else "flash"  # Sinks need the log-sum-exp, which torch's kernel does not give them.


def attend(
    backend: str,
    *tensors: torch.Tensor,
    longest: int,
    scoring: Scoring,
    dropout: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the output for contiguous query, key and value, and cu_seqlens. No sample is longer than `longest`."""
    if backend == "flash":
        return causal_varlen_attention(*tensors, longest=longest, scale=scoring.scale, window=scoring.window, p=dropout)
    return _Attention.apply(*tensors, sinks, (backend, longest, *scoring))


def _run(
    tensors: list[torch.Tensor], sinks: torch.Tensor | None, backend: str, longest: int, *scoring: Any
) -> list[torch.Tensor]:
    """Run a backend's `forward` on its four tensors, or its `backward` on its seven, and apply any sinks."""
    name, tensors = "forward" if len(tensors) == 4 else "backward", [x.contiguous() for x in tensors]
    with torch.cuda.device_of(tensors[0]):
        if backend == "cudnn":
            results = list(getattr(cudnn, name)(*tensors, Scoring(*scoring), longest))
        else:
            from fp8cli.kernels.attention import varlen_triton

            results = list(getattr(varlen_triton, name)(*tensors, Scoring(*scoring)))
        if sinks is None:
            return results
        kernels, (out, lse) = kernels_for(sink_references, sinks), results if name == "forward" else tensors[1:3]
        # cuDNN's log-sum-exp is [T, H] in base e, and ours is [H, T] in base 2.
        lse, unit = (
            (lse.view(len(out), -1), 1.0) if backend == "cudnn" else (lse.view(-1, len(out)).t(), math.log2(math.e))
        )
        if name == "backward":
            return [*results, kernels.sink_gradient(tensors[0], out, lse, sinks, unit)]
        kernels.add_sinks(out, lse, sinks, unit)
        return results


def _empty_results(tensors: list[torch.Tensor], sinks: torch.Tensor | None, *_options: Any) -> list[torch.Tensor]:
    query, key, value = (x.new_empty(x.shape) for x in tensors[-4:-1])
    if len(tensors) == 4:
        return [query, query.new_empty(query.shape[0] * query.shape[1], dtype=torch.float32)]
    return [query, key, value, *([] if sinks is None else [torch.empty_like(sinks)])]


define_op(
    "attention(Tensor[] tensors, Tensor? sinks, str backend, SymInt longest, float scale, int? window, float? softcap) "
    "-> Tensor[]",
    _run,
    _empty_results,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cu_seqlens: torch.Tensor,
        sinks: torch.Tensor | None,
        options: Any,
    ) -> torch.Tensor:
        out, lse = torch.ops.fp8cli.attention([q, k, v, cu_seqlens], sinks, *options)
        ctx.save_for_backward(out, lse, q, k, v, cu_seqlens, sinks)
        ctx.options = options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        *saved, sinks = ctx.saved_tensors
        gradients = torch.ops.fp8cli.attention([gradient, *saved], sinks, *ctx.options)
        return *gradients[:3], None, None if sinks is None else gradients[3], None


@torch.compiler.assume_constant_result
def _cudnn_is_usable(heads: int, groups: int, size: int, has_window: bool, dtype: torch.dtype) -> bool:
    return has_cudnn_frontend() and _cudnn_agrees(heads, groups, size, has_window, dtype)


@functools.cache
def _cudnn_agrees(heads: int, groups: int, size: int, has_window: bool, dtype: torch.dtype) -> bool:
    """Compare cuDNN's output and gradients with the reference's, on samples that are empty, short and long."""
    device = torch.device("cuda", torch.cuda.current_device())
    generator, scoring = torch.Generator(device).manual_seed(0), Scoring(size**-0.5, 150 if has_window else None)
    try:
        with default_torch_state(device):
            cu_seqlens = torch.tensor([0, 1, 1, 38, 420, 512], dtype=torch.int32, device=device)
            dy, *inputs = (
                torch.randn(512, count, size, generator=generator, device=device, dtype=dtype).requires_grad_()
                for count in (heads, heads, groups, groups)
            )
            outputs = attend("cudnn", *inputs, cu_seqlens, longest=512, scoring=scoring)
            actual, expected = (
                torch.cat([x.flatten().float() for x in (out, *torch.autograd.grad(out, inputs, dy))])
                for out in (outputs, varlen.attend(inputs[0], inputs[1], inputs[2], cu_seqlens, scoring))
            )
            error = ((actual - expected).norm() / expected.norm()).item()
        reason = None if error <= _MAX_RELATIVE_ERROR else f"it is off by {error:.0%}"
    except Exception as failure:
        log.debug("cuDNN's attention failed", exc_info=True)
        reason = first_line(failure)
    if reason:
        log.warning("Attention with heads of %d runs torch's slower kernel in place of cuDNN's: %s.", size, reason)
    return reason is None
