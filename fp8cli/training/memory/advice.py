"""Finds the fastest settings that fit a card, for `fp8 inspect --fit` and for a run that is out of memory.

Each candidate is planned as `fp8 train` plans it, so the advice and the run agree.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from fp8cli.errors import UsageError
from fp8cli.planner.fitting import SHARE_OF_LIMIT
from fp8cli.planner.memory import GIB
from fp8cli.planner.planner import PlanRequest
from fp8cli.plans.plan import Plan
from fp8cli.settings import flag
from fp8cli.training.config import StepConfig
from fp8cli.training.step.planning import plan_for_training

_BATCH_SIZES, _MOST_TOKENS = (1, 2, 4, 8, 16, 32, 64), 2**16
_MORE_GPUS = (2, 4, 8)  # on one machine
_AS_FAST = 0.97  # A batch that gains less than this is no reason to change the optimization.
_WORTH_OTHER_NUMERICS = 1.05
_AFTER_A_MISS = 0.9  # of the estimate that ran out of memory


class Setup(NamedTuple):
    changes: dict[str, Any]  # the options that differ from the request's, by name
    plan: Plan
    remark: str = ""

    @property
    def tokens_per_second(self) -> float:
        """The estimate for each GPU."""
        return self.plan.options.tokens / self.plan.prediction.seconds


@dataclass(frozen=True)
class SetupSearch:
    model: PreTrainedModel  # on the meta device
    request: PlanRequest
    config: StepConfig  # Its seq_len is resolved.
    rows: int | None  # If set, each process keeps this many rows a step, through gradient accumulation.
    width: int | None = None  # See `plan_for_training`.
    adapted: Any = None

    def setups(self) -> list[Setup]:
        """Return the fastest setup that fits, and one with other numerics if that is faster. Else try more GPUs."""
        plain, leaner = self._fastest({}), self._leaner()
        if plain and leaner and leaner.tokens_per_second < _WORTH_OTHER_NUMERICS * plain.tokens_per_second:
            return [plain]
        if found := [setup for setup in (plain, leaner) if setup]:
            return found
        counts = (count for count in _MORE_GPUS if count > self.config.processes and self.config.num_machines == 1)
        several = (self._fastest({"processes": count}, f"needs {count} GPUs") for count in counts)
        return [setup] if (setup := next(filter(None, several), None)) else []

    def _leaner(self) -> Setup | None:
        name, value = ("lora_base", "fp8") if self.config.lora else ("optimizer", "adamw-8bit")
        if getattr(self.config, name) == value:
            return None
        with contextlib.suppress(UsageError):  # Not every model and recipe can have a float8 base.
            is_dora = self.adapted and self.adapted.peft_config["default"].use_dora
            return None if is_dora else self._fastest({name: value}, f"{flag(name)} {value} changes the numerics")
        return None

    def _fastest(self, changes: dict[str, Any], remark: str = "") -> Setup | None:
        fitting: list[Setup] = []
        for batch in self._batches():
            config = replace(replace(self.config, global_batch_size=None, grad_accum=None), **changes, **batch)
            plan = plan_for_training(
                self.model, replace(self.request, purpose="inspect"), config, self.width, self.adapted
            )
            if plan.prediction.fit.shortfall and (fitting or not self.rows):  # A larger batch needs more.
                break
            fitting += [] if plan.prediction.fit.shortfall else [Setup(batch | changes, plan, remark)]
        best = max((setup.tokens_per_second for setup in fitting), default=0)
        return next((setup for setup in fitting if setup.tokens_per_second >= _AS_FAST * best), None)

    def _batches(self) -> Iterator[dict[str, Any]]:
        """Yield the batch's options, from the smallest micro-batch up."""
        assert self.config.seq_len
        most = max(_MOST_TOKENS // self.config.seq_len, 1)
        if self.rows is None:
            yield from ({"batch_size": size} for size in _BATCH_SIZES if size <= most)
            return
        for size in (size for size in range(1, min(self.rows, most) + 1) if self.rows % size == 0):
            yield {"batch_size": size, "grad_accum": self.rows // size}


def limit_after_running_out(plan: Plan, device: torch.device) -> float | None:
    """Return a --max-memory to try, or None if the plan had foreseen that the step would not fit."""
    predicted = plan.prediction.memory_gib
    if plan.prediction.fit.shortfall:
        return None
    ours = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() if device.type == "cuda" else math.inf
    # Either other programs hold part of the card, or the estimate was too low.
    limit = ours / GIB if ours / GIB < predicted / SHARE_OF_LIMIT else _AFTER_A_MISS * predicted
    return float(f"{limit * 0.995:.3g}")  # This never rounds up.
