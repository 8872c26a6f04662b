"""The down projections A of the LoRA adapters that share an input, and their dropout.

Without dropout, all of them are one GEMM. With it, each adapter has a mask of its own, as in peft, and so a GEMM too.
`kernels` is always the module `kernels.lora.low_rank`, or its Triton version.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch

from fp8cli.kernels.layouts import Operand
from fp8cli.kernels.lora.low_rank import Mask

Masks = Sequence[tuple[slice, Mask | None]]  # each adapter's part of the ranks, and the mask on its input
Input = tuple[torch.Tensor, torch.Tensor | None]  # [T, I], with a scale if it is float8
_NO_DROPOUT: Masks = [(slice(None), None)]


class LoraTerm(NamedTuple):
    """The factors of the adapters' term of grad_input."""

    grad_hidden: torch.Tensor  # [T, all ranks]
    lora_a: torch.Tensor  # [all ranks, I]
    masks: Masks | None


def draw_masks(ranks: Sequence[int], probabilities: Sequence[float], device: torch.device) -> Masks | None:
    """Draw the seeds from the device's generator, which checkpointing restores and a CUDA graph advances."""
    if not any(probabilities):
        return None
    masks = []
    for index, probability in enumerate(probabilities):
        seed = torch.randint(2**30, (), dtype=torch.int32, device=device)
        masks.append((slice(sum(ranks[:index]), sum(ranks[: index + 1])), Mask(seed, probability)))
    return masks


def from_row(masks: Masks | None, row: int) -> Masks | None:
    """Return the masks of the tokens from this row on. A row's mask depends on its sum with the seed."""
    return masks and [(ranks, mask and mask._replace(seed=mask.seed + row)) for ranks, mask in masks]


def choose_input(x: torch.Tensor | None, x8: Operand, lora_a: torch.Tensor, masks: Masks | None) -> Input:
    """Return what the adapters read: x itself if it exists, and else its cast. The kernels that mask need the cast."""
    return (x, None) if x is not None and x.dtype == lora_a.dtype and not masks else x8


def down(kernels: ModuleType, x: Input, lora_a: torch.Tensor, masks: Masks | None) -> torch.Tensor:
    """Return dropout(x) @ A.T, as [T, all ranks]."""
    if x[1] is None:
        return x[0] @ lora_a.t()
    return _joined([kernels.shrink(x, lora_a[ranks], mask=mask) for ranks, mask in masks or _NO_DROPOUT], 1)


def down_gradient(kernels: ModuleType, x: Input, term: LoraTerm) -> torch.Tensor:
    """Return the gradient of A, as [all ranks, I]."""
    if x[1] is None:
        return term.grad_hidden.t() @ x[0]
    masks = term.masks or _NO_DROPOUT
    return _joined([kernels.outer(term.grad_hidden[:, ranks], x, mask=mask) for ranks, mask in masks], 0)


def add_input_gradient(kernels: ModuleType, grad_input: torch.Tensor, term: LoraTerm) -> None:
    for ranks, mask in term.masks or _NO_DROPOUT:
        kernels.expand(grad_input, term.grad_hidden[:, ranks], term.lora_a[ranks], mask=mask)


def _joined(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
