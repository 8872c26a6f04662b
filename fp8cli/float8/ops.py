"""Ops that the compiler cannot look into: their Python runs on every step, and equal calls are merged."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fp8cli", "FRAGMENT")


def define_op(schema: str, body: Callable[..., Any], fake: Callable[..., Any], exact_strides: bool = False) -> None:
    """As `torch.ops.fp8cli.NAME`. `torch.library.custom_op` would do the same with more overhead on each call."""
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,) if exact_strides else ())
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8cli::{name}", fake, lib=_library)
