"""The ways in which a step trades time for GPU memory without changing its numerics. Imports no torch."""

from typing import Any, NamedTuple


class Savings(NamedTuple):
    """Counts are of blocks, from the first on: the backward pass reaches those last, when most memory is free again."""

    checkpointed_blocks: int = 0  # These save only their input.
    keeps_attention: bool = False  # They also save attention's output, and so do not recompute it.
    offloads_activations: bool = False  # What they save waits in pinned host memory.
    recomputed_mlps: int = 0  # These blocks' fused MLPs do not save gate and up.
    mlp_tile: int | None = None  # Those MLPs take this many tokens at a time.
    loss_tile: int | None = None  # Likewise for the gradients of the head and the loss.
    host_moments: float = 0.0  # This share of AdamW's moments stays in pinned host memory.

    def __str__(self) -> str:
        def blocks(count: int) -> str:
            return f"{count} block{'s' * (count > 1)}"

        checkpointed = f"{blocks(self.checkpointed_blocks)} checkpointed"
        parts = {
            checkpointed + ", but for attention" * self.keeps_attention: self.checkpointed_blocks,
            "their activations on the host": self.offloads_activations,
            f"the MLP recomputed in {blocks(self.recomputed_mlps)}": self.recomputed_mlps,
            f"MLPs tiled by {self.mlp_tile} tokens": self.mlp_tile,
            f"the loss tiled by {self.loss_tile} tokens": self.loss_tile,
            f"{self.host_moments:.0%} of AdamW's moments on the host": self.host_moments,
        }
        return "; ".join(text for text, is_used in parts.items() if is_used) or "nothing recomputed or offloaded"


class MemoryFit(NamedTuple):
    """The savings that a step gets under a limit on each GPU's memory."""

    savings: Savings = Savings()
    limit_gib: float = 0.0  # This is 0 where the training loop is not ours.
    is_chosen: bool = False  # The savings differ from what the flags asked for.
    shortfall: str | None = None  # If nothing is predicted to fit, this says so, and what would.
    least_gib: float | None = None  # In that case, this is the lowest limit that would do.

    def to_dict(self) -> dict[str, Any]:
        return {
            "limit_gib": self.limit_gib,
            "fits": self.shortfall is None,
            "least_gib": self.least_gib,
            **self.savings._asdict(),
        }
