"""The private parts of `torch.compile` that we use. Covers torch 2.11 to 2.14."""

import contextlib

import torch


def recompile_limit_times(factor: int) -> contextlib.AbstractContextManager[object]:
    """Raise Dynamo's limit on the graphs of one function, past which it would leave further blocks uncompiled."""
    if factor <= 1:
        return contextlib.nullcontext()
    config = torch._dynamo.config
    limit = factor * config.recompile_limit
    return config.patch(recompile_limit=limit, accumulated_recompile_limit=limit + config.accumulated_recompile_limit)
