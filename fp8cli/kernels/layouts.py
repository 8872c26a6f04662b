"""The outputs of a cast: padded float8 copies of an [R, C] tensor, straight (row-major) and transposed, with scales.

A copy's granularity says which of its elements share a scale. For a copy [rows, K], with K the contracted size:

    tensor        all of them                   float32 []
    delayed       all of them, by past amaxes   float32 []
    row           each row                      float32 [rows, 1]
    1x128         128 along K                   float32 [K / 128, rows]
    128x128       a square                      float32 [rows / 128, K / 128 rounded up to 4]
    mx            32 along K                    e8m0 as uint8 [rows, K / 32]
    mx-swizzled   the same, in NVIDIA's order   e8m0 as uint8 [rows rounded up to 128, K / 32 rounded up to 4]
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8cli.hardware.archs import MULTIPLE

BLOCK = 128
MX_BLOCK = 32
SCALES_ALIGNED = 4

# A GEMM operand: padded float8 data, and the scales that dequantize it.
Operand = tuple[torch.Tensor, torch.Tensor]

# The results of a cast, by granularity. data * scale dequantizes. A copy that was not requested is empty.
#   tensor: (straight, transposed, scale)
#   delayed: (straight, transposed, scale, the input's own amax)
#   the others: (straight, transposed, straight scale, transposed scale)
Cast = tuple[torch.Tensor, ...]


class Layouts(NamedTuple):
    """The copies that a cast writes. Rp and Cp are R and C rounded up to `multiple`."""

    straight: bool  # [R, Cp]
    transposed: bool  # [Cp, Rp]
    pad_rows: bool = False  # straight is [Rp, Cp], as the second operand of a GEMM needs
    multiple: int = MULTIPLE
    granularities: tuple[str, str] = ("tensor", "tensor")  # equal, or one `row` and one `tensor`

    def shapes(self, rows: int, cols: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        padded_rows, padded_cols = padded(rows, self.multiple), padded(cols, self.multiple)
        return (
            (padded_rows if self.pad_rows else rows, padded_cols) if self.straight else (0,),
            (padded_cols, padded_rows) if self.transposed else (0,),
        )


# Triton has these two as well, but its versions take microseconds on the host, and a block calls them dozens of times.
def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def padded(size: int, multiple: int = MULTIPLE) -> int:
    return (size + multiple - 1) // multiple * multiple


def row_tiles(rows: int, most: int | None) -> list[slice]:
    """Split rows into tiles of `most`, and a last one of the rest."""
    return [slice(start, start + (most or rows)) for start in range(0, rows, most or rows)]


def scale_shape(granularity: str, rows: int, inner: int) -> tuple[int, ...]:
    """Return the shape of the scales of a padded copy [rows, inner], as in the table above."""
    match granularity:
        case "row":
            return (rows, 1)
        case "1x128":
            return (inner // BLOCK, rows)
        case "128x128":
            return (rows // BLOCK, padded(inner // BLOCK, SCALES_ALIGNED))
        case "mx":
            return (rows, inner // MX_BLOCK)
        case "mx-swizzled":
            return (padded(rows, BLOCK), padded(inner // MX_BLOCK, SCALES_ALIGNED))
    return ()


def scale_dtype(granularity: str) -> torch.dtype:
    """Return the dtype of the scales. MX scales are stored as bytes, because compilers and most ops reject e8m0."""
    return torch.uint8 if granularity.startswith("mx") else torch.float32


def empty_cast(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts) -> Cast:
    """Allocate the results of casting `x`."""
    shapes = layouts.shapes(*x.shape)
    copies = (x.new_empty(shapes[0], dtype=dtype), x.new_empty(shapes[1], dtype=dtype))
    if layouts.granularities == ("tensor", "tensor"):
        return (*copies, x.new_empty((), dtype=torch.float32))
    scales = (
        x.new_empty(scale_shape(granularity, *shape) if len(shape) == 2 else (), dtype=scale_dtype(granularity))
        for granularity, shape in zip(layouts.granularities, shapes, strict=True)
    )
    return (*copies, *scales)


def empty_by_row(like: torch.Tensor, rows: int, cols: int, dtype: torch.dtype) -> Operand:
    return like.new_empty((rows, cols), dtype=dtype), like.new_empty((rows, 1), dtype=torch.float32)


def zero_padded(source: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a contiguous matrix of `shape`: `source`, with zeros below it and to its right."""
    if source.shape != shape:
        # Few ops take float8, but a zero byte is zero in every format.
        bits = source.view(torch.uint8) if source.itemsize == 1 else source
        source = F.pad(bits, (0, shape[1] - source.shape[1], 0, shape[0] - source.shape[0])).view(source.dtype)
    # A single row counts as contiguous with any stride. The flat view resets that stride.
    return source.contiguous().view(-1).view(shape)


def lay_out(data: torch.Tensor, layouts: Layouts) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the padded, contiguous straight and transposed copies of `data`."""
    straight, transposed = layouts.shapes(*data.shape)
    return (
        zero_padded(data, straight) if layouts.straight else data.new_empty(0),
        zero_padded(data.t(), transposed) if layouts.transposed else data.new_empty(0),
    )


def swizzled(scales: torch.Tensor) -> torch.Tensor:
    """Reorder MX scales for NVIDIA: tile by tile of 128 x 4, with (r, c) at r % 32 * 16 + r // 32 * 4 + c in each."""
    rows, cols = scales.shape
    return scales.view(rows // BLOCK, 4, 32, cols // 4, 4).transpose(1, 3).reshape(rows, cols)


def unswizzled(scales: torch.Tensor) -> torch.Tensor:
    """Undo `swizzled`."""
    rows, cols = scales.shape
    return scales.view(rows // BLOCK, cols // 4, 32, 4, 4).transpose(1, 3).reshape(rows, cols)


def dequantized(data: torch.Tensor, scale: torch.Tensor, granularity: str) -> torch.Tensor:
    """Return the float32 values of one float8 copy."""
    rows, inner = data.shape
    if granularity == "1x128":
        scale = scale.t()
    elif granularity == "128x128":
        scale = scale[:, : inner // BLOCK].repeat_interleave(BLOCK, dim=0)
    elif granularity.startswith("mx"):
        scale = unswizzled(scale)[:rows, : inner // MX_BLOCK] if granularity == "mx-swizzled" else scale
        scale = scale.view(torch.float8_e8m0fnu).float()
    else:
        return data.float().mul_(scale)
    return data.float().view(rows, scale.shape[1], -1).mul_(scale[..., None]).view(rows, inner)
