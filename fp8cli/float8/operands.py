"""Casts a tensor into the operands of float8 products, eager or compiled."""

from collections.abc import Sequence

import torch

from fp8cli.errors import Fp8Error
from fp8cli.float8.observers import notify_observers
from fp8cli.float8.ops import define_op
from fp8cli.float8.spec import Format, Spec, is_emulated
from fp8cli.float8.weight_cache import cached_cast
from fp8cli.hardware.target import gpu_at
from fp8cli.kernels.cast.fine_grained import cast_fine_reference
from fp8cli.kernels.cast.tensorwise import cast_delayed_reference, cast_reference
from fp8cli.kernels.dispatch import uses_triton
from fp8cli.kernels.layouts import Layouts, Operand, empty_cast


def require_arch(x: torch.Tensor, arch: str) -> None:
    if (gpu := gpu_at(x.device)).arch.name != arch:
        raise Fp8Error(f"This layer was converted for {arch}, but runs on {gpu.arch.name}. Convert the model again.")


def _layouts(straight: str | None, transposed: str | None, pad_rows: bool, multiple: int) -> Layouts:
    granularities = (straight or transposed or "", transposed or straight or "")
    return Layouts(straight is not None, transposed is not None, pad_rows, multiple, granularities)


def _cast(
    x: torch.Tensor,
    known: Sequence[torch.Tensor],
    owner: torch.Tensor | None,
    dtype: torch.dtype,
    straight: str | None,
    transposed: str | None,
    pad_rows: bool,
    multiple: int,
    arch: str | None,
) -> Sequence[torch.Tensor]:
    """`known` holds maxima, or a history. `owner` is the layer's weight, for watchers. `arch` is None if emulated."""
    notify_observers(owner, x)
    layouts = _layouts(straight, transposed, pad_rows, multiple)
    has_one_scale = layouts.granularities in (("tensor", "tensor"), ("delayed", "delayed"))
    if arch:
        require_arch(x, arch)
    if arch and uses_triton(x):
        from fp8cli.kernels.cast import fine_grained_triton, tensorwise_triton

        return (tensorwise_triton.cast if has_one_scale else fine_grained_triton.cast)(x, dtype, layouts, *known)
    if not has_one_scale:
        return cast_fine_reference(x, dtype, layouts, *known)
    return (cast_reference if "tensor" in layouts.granularities else cast_delayed_reference)(x, dtype, layouts, *known)


# So q, k and v share one cast, and watchers see into compiled graphs.
define_op(
    "cast(Tensor x, Tensor[] known, Tensor? owner, ScalarType dtype, str? straight, str? transposed, "
    "bool pad_rows, int multiple, str? arch) -> Tensor[]",
    _cast,
    lambda x, known, owner, dtype, straight, transposed, pad_rows, multiple, arch: list(
        empty_cast(x, dtype, _layouts(straight, transposed, pad_rows, multiple))
    ),
)


def cast_operands(
    x: torch.Tensor,
    spec: Spec,
    straight: Format | None,
    transposed: Format | None,
    history: torch.Tensor | None = None,
    *,
    owner: torch.Tensor | None = None,
    is_weight: bool = False,
) -> tuple[Operand | None, Operand | None, torch.Tensor | None]:
    """`x` [R, C] as [R, Cp] and as [Cp, Rp], each in its format or not at all; and its maximum, if that is delayed.

    A weight's rows are padded in both, as are those of any tensor that has block scales.
    """
    format = straight if straight is not None else transposed
    if format is None:
        return None, None, None
    if straight is not None and transposed is not None and not _share_a_read(straight, transposed):
        first, _, seen = cast_operands(x, spec, straight, None, history, owner=owner, is_weight=is_weight)
        _, second, seen_too = cast_operands(x, spec, None, transposed, history, owner=owner, is_weight=is_weight)
        return first, second, seen_too if seen is None else seen

    granularities = (
        None if straight is None else straight.granularity,
        None if transposed is None else transposed.granularity,
    )
    cast, known = _cast, []
    if torch.compiler.is_compiling():
        cast = torch.ops.fp8cli.cast
        known = [] if is_weight else _fused_amaxes(x, *granularities)  # nothing makes a weight
    if format.granularity == "delayed":
        assert history is not None
        known = [history]
    pad_rows = is_weight or has_block_scales(format)
    arch = None if is_emulated(x, spec) else spec.arch
    how = (format.dtype, *granularities, pad_rows, format.multiple, arch)
    if is_weight and not known and not torch.compiler.is_compiling():
        data, data_t, scale, *rest = cached_cast(x, how, lambda: cast(x, known, owner, *how))
    else:
        data, data_t, scale, *rest = cast(x, known, owner, *how)
    seen = rest[0] if format.granularity == "delayed" else None
    scale_t = rest[0] if rest and seen is None else scale
    return None if straight is None else (data, scale), None if transposed is None else (data_t, scale_t), seen


def cast_operands_by(
    x: torch.Tensor, spec: Spec, format: Format, amax: torch.Tensor | None, is_transposed_too: bool
) -> tuple[Operand, Operand | None]:
    """Eager and tensorwise, for a caller that may know the maximum."""
    layouts = ("tensor", "tensor" if is_transposed_too else None, False, format.multiple)
    arch = None if is_emulated(x, spec) else spec.arch
    data, data_t, scale = _cast(x, [] if amax is None else [amax], None, format.dtype, *layouts, arch)
    return (data, scale), (data_t, scale) if is_transposed_too else None


def has_block_scales(format: Format) -> bool:
    return format.granularity not in ("tensor", "delayed", "row")


def rows_of(operand: Operand, format: Format, rows: slice) -> Operand:
    """With block scales, the range must begin at a multiple of 128, and end at one or beyond the last row."""
    data, scale = operand
    if format.granularity == "1x128":  # with one block, a slice would pass for contiguous and keep its stride
        return data[rows], scale[:, rows].clone(memory_format=torch.contiguous_format)
    return data[rows], scale[rows] if scale.ndim else scale


def _share_a_read(straight: Format, transposed: Format) -> bool:
    mixable = ("row", "tensor")
    is_mix = (
        straight.dtype == transposed.dtype and straight.granularity in mixable and transposed.granularity in mixable
    )
    return is_mix or straight == transposed


def _fused_amaxes(x: torch.Tensor, straight: str | None, transposed: str | None) -> list[torch.Tensor]:
    """Left to the compiler, row maxima fuse into the kernel that makes x. Column maxima would not."""
    if straight not in (None, "tensor", "row") or transposed not in (None, "tensor"):
        return []
    by_row = x.abs().amax(dim=1)
    if straight != "row":
        return [by_row.amax().float()]
    return [by_row.float()] if transposed is None else [by_row.float(), by_row.amax().float()]
