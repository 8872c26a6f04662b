"""Follows a run's evaluations, to find its best step and to stop it once it no longer improves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Measures = dict[str, float | None]  # `eval_loss` and, for a classifier, `eval_accuracy`; None if not finite


@dataclass
class EvaluationHistory:
    """Checkpoints hold these fields, so that a resumed run comes to the same verdicts."""

    last_step: int = 0
    last: Measures = field(default_factory=dict)
    best_step: int = 0  # This stays 0 until a step has a finite held-out loss.
    best: Measures = field(default_factory=dict)
    misses: int = 0  # the evaluations since the best one

    @classmethod
    def of_finished(cls, record: Mapping[str, Any], step: int) -> "EvaluationHistory":
        """Return what the run.json of a finished run tells. Its saved weights are those of `step`."""
        saved = {name: record[name] for name in ("eval_loss", "eval_accuracy") if name in record}
        best_step = record.get("best_step", step if saved.get("eval_loss") is not None else 0)
        return cls(step, saved, best_step, saved if best_step == step else {"eval_loss": record.get("best_eval_loss")})

    def observe(self, step: int, measures: Measures) -> None:
        self.last_step, self.last = step, measures
        if _loss(measures) < _loss(self.best):
            self.best_step, self.best, self.misses = step, measures, 0
        else:
            self.misses += 1


def _loss(measures: Measures) -> float:
    loss = measures.get("eval_loss")
    return math.inf if loss is None else loss
