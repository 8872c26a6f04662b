"""Tells a diverged run from one that is only noisy. docs/guarantees.md states the rule for users."""

import math
import statistics
from collections import deque

from fp8cli.errors import Fp8Error

# A loss is high if it exceeds its reference by this ratio and by this margin in nats. The margin matters near zero.
RATIO, MARGIN = 1.5, 1.0
# A spike that ends within this many steps, or this share of the run if that is more, is no divergence.
LEAST_PATIENCE, PATIENCE_SHARE = 30, 0.05
# The loss before and after a run is measured on this share of the run's rows, within these bounds.
SAMPLE_SHARE, FEWEST_SAMPLE_ROWS, MOST_SAMPLE_ROWS = 1 / 16, 8, 64
# The weights' amax may grow by this factor, counting from at least 1. Huge weights can overflow a norm, which then
# gives zeros, and so a loss that looks like an untrained model's.
MOST_GROWTH = 1000.0


class Diverged(Fp8Error):
    """The weights are no longer worth saving."""

    def __init__(self, step: int, message: str) -> None:
        super().__init__(message)
        self.step = step


class NotFinite(Diverged):
    """A step's loss or gradient is NaN or infinite."""


def sample_size(rows_in_run: int) -> int:
    return min(max(int(rows_in_run * SAMPLE_SHARE), FEWEST_SAMPLE_ROWS), MOST_SAMPLE_ROWS)


def is_high(loss: float, reference: float) -> bool:
    return not loss <= max(RATIO * reference, reference + MARGIN)


def diverged(step: int, evidence: str) -> Diverged:
    remedy = "Lower --lr, or raise --warmup; if --recipe bf16 does not diverge, look at the layers with fp8 check"
    return Diverged(step, f"The run diverged at step {step}: {evidence}. {remedy}.")


def check_weights(step: int, amax: float, name: str, initial_amax: float) -> None:
    """Raise `Diverged` if the largest trained weight, which is in the parameter `name`, is not finite or is huge."""
    if math.isinf(amax):
        raise diverged(step, f"{name} is not finite")
    if amax > MOST_GROWTH * max(initial_amax, 1.0):
        raise diverged(step, f"{name} has grown to {amax:.3g}, where no weight was above {initial_amax:.3g}")


class LossMonitor:
    """Follows the loss of each step. All ranks see the same losses, and so come to the same verdict."""

    def __init__(self, steps: int) -> None:
        self.initial_loss = math.inf
        self.patience = max(LEAST_PATIENCE, int(steps * PATIENCE_SHARE))
        self._best = self.initial_loss  # This falls to the lowest mean over `patience` steps.
        self._losses: deque[float] = deque(maxlen=self.patience)
        self._last_step = 0
        self._last_healthy = 0  # the last step whose loss was not high

    @property
    def good_until(self) -> int:
        """The last step whose weights are known to be healthy. A step's loss shows the weights before its update."""
        return self._last_healthy - 1

    def begin(self, initial_loss: float) -> None:
        """Set the untrained model's loss on the sample of rows as the reference, unless it is not finite."""
        self.initial_loss = self._best = initial_loss if math.isfinite(initial_loss) else math.inf

    def observe(self, step: int, loss: float) -> None:
        self._last_step = step
        if not is_high(loss, self._best):
            self._last_healthy = step
        self._losses.append(loss)
        if step % self.patience == 0 and len(self._losses) == self.patience:
            self._best = min(self._best, statistics.fmean(self._losses))

    def check_steps(self) -> None:
        """Raise `Diverged` if the loss has been high for too long."""
        if self._last_step - self._last_healthy >= self.patience:
            raise diverged(self._last_healthy + 1, f"{self._rise}, and has stayed high for {self.patience} steps")

    def with_earlier_rise(self, error: NotFinite) -> Diverged:
        """Return the error to report for an overflow. If the loss was already high, the run diverged when it rose."""
        if self._last_step == self._last_healthy:
            return error
        step = self._last_healthy + 1
        return Diverged(step, f"The run diverged at step {step}: {self._rise}. {error}")

    @property
    def _rise(self) -> str:
        return f"the loss rose from {self._best:.3g} to {self._losses[-1]:.3g}"

    def check_result(self, steps: int, final_loss: float) -> None:
        """Raise `Diverged` if the trained model is far worse on the sample of rows than the untrained one was."""
        if is_high(final_loss, self.initial_loss):
            rise = f"was {self.initial_loss:.3g} before, and is now {final_loss:.3g}"
            raise diverged(min(self._last_healthy + 1, steps), f"the loss on rows of the training data {rise}")
        self._last_healthy = steps + 1
