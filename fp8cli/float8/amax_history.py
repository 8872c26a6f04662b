"""The past maxima that delayed scaling goes by: [3, LENGTH], newest first, of input, weight and output gradient.

A forward pass only reads them, and its backward pass adds to them. Recomputing an activation therefore gives the
same values, and evaluation changes nothing. They are no buffer: that would be cast with the model, and broadcast.
"""

from collections.abc import Sequence

import torch

LENGTH = 64
INPUT, WEIGHT, GRADIENT = range(3)


def placed(history: torch.Tensor | None, device: torch.device, emulated: bool) -> torch.Tensor:
    """Never on the meta device: weights may be assigned later, with no call that would move it."""
    if device.type == "meta":
        accelerator = None if emulated else torch.accelerator.current_accelerator(check_available=True)
        device = accelerator or torch.device("cpu")
    with torch.inference_mode(False):
        return torch.zeros(3, LENGTH, dtype=torch.float32, device=device) if history is None else history.to(device)


def of(history: torch.Tensor | None, which: int) -> torch.Tensor | None:
    return None if history is None else history[which]


def remember(history: torch.Tensor | None, seen: Sequence[torch.Tensor | None]) -> None:
    """A maximum that is not finite is left out, as the step that it spoils is skipped."""
    if history is not None:
        newest = torch.stack([history.new_zeros(()) if amax is None else amax for amax in seen])
        history.copy_(torch.cat([newest.nan_to_num(0.0, 0.0)[:, None], history[:, :-1]], dim=1))
