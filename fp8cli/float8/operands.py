"""Casts a tensor into the operands of float8 products, eager or compiled."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fp8cli.errors import Fp8Error
from fp8cli.hardware.target import gpu_at
from fp8cli.kernels.cast import Cast, Layouts, cast_twin, empty_cast
from fp8cli.kernels.dispatch import uses_triton

DtypePair = tuple[torch.dtype, torch.dtype]


class Spec(NamedTuple):
    """How one layer runs. Constants only, so that blocks which run alike share one compiled graph."""

    arch: str
    emulated: bool  # also on a GPU; a CPU always emulates
    fast_accumulation: bool
    # The dtypes of each product's two operands; None keeps it in high precision.
    forward: DtypePair | None
    grad_input: DtypePair | None
    grad_weight: DtypePair | None


# Padded float8 data, and the scale that gives its values back.
Operand = tuple[torch.Tensor, torch.Tensor]

# Each is called with a layer's weight and the tensor being cast for it: the weight itself, or the output's gradient.
watchers: list[Callable[[torch.Tensor, torch.Tensor], None]] = []


@contextlib.contextmanager
def watch_float8() -> Iterator[set[int]]:
    """Collects `weight.data_ptr()` of each layer that runs a float8 product, inside compiled graphs too."""
    seen: set[int] = set()

    def watcher(weight: torch.Tensor, _cast: torch.Tensor) -> None:
        seen.add(weight.data_ptr())

    watchers.append(watcher)
    try:
        yield seen
    finally:
        watchers.remove(watcher)


def _cast(
    x: torch.Tensor,
    maximum: torch.Tensor | None,
    owner: torch.Tensor | None,
    dtype: torch.dtype,
    straight: bool,
    transposed: bool,
    pad_rows: bool,
    arch: str | None,
) -> Cast:
    """`owner` is the layer's weight, there to be seen by watchers. `arch` is None under emulation."""
    if owner is not None:
        for watcher in watchers:
            watcher(owner, x)
    layouts = Layouts(straight, transposed, pad_rows)
    if arch and (gpu := gpu_at(x.device)).arch.name != arch:
        raise Fp8Error(f"This layer was converted for {arch}, but runs on {gpu.arch.name}. Convert the model again.")
    if arch and uses_triton(x):
        from fp8cli.kernels import cast_triton

        return cast_triton.cast(x, dtype, layouts, maximum)
    return cast_twin(x, dtype, layouts, maximum)


# To the compiler the cast is one opaque, pure op. Equal casts are then merged (q, k and v share one), and the body
# above runs on every step. torch.library.custom_op would do the same with more overhead on each call.
_library = torch.library.Library("fp8cli", "FRAGMENT")
_library.define(
    "cast(Tensor x, Tensor? maximum, Tensor? owner, ScalarType dtype, bool straight, bool transposed, "
    "bool pad_rows, str? arch) -> (Tensor, Tensor, Tensor)"
)
_library.impl("cast", _cast, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fp8cli::cast",
    lambda x, maximum, owner, dtype, straight, transposed, pad_rows, arch: empty_cast(
        x, dtype, Layouts(straight, transposed, pad_rows)
    ),
    lib=_library,
)


def is_emulated(x: torch.Tensor, spec: Spec) -> bool:
    return spec.emulated or x.device.type in ("cpu", "meta")


def cast_operands(
    x: torch.Tensor,
    spec: Spec,
    straight: torch.dtype | None,
    transposed: torch.dtype | None,
    *,
    owner: torch.Tensor | None = None,
    is_weight: bool = False,
) -> tuple[Operand | None, Operand | None]:
    """`x` [R, C] as [R, Cp] and as [Cp, Rp], each in its dtype or not at all. A weight's rows are padded in both."""
    if straight is None and transposed is None:
        return None, None
    arch = None if is_emulated(x, spec) else spec.arch
    cast, maximum = _cast, None
    if torch.compiler.is_compiling():
        cast = torch.ops.fp8cli.cast
        # Left to the compiler, row maxima fuse into the kernel that makes x. Nothing makes a weight.
        maximum = None if is_weight else x.abs().amax(dim=1).amax().float()
    if straight is not None and transposed is not None and straight != transposed:
        first, _, first_scale = cast(x, maximum, owner, straight, True, False, is_weight, arch)
        _, second, second_scale = cast(x, maximum, owner, transposed, False, True, is_weight, arch)
        return (first, first_scale), (second, second_scale)
    dtype = straight if straight is not None else transposed
    assert dtype is not None
    first, second, scale = cast(x, maximum, owner, dtype, straight is not None, transposed is not None, is_weight, arch)
    return None if straight is None else (first, scale), None if transposed is None else (second, scale)
