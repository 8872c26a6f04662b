"""Chooses the fastest savings that are predicted to fit a step into its memory limit."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fp8cli.planner.memory import GIB, StepMemory
from fp8cli.plans.savings import MemoryFit, Savings

# The estimate may take this share of the limit. The rest is for its error, and for the allocator's slack.
SHARE_OF_LIMIT = 0.96
NEAR_MISS = 1.15  # A step that misses the card's memory by less than the estimate's error is still tried.
TILES = (16384, 8192, 4096, 2048)
_MOST_COUNTS = 32  # In a deep model, only this many numbers of blocks are tried.
_MOMENT_SHARES = 16


class Limits(NamedTuple):
    gpu: float  # bytes
    host: float = math.inf


class Candidate(NamedTuple):
    savings: Savings
    caches_casts: bool
    peak: float


def fit(memory: StepMemory, limits: Limits, seconds: Callable[[Savings, bool], float]) -> tuple[MemoryFit, Candidate]:
    """Return the choice and its peak. `seconds` gives a step's time, from its savings and whether it caches casts."""
    work, asked, limit_gib = memory.work, memory.work.asked_savings, float(f"{limits.gpu / GIB:.4g}")
    usable, plain = SHARE_OF_LIMIT * limits.gpu, Candidate(asked, False, memory.peak(asked))
    # A flag that saves memory shows that the user wants it low, unless a limit says how much may be spent.
    may_spend = work.options.max_memory is not None or not work.options.saves_memory
    if plain.peak <= usable and not (may_spend and asked.checkpointed_blocks):
        candidates = [plain]
    else:
        candidates = list(_candidates(memory, usable, limits.host))
    if may_spend and memory.cast_cache:
        candidates += [x._replace(caches_casts=True, peak=x.peak + memory.cast_cache) for x in candidates]
    if fitting := [x for x in candidates if x.peak <= usable]:
        best = min(fitting, key=lambda x: (seconds(x.savings, x.caches_casts), not x.caches_casts, x.peak))
        return MemoryFit(best.savings, limit_gib, best.savings != asked), best
    leanest = min(candidates, key=lambda x: (x.peak, seconds(x.savings, x.caches_casts)))
    best = leanest if leanest.peak <= NEAR_MISS * limits.gpu else plain
    least = leanest.peak / SHARE_OF_LIMIT / GIB
    shortfall = f"Nothing is predicted to fit in {limit_gib:g} GiB: this step needs at least {least:.3g}. "
    return MemoryFit(best.savings, limit_gib, best.savings != asked, shortfall + _remedy(memory, limits), least), best


def _candidates(memory: StepMemory, usable: float, host: float) -> Iterator[Candidate]:
    """Yield each combination, also with as few moments on the host as will fit, or else with as many as it holds."""
    for savings in _activation_savings(memory):
        peak, room = memory.peak(savings), host - memory.host_bytes(savings)
        if room >= 0:
            yield Candidate(savings, False, peak)
        if peak > usable and memory.moments and room > 0:
            needed = math.ceil((peak - usable) / memory.moments * _MOMENT_SHARES) / _MOMENT_SHARES
            share = min(needed, room / memory.moments, 1.0)
            yield Candidate(savings._replace(host_moments=share), False, peak - share * memory.moments)


def _activation_savings(memory: StepMemory) -> Iterator[Savings]:
    """Yield the combinations that this step can use, and that include what its flags ask for."""
    work, blocks, asked = memory.work, memory.work.blocks, memory.work.asked_savings
    counts = sorted({*range(0, blocks, -(-blocks // _MOST_COUNTS) or 1), blocks})
    tiles = [None, *(tile for tile in TILES if tile < work.tokens)]
    pairs = {(0, count) for count in counts} | {(count, other) for count in counts for other in (0, count, blocks)}
    for checkpointed, recomputed in sorted(pairs):
        if checkpointed < asked.checkpointed_blocks or recomputed < asked.recomputed_mlps:
            continue
        if recomputed and not memory.has_fused_mlps:
            continue
        choices = itertools.product(
            (False, True) if checkpointed and memory.can_keep_attention else (False,),
            (False, True) if checkpointed else (False,),
            [recomputed],
            tiles if recomputed == blocks else [None],
            tiles if work.is_causal else [None],
        )
        yield from (Savings(checkpointed, *choice) for choice in choices)


def _remedy(memory: StepMemory, limits: Limits) -> str:
    """Name an option that would fit. These are never chosen unasked, because they change the numerics."""
    work, usable = memory.work, SHARE_OF_LIMIT * limits.gpu
    options = work.options
    others = {"--optimizer adamw-8bit": (work.with_options(optimizer="adamw-8bit"), memory.chosen)}
    if options.lora and work.fused_gemms and options.forward != "bf16" and not memory.parallel_config.is_sharded:
        # A float8 base converts every layer that it can, whatever the speed.
        unconverted = (
            x.name for x in work.layers if x.kind != "head" and not (x.obstacle or any(memory.chosen[x.name]))
        )
        chosen = {**memory.chosen, **dict.fromkeys(unconverted, min(work.fused_gemms))}
        others["--lora-base fp8"] = (work.with_options(lora_base="fp8"), chosen)
    for flag, other in others.items():
        changed = StepMemory(*other, memory.parallel_config)
        if any(candidate.peak <= usable for candidate in _candidates(changed, usable, limits.host)):
            return f"It would fit with {flag}, which changes the numerics."
    remedies = ["lower --batch-size or --seq-len"] * (memory.at_any_batch < usable)
    remedies += ["add --lora RANK"] * (not options.lora) + ["use more GPUs"]
    return f"To fit, {', or '.join(remedies)}. fp8 inspect --fit lists what fits."
