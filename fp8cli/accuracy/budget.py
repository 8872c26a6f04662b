"""Finds the fastest plan whose KL stays within a budget. Only forward GEMMs change, as only they cause KL."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fp8cli.accuracy.compare import Divergence
from fp8cli.plans.recipes import LinearGemms

log = logging.getLogger(__name__)

# Other text must stay within the budget too. A measurement counts with its sampling error, and with what KL
# varies by from one kind of text to another.
STANDARD_ERRORS, HEADROOM = 2, 1.5
# Another scaling must leave at most this share of a layer's KL. A smaller gain is luck in how these weights round.
MATERIAL = 2 / 3
MEASUREMENTS = 8
CLOSE_ENOUGH = 0.92  # of the budget


class Option(NamedTuple):
    """One choice of GEMMs for a layer, with its estimated time and KL."""

    gemms: LinearGemms
    seconds: float
    kl: float


class Step(NamedTuple):
    layer: str
    gemms: LinearGemms
    kl_saved: float
    price: float  # seconds for each nat


def upper_bound(divergence: Divergence) -> float:
    return HEADROOM * divergence.kl + STANDARD_ERRORS * divergence.error


def steps_by_price(options: Mapping[str, Sequence[Option]]) -> list[Step]:
    """Return the changes that take each layer from its first option to bf16, by least time per nat of KL saved."""
    steps: list[Step] = []
    for layer, (current, *others) in options.items():
        while better := [x for x in others if _improves_on(x, current)]:
            prices = [(x.seconds - current.seconds) / max(current.kl - x.kl, 1e-30) for x in better]
            price, chosen = min(zip(prices, better, strict=True), key=lambda pair: (pair[0], pair[1].kl))
            # A layer's own steps must keep their order.
            price = max(price, steps[-1].price) if steps and steps[-1].layer == layer else price
            steps.append(Step(layer, chosen.gemms, current.kl - chosen.kl, price))
            current = chosen
    return sorted(steps, key=lambda step: step.price)


def _improves_on(option: Option, current: Option) -> bool:
    if not current.gemms.forward:
        return False
    return not option.gemms.forward or option.kl < MATERIAL * current.kl


def fewest_steps(
    steps: Sequence[Step], max_kl: float, first_kl: float, measure: Callable[[Sequence[Step]], Divergence]
) -> tuple[Sequence[Step], Divergence]:
    """Search for the fewest steps whose measured KL is within `max_kl`. Estimates and `first_kl` only guide it."""
    # left[n] is the estimated KL after n steps.
    left = list(itertools.accumulate((step.kl_saved for step in reversed(steps)), initial=0.0))[::-1]

    too_few, enough, found = -1, len(steps), None  # all the steps together leave no KL
    count, bound = 0, first_kl
    for _ in range(MEASUREMENTS if max_kl else 0):
        if too_few + 1 == enough:
            break
        guess = (too_few + enough) // 2
        if 0 < bound < math.inf and left[count] > 0:
            # Where the estimates, scaled to the last measurement, put the budget; a little under, to end within it.
            wanted = left[count] / bound * max_kl * (1 + CLOSE_ENOUGH) / 2
            guess = next(number for number, kl in enumerate(left) if kl <= wanted)
        count = min(max(guess, too_few + 1), enough - 1)
        divergence = measure(steps[:count])
        bound = upper_bound(divergence)
        log.info("With %d of %d possible changes, KL is %.4f ±%.4f.", count, len(steps), *divergence)
        if bound <= max_kl:
            enough, found = count, divergence
            if bound >= CLOSE_ENOUGH * max_kl:
                break
        else:
            too_few = count
    return steps[:enough], found or measure(steps)
