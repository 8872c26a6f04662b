"""8-bit AdamW moments. Each is a one-byte float: its ratio to the amax of its run of 256 consecutive values.

    first moment                    sign, 4 bits of exponent, 3 of fraction; zero below 2^-15
    root of the second moment       4 bits of exponent, 4 of fraction; never below 2^-15, so that no step explodes

Both are rounded stochastically. The encoding uses integer operations, so it is the same on every device.
"""

import torch
import torch.nn.functional as F

from fp8cli.kernels.layouts import ceil_div

RUN = 256
FIRST_BITS, SECOND_BITS = 3, 4  # bits of fraction
MIN_BITS = (127 - 15) << 23  # the float32 bits of 2^-15


def runs_in(size: int) -> int:
    return ceil_div(size, RUN)


def _as_runs(values: torch.Tensor) -> torch.Tensor:
    return F.pad(values.flatten(), (0, -values.numel() % RUN)).view(-1, RUN)


def _shaped_like(runs: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return runs.flatten()[: tensor.numel()].view(tensor.shape)


def _decoded(codes: torch.Tensor, scales: torch.Tensor, bits: int) -> torch.Tensor:
    ratios = ((_as_runs(codes.int()) << (23 - bits)) + MIN_BITS).view(torch.float32)
    return _shaped_like(ratios * scales[:, None], codes)


def _encoded(magnitudes: torch.Tensor, noise: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    runs = _as_runs(magnitudes)
    scales = runs.amax(1)
    ratios = (runs * torch.where(scales > 1e-37, scales.reciprocal(), 0.0)[:, None]).clamp_(max=1.0)
    dither = (noise & 0xFFFF).int() << (7 - bits)
    return (_shaped_like(ratios, magnitudes).view(torch.int32) - MIN_BITS + dither).clamp_(min=0) >> (23 - bits), scales


def decode(first: torch.Tensor, second: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the first and second moments in float32. `scales` is float32 [runs, 2]."""
    magnitudes = _decoded(first & 0x7F, scales[:, 0], FIRST_BITS).masked_fill_(first & 0x7F == 0, 0.0)
    return torch.where(first >= 0x80, -magnitudes, magnitudes), _decoded(second, scales[:, 1], SECOND_BITS).square_()


def regrouped(first: torch.Tensor, second: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Re-encode moments in runs that start at their first value, rounding to nearest. `scales` is [values, 2]."""
    moment, square = decode(first, second, scales.new_ones(runs_in(first.numel()), 2))
    half = torch.full_like(first, 0x8000, dtype=torch.int32)
    return encode(moment * scales[:, 0].view_as(first), square.sqrt_() * scales[:, 1].view_as(first), (half, half))


def encode(
    moment: torch.Tensor, root: torch.Tensor, noises: tuple[torch.Tensor, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the codes of the first moment and of the root of the second, and their scales [runs, 2]."""
    first, first_scales = _encoded(moment.abs(), noises[0], FIRST_BITS)
    second, second_scales = _encoded(root, noises[1], SECOND_BITS)
    return first + 0x80 * (moment < 0), second, torch.stack([first_scales, second_scales], dim=1)
