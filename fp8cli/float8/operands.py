"""Casts a tensor to the operands of float8 GEMMs, in eager mode or inside a compiled graph."""

from collections.abc import Sequence

import torch

from fp8cli.compat.torch_ops import define_op
from fp8cli.errors import Fp8Error
from fp8cli.float8.observers import notify_observers
from fp8cli.float8.spec import Format, Spec, is_emulated
from fp8cli.float8.weight_cache import cached_cast
from fp8cli.hardware.target import gpu_at
from fp8cli.kernels.cast.fine_grained import cast_fine_reference
from fp8cli.kernels.cast.tensorwise import cast_delayed_reference, cast_reference
from fp8cli.kernels.dispatch import uses_triton
from fp8cli.kernels.layouts import Layouts, Operand, empty_cast

_SAMPLED_ROWS = 1024


def require_arch(x: torch.Tensor, arch: str) -> None:
    if (gpu := gpu_at(x.device)).arch.name != arch:
        raise Fp8Error(f"This layer was converted for {arch}, but runs on {gpu.arch.name}. Convert the model again.")


def _layouts(straight: str | None, transposed: str | None, pad_rows: bool, multiple: int) -> Layouts:
    granularities = (straight or transposed or "", transposed or straight or "")
    return Layouts(straight is not None, transposed is not None, pad_rows, multiple, granularities)


def _cast(
    x: torch.Tensor,
    amaxes: Sequence[torch.Tensor],
    owner: torch.Tensor | None,
    dtype: torch.dtype,
    straight: str | None,
    transposed: str | None,
    pad_rows: bool,
    multiple: int,
    arch: str | None,
    center: torch.Tensor | None = None,  # [C], to subtract from each row; only under one current scale
) -> Sequence[torch.Tensor]:
    """Run the cast kernel or its reference. `amaxes` holds any known ones, or a history; `arch` is None if emulated."""
    notify_observers(owner, x)
    layouts = _layouts(straight, transposed, pad_rows, multiple)
    has_one_scale = layouts.granularities in (("tensor", "tensor"), ("delayed", "delayed"))
    known = amaxes[0] if amaxes else None
    if arch:
        require_arch(x, arch)
    if arch and uses_triton(x):
        from fp8cli.kernels.cast import fine_grained_triton, tensorwise_triton

        if has_one_scale:
            return tensorwise_triton.cast(x, dtype, layouts, known, center)
        return fine_grained_triton.cast(x, dtype, layouts, *amaxes)
    if not has_one_scale:
        return cast_fine_reference(x, dtype, layouts, *amaxes)
    if "delayed" in layouts.granularities:
        return cast_delayed_reference(x, dtype, layouts, *amaxes)
    return cast_reference(x, dtype, layouts, known, center)


# As an op, the cast is shared by the q, k and v projections of a compiled graph, and still notifies the observers.
define_op(
    "cast(Tensor x, Tensor[] amaxes, Tensor? owner, ScalarType dtype, str? straight, str? transposed, "
    "bool pad_rows, int multiple, str? arch) -> Tensor[]",
    _cast,
    lambda x, _amaxes, _owner, dtype, straight, transposed, pad_rows, multiple, _arch: list(
        empty_cast(x, dtype, _layouts(straight, transposed, pad_rows, multiple))
    ),
)


def cast_operands(
    x: torch.Tensor,
    spec: Spec,
    straight: Format | None,
    transposed: Format | None,
    history: torch.Tensor | None = None,  # past amaxes of x, for delayed scaling
    *,
    owner: torch.Tensor | None = None,  # the weight of the layer to report to the observers
    is_weight: bool = False,
) -> tuple[Operand | None, Operand | None, torch.Tensor | None]:
    """Cast x [R, C]. Return (straight [R, Cp], transposed [Cp, Rp], amax), with None for a copy that has no format.

    The amax is None unless scaling is delayed. For a weight, or with block scales, the straight copy is [Rp, Cp].
    """
    format = straight if straight is not None else transposed
    if format is None:
        return None, None, None
    if straight is not None and transposed is not None and not _can_cast_together(straight, transposed):
        x8, _, amax = cast_operands(x, spec, straight, None, history, owner=owner, is_weight=is_weight)
        _, x8_t, amax_t = cast_operands(x, spec, None, transposed, history, owner=owner, is_weight=is_weight)
        return x8, x8_t, amax_t if amax is None else amax

    granularities = (
        None if straight is None else straight.granularity,
        None if transposed is None else transposed.granularity,
    )
    cast, amaxes = _cast, []
    if torch.compiler.is_compiling():
        cast = torch.ops.fp8cli.cast
        amaxes = [] if is_weight else _fused_amaxes(x, *granularities)  # No kernel produces a weight.
    if format.granularity == "delayed":
        assert history is not None
        amaxes = [history]
    pad_rows = is_weight or has_block_scales(format)
    arch = None if is_emulated(x, spec) else spec.arch
    options = (format.dtype, *granularities, pad_rows, format.multiple, arch)
    if is_weight and not amaxes and not torch.compiler.is_compiling():
        data, data_t, scale, *rest = cached_cast(x, options, lambda: cast(x, amaxes, owner, *options))
    else:
        data, data_t, scale, *rest = cast(x, amaxes, owner, *options)
    amax = rest[0] if format.granularity == "delayed" else None
    scale_t = rest[0] if rest and amax is None else scale
    return None if straight is None else (data, scale), None if transposed is None else (data_t, scale_t), amax


def mean_row(weight: torch.Tensor) -> torch.Tensor:
    """Estimate the mean [I] of a weight's rows from a sample. Centering is valid with any vector, so this will do."""
    return weight.detach()[:: max(len(weight) // _SAMPLED_ROWS, 1)].mean(0, dtype=torch.float32)


def cast_centered(weight: torch.Tensor, spec: Spec, format: Format) -> Operand:
    """Cast a head's weight [V, H] less its `mean_row`, under one scale, as the operand [Hp, Vp] of grad_input.

    A pretrained head's rows share a large common part. It drops out of grad_input, because the logits' gradient sums
    to zero, but in float8 that sum is off by several percent. In GPT-2, what is left outweighs the gradient itself.
    """
    if torch.compiler.is_compiling():
        _, operand, _ = cast_operands(weight - mean_row(weight), spec, None, format, owner=weight, is_weight=True)
        assert operand is not None
        return operand
    options = (format.dtype, None, "tensor", True, format.multiple, None if is_emulated(weight, spec) else spec.arch)
    _, data, scale = cached_cast(
        weight, ("centered", *options), lambda: _cast(weight, [], weight, *options, center=mean_row(weight))
    )
    return data, scale


def has_block_scales(format: Format) -> bool:
    return format.granularity not in ("tensor", "delayed", "row")


def rows_of(operand: Operand, format: Format, rows: slice) -> Operand:
    """Slice an operand's rows. With block scales, both ends must be multiples of 128, or the stop past the end."""
    data, scale = operand
    if format.granularity == "1x128":  # With one block, `.contiguous()` would keep the slice's old stride.
        return data[rows], scale[:, rows].clone(memory_format=torch.contiguous_format)
    return data[rows], scale[rows] if scale.ndim else scale


def _can_cast_together(straight: Format, transposed: Format) -> bool:
    """Return whether one kernel can write both copies from a single read of the tensor."""
    mixable = ("row", "tensor")
    is_mix = straight.granularity in mixable and transposed.granularity in mixable
    return (is_mix and straight.dtype == transposed.dtype) or straight == transposed


def _fused_amaxes(x: torch.Tensor, straight: str | None, transposed: str | None) -> list[torch.Tensor]:
    """Compute amaxes in torch, for the compiler to fuse into the kernel that produces x. Column amaxes cannot fuse."""
    if straight not in (None, "tensor", "row") or transposed not in (None, "tensor"):
        return []
    by_row = x.abs().amax(dim=1)
    if straight != "row":
        return [by_row.amax().float()]
    return [by_row.float()] if transposed is None else [by_row.float(), by_row.amax().float()]
