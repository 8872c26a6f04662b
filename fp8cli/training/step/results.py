"""Finds where a step stopped being finite."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from fp8cli.distributed.ranks import Ranks
from fp8cli.training.batching.batches import Batch
from fp8cli.training.divergence import NotFinite
from fp8cli.training.optim.adamw import GradientNorms
from fp8cli.training.step.loss import Loss


def non_finite_error(
    step: int,
    loss: Loss,
    batches: Sequence[Batch],
    losses: Sequence[float],
    gradients: GradientNorms,
    ranks: Ranks,
) -> NotFinite:
    """The optimizer skips such a step, so the weights are still those that gave it.

    `batches` are this rank's, and `losses` those of all ranks in turn.
    """
    model = loss.model
    bad = next((index for index, value in enumerate(losses) if not math.isfinite(value)), None)
    if bad is None:
        # Backward runs last layer first, so the last bad gradient is nearest the cause.
        norms = dict(zip(map(id, gradients.parameters), gradients.norms.tolist(), strict=True))
        names = [name for name, p in model.named_parameters() if not math.isfinite(norms.get(id(p), 0.0))]
        what = f"The gradient is not finite at step {step}" + (f", first in {names[-1]}" if names else "")
    else:
        turn, owner = divmod(bad, ranks.size)
        # A sharded model runs only if all ranks run it.
        locations, module = ranks.each((batches[turn].locations, _first_bad_module(loss, batches[turn])))[owner]
        shown = "; ".join(locations[:3]) + ("; ..." if len(locations) > 3 else "")
        what = (
            f"The loss is {losses[bad]} at step {step}, micro-batch {bad + 1}"
            f"{f' ({shown})' if locations else ''}, first in {module}"
        )
    remedy = "Check the model's weights" if step == 1 else "Lower --lr"
    return NotFinite(step, f"{what}. {remedy}; if --recipe bf16 gets past this step, --exclude that layer.")


def _first_bad_module(loss: Loss, batch: Batch) -> str:
    names = {module: name for name, module in loss.model.named_modules()}
    found: list[str] = []

    def check(module: torch.nn.Module, _inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if not found and isinstance(output, torch.Tensor) and not output.isfinite().all():
            found.append(names[module])

    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in names:
            hooks.enter_context(module.register_forward_hook(check))
        loss(batch)
    return found[0] if found else names.get(loss.head, "the loss")
