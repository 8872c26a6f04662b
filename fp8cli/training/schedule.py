"""The learning rate of each step, also in a run that was extended after it had finished."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fp8cli.training.config import TrainConfig


class Schedule(NamedTuple):
    config: TrainConfig
    steps: int
    # As in run.json, oldest first: the step `after` which each extension began, and the run's `steps` until then.
    extensions: Sequence[Mapping[str, Any]] = ()

    @property
    def extended_after(self) -> int:
        return int(self.extensions[-1]["after"]) if self.extensions else 0

    @property
    def ramp_steps(self) -> int:
        """The number of steps in which an extension's learning rate moves to that of the longer run."""
        return math.ceil(round(self.config.warmup * (self.steps - self.extended_after), 6))

    def lr_at(self, step: int) -> float:
        """Steps before an extension keep their rates. Later ones ramp from the last of those to the longer run's."""
        planned, after = self.config.lr_at(step, self.steps), self.extended_after
        if not self.extensions or step >= after + max(self.ramp_steps, 1):
            return planned
        earlier = Schedule(self.config, self.extensions[-1]["steps"], self.extensions[:-1])
        if step <= after:
            return earlier.lr_at(step)
        last = earlier.lr_at(after)
        return last + (planned - last) * (step - after) / self.ramp_steps

    def describe_extension(self) -> str:
        after = self.extended_after
        joined = after + max(self.ramp_steps, 1)
        return (
            f"The learning rate was {self.lr_at(after):.3g} at step {after}. It goes to {self.lr_at(joined):.3g} by "
            f"step {joined}, and then follows the {self.config.schedule} schedule of a run of {self.steps} steps"
        )
