"""Defines ops that are opaque to torch.compile: their Python runs on every step, and identical calls are merged."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fp8cli", "FRAGMENT")


def define_op(schema: str, body: Callable[..., Any], fake: Callable[..., Any], exact_strides: bool = False) -> None:
    """Register `torch.ops.fp8cli.NAME`. This has less overhead per call than `torch.library.custom_op`."""
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,) if exact_strides else ())
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8cli::{name}", fake, lib=_library)
