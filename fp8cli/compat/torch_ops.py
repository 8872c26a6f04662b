"""Private and version-dependent operators of torch. Covers torch 2.11 to 2.13."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

CPU_HAS_ROWWISE_SCALED_MM = torch.__version__ >= "2.13"
# Later releases of torch need grouped-query attention asked for. Earlier ones infer it, and have no such argument.
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

DispatchMode = TorchDispatchMode
foreach_copy_, foreach_div, foreach_norm = torch._foreach_copy_, torch._foreach_div, torch._foreach_norm
_library = torch.library.Library("fp8cli", "FRAGMENT")


def scaled_mm(*operands: torch.Tensor, **options: Any) -> torch.Tensor:
    """Multiply float8 a [M, K] by b [K, N]. The operands are a, b and their tensorwise or rowwise scales."""
    return torch._scaled_mm(*operands, **options)  # type: ignore[arg-type]


def scaled_grouped_mm(*operands: torch.Tensor, **options: Any) -> torch.Tensor:
    """Run one float8 GEMM for each group. The operands are a, b, their scales and the groups' end offsets."""
    return torch._scaled_grouped_mm(*operands, **options)  # type: ignore[arg-type]


def causal_varlen_attention(*tensors: torch.Tensor, longest: int, scale: float, window: int | None, p: float) -> Any:
    """Run flash attention causally within each sample, on q, k, v and cu_seqlens. `p` is the dropout's probability."""
    q, k, v, cu_seqlens = tensors
    arguments, left = (q, k, v, cu_seqlens, cu_seqlens, longest, longest), window - 1 if window else -1
    if not p:
        return varlen_attn(*arguments, scale=scale, window_size=(left, 0), **_GQA)
    band = {"window_size_left": left, "window_size_right": 0}  # The public function has no dropout.
    return torch.ops.aten._flash_attention_forward(*arguments, p, True, False, scale=scale, **band)[0]


def is_attention_op(op: Any) -> bool:
    """Return whether a dispatched op is a fused attention kernel: SDPA's, the variable-length one, or ours."""
    return "attention" in op.__name__ or "varlen_attn" in op.__name__


def was_changed_in_place(x: torch.Tensor) -> bool:
    return x._version > 0


def set_allocator_settings(settings: str) -> None:
    """Change settings of PYTORCH_ALLOC_CONF after the allocator has started."""
    torch._C._accelerator_setAllocatorSettings(settings)


@contextlib.contextmanager
def default_torch_state(device: torch.device) -> Iterator[None]:
    """Suspend the dispatch modes, autocast, no-grad modes and saved-tensor hooks that the caller may have set."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def is_modified(tensor: torch.Tensor) -> bool:
    """Return whether an in-place op has written to the tensor, or to another view of it."""
    return tensor._version > 0


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    """Turn oneDNN off. On a CPU with AMX, torch hands it scaled-mm, and it refuses the fnuz dtypes."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def define_op(schema: str, body: Callable[..., Any], fake: Callable[..., Any], exact_strides: bool = False) -> None:
    """Register `torch.ops.fp8cli.NAME`, an op that is opaque to torch.compile: its Python runs on every step.

    This has less overhead per call than `torch.library.custom_op`.
    """
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,) if exact_strides else ())
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8cli::{name}", fake, lib=_library)


def rowwise_runs_in_cublas() -> bool:
    """Return whether torch gives rowwise float8 GEMMs on Hopper to cuBLAS, and not to a slower kernel of its own."""
    return tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
