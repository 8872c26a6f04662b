"""The amax history of delayed scaling: float32 [3, LENGTH], newest first, for input, weight and output gradient.

Only the backward pass writes it, so recomputed activations get the same values, and evaluation changes nothing.
It is not a registered buffer, because a buffer would be cast to the model's dtype and broadcast between ranks.
"""

from collections.abc import Sequence

import torch

LENGTH = 64
INPUT, WEIGHT, GRADIENT = range(3)


def placed(history: torch.Tensor | None, device: torch.device, emulated: bool) -> torch.Tensor:
    """Return `history`, or zeros, on `device`. Avoid meta: weights can be assigned later with no `.to()` call."""
    if device.type == "meta":
        accelerator = None if emulated else torch.accelerator.current_accelerator(check_available=True)
        device = accelerator or torch.device("cpu")
    with torch.inference_mode(False):
        return torch.zeros(3, LENGTH, dtype=torch.float32, device=device) if history is None else history.to(device)


def of(history: torch.Tensor | None, row: int) -> torch.Tensor | None:
    """Return the past amaxes [LENGTH] of INPUT, WEIGHT or GRADIENT, or None without a history."""
    return None if history is None else history[row]


def remember(history: torch.Tensor | None, amaxes: Sequence[torch.Tensor | None]) -> None:
    """Push the newest amaxes of the three tensors. A non-finite one is recorded as zero, as its step is skipped."""
    if history is not None:
        newest = torch.stack([history.new_zeros(()) if amax is None else amax for amax in amaxes])
        history.copy_(torch.cat([newest.nan_to_num(0.0, 0.0)[:, None], history[:, :-1]], dim=1))
