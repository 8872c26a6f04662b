"""Tells whether the trainer that is preparing a model has an objective that subtracts log-probabilities."""

import inspect
from typing import Any

# TRL's trainers that fit labels. Its others compare the policy with a reference, a teacher or another answer.
_SUPERVISED = {"SFTTrainer", "RewardTrainer", "PRMTrainer"}


def why_forward_must_be_exact() -> str | None:
    """Look for such a trainer among the callers. A hook would not do, as some subclasses skip TRL's constructor."""
    frame = inspect.currentframe()
    while frame:
        if _subtracts_log_probabilities(caller := frame.f_locals.get("self")):
            return f"{type(caller).__name__} subtracts log-probabilities"
        frame = frame.f_back
    return None


def _subtracts_log_probabilities(caller: Any) -> bool:
    trainers = [cls for cls in type(caller).__mro__ if cls.__name__.endswith("Trainer")]
    if not trainers:
        return False
    of_trl = {cls.__name__ for cls in trainers if cls.__module__.startswith("trl.") and "Base" not in cls.__name__}
    is_orpo = bool(getattr(getattr(caller, "args", None), "orpo_alpha", None))  # axolotl's supervised trainer runs it.
    return bool(of_trl - _SUPERVISED) or getattr(caller, "ref_model", None) is not None or is_orpo
