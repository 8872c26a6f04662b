"""Runs the whole model by a plan, and compares its predictions and its gradient with the exact model's."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fp8cli.accuracy.inputs import CheckInputs
from fp8cli.conversion.apply import apply_plan, revert
from fp8cli.conversion.proof import prove_float8_ran
from fp8cli.errors import Fp8Error
from fp8cli.float8.observers import observe_float8
from fp8cli.plans.plan import Plan
from fp8cli.training.batching.batches import Batch

_LOGITS_AT_ONCE = 2**24


class Divergence(NamedTuple):
    """KL(exact || float8) of the predicted distributions, in nats, as a mean over the labelled tokens."""

    kl: float
    error: float  # the standard error of that mean


class Comparison(NamedTuple):
    loss: float
    divergence: Divergence
    gradient_cosine: float
    cosines: dict[torch.Tensor, float]  # of each parameter's gradient


class Reference:
    """The unconverted model's logits and gradients on some batches. They stay on the CPU, to save GPU memory."""

    def __init__(self, inputs: CheckInputs, batches: Sequence[Batch]) -> None:
        self.inputs, self.batches = inputs, batches
        self.labelled = sum(batch.labelled for batch in batches)
        self.loss = 0.0
        self._logits: list[torch.Tensor] = []
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}

    def add(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Store the unconverted model's logits for the next batch, and return that batch's share of the loss."""
        loss = self._share_of_loss(logits, targets)
        if not loss.isfinite():
            raise Fp8Error("The model's loss is not finite even without float8. Look for NaN in its weights.")
        self.loss += loss.item()
        self._logits.append(logits.detach().cpu())
        return loss

    def take_gradients(self) -> None:
        model = self.inputs.model
        self._gradients = {p: p.grad.cpu() for p in model.parameters() if p.grad is not None}
        model.zero_grad(set_to_none=True)

    def divergence(self, plan: Plan) -> Divergence:
        with _converted(self.inputs.model, plan), torch.no_grad():
            return self._run(backward=False)[1]

    def compare(self, plan: Plan) -> Comparison:
        model = self.inputs.model
        with _converted(model, plan), observe_float8() as seen:
            loss, divergence = self._run(backward=True)
            prove_float8_ran(model, plan, seen)
            sums = {p: _inner_products(exact, p.grad) for p, exact in self._gradients.items()}
        cosines = {p: _cosine(values) for p, values in sums.items()}
        return Comparison(loss, divergence, _cosine(sum(sums.values(), torch.zeros(3))), cosines)

    def _share_of_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.float(), targets, reduction="sum") / self.labelled

    def _run(self, backward: bool) -> tuple[float, Divergence]:
        total, by_token, rows, first_row = 0.0, [], [], 0
        for batch, exact in zip(self.batches, self._logits, strict=True):
            logits, targets, row = self.inputs.loss.predict(batch)
            by_token.append(_kl(exact, logits.detach()))
            rows.append(row.cpu() + first_row)
            first_row += len(batch.input_ids)
            loss = self._share_of_loss(logits, targets)
            total += loss.item()
            if backward:
                loss.backward()
        return total, _mean_and_error(torch.cat(by_token), torch.cat(rows))


def exact_predictions(inputs: CheckInputs, batches: Sequence[Batch]) -> Reference:
    """Return a reference that has logits and no gradients."""
    reference = Reference(inputs, batches)
    with torch.no_grad():
        for batch in batches:
            reference.add(*inputs.loss.predict(batch)[:2])
    return reference


@contextlib.contextmanager
def _converted(model: nn.Module, plan: Plan) -> Iterator[None]:
    apply_plan(model, plan)
    try:
        yield
    finally:
        revert(model)
        model.zero_grad(set_to_none=True)


def _kl(exact: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    rows, parts = max(_LOGITS_AT_ONCE // logits.shape[1], 1), []
    for theirs, ours in zip(exact.split(rows), logits.split(rows), strict=True):
        p, q = theirs.to(ours.device).float().log_softmax(1), ours.float().log_softmax(1)
        # Some models mask words with -inf.
        parts.append((p - q).masked_fill_(p == -math.inf, 0.0).mul_(p.exp()).sum(1).clamp_(min=0))
    return torch.cat(parts).cpu().double()


def _mean_and_error(by_token: torch.Tensor, rows: torch.Tensor) -> Divergence:
    """Return the mean KL and its standard error. A row's tokens are correlated, so rows are tried as clusters too."""
    mean, count = by_token.mean(), len(by_token)
    by_row = torch.bincount(rows, weights=by_token - mean)
    variances = [x.square().sum() * len(x) / max(len(x) - 1, 1) for x in (by_row, by_token - mean)]
    return Divergence(mean.item(), torch.stack(variances).max().sqrt().item() / count)


def _inner_products(exact: torch.Tensor, actual: torch.Tensor | None) -> torch.Tensor:
    """Return exact . actual, exact . exact and actual . actual."""
    if actual is None:  # In float8, no token reaches this expert.
        actual = torch.zeros_like(exact)
    a, b = exact.to(actual.device).float(), actual.float()
    return torch.stack([(a * b).sum(), a.square().sum(), b.square().sum()]).cpu().double()


def _cosine(inner_products: torch.Tensor) -> float:
    dot, first, second = inner_products.tolist()
    if not first or not second:
        return float(first == second)
    return min(dot / math.sqrt(first * second), 1.0)
