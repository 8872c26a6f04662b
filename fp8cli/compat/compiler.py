"""The private parts of `torch.compile` that we use. Covers torch 2.11 to 2.13."""

import contextlib

import torch
from torch import nn


def recompile_limit_times(factor: int) -> contextlib.AbstractContextManager[object]:
    """Raise Dynamo's limit on the graphs of one function, past which it would leave further blocks uncompiled."""
    if factor <= 1:
        return contextlib.nullcontext()
    config = torch._dynamo.config
    limit = factor * config.recompile_limit
    return config.patch(recompile_limit=limit, accumulated_recompile_limit=limit + config.accumulated_recompile_limit)


def without_ddp_graph_splitting() -> contextlib.AbstractContextManager[object]:
    """Keep Dynamo from cutting graphs at DDP's bucket sizes, which is needless where each block is its own graph."""
    return torch._dynamo.config.patch(optimize_ddp=False)


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Tell Dynamo that this size varies between calls, so that it does not compile for the first one."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


@torch.compiler.assume_constant_result
def allows_graph_breaks() -> bool:
    """Return whether the code that is being traced may leave its graph, which `fullgraph=True` and export forbid."""
    from torch._dynamo.symbolic_convert import tls
    from torch._dynamo.utils import _get_error_on_graph_break

    tracer = getattr(tls, "current_tx", None)
    return tracer is not None and not (tracer.one_graph or tracer.export or _get_error_on_graph_break())


def is_compiled(model: nn.Module) -> bool:
    """Return whether `torch.compile` or `Module.compile` was applied to any part of the model."""
    return any(isinstance(x, torch._dynamo.OptimizedModule) or x._compiled_call_impl for x in model.modules())
