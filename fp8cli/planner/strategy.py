"""Settles `--strategy auto` by the memory estimate, and works out what a spread costs each GPU."""

from collections.abc import Mapping

from fp8cli.errors import UsageError
from fp8cli.planner.memory import GIB, gathered_bytes, peak_bytes, state_bytes
from fp8cli.planner.workload import Workload
from fp8cli.plans.parallel import Footprint, Spread
from fp8cli.plans.recipes import Products

USABLE_SHARE = 0.9  # of a card's memory; the rest is for the allocator's slack and the collectives' buffers
MOST_GPUS = 2**14


def footprint(work: Workload, chosen: Mapping[str, Products], card_gb: float) -> Footprint:
    usable = USABLE_SHARE * card_gb * GIB
    spread, reason = _settled(work, chosen, usable)
    if spread.is_sharded and work.options.lora_base == "fp8":
        raise UsageError(
            f"--lora-base fp8 cannot be sharded, and this run would be ({reason}). Leave it out, or use --strategy ddp."
        )
    host = (state_bytes(work, chosen) + 2 * work.trained) / spread.shards * spread.cpu_offload
    traffic = _traffic_bytes(work, chosen, spread)
    return Footprint(spread, reason, round(host / GIB, 2), round(traffic / GIB, 2), _fewest(work, chosen, usable))


def _settled(work: Workload, chosen: Mapping[str, Products], usable: float) -> tuple[Spread, str]:
    asked = work.spread
    if asked.is_single:
        return asked._replace(strategy="single"), "there is one process"
    if asked.strategy != "auto":
        return asked, "it was asked for"
    if asked.cpu_offload:
        return asked._replace(strategy="fsdp"), "--cpu-offload needs it"
    replicated = asked._replace(strategy="ddp")
    needed = peak_bytes(work, chosen, replicated)
    figures = f"a whole copy takes about {needed / GIB:.1f} GiB, and a GPU has {usable / GIB:.1f} to use"
    return (replicated if needed <= usable else asked._replace(strategy="fsdp")), figures


def _fewest(work: Workload, chosen: Mapping[str, Products], usable: float) -> int | None:
    def fits(count: int) -> bool:
        is_sharded = count > 1 or work.spread.cpu_offload
        spread = work.spread._replace(processes=count, machines=1, strategy="fsdp" if is_sharded else "single")
        return peak_bytes(work, chosen, spread) <= usable

    if fits(1):
        return 1
    too_few, enough = 1, MOST_GPUS
    if work.options.lora_base == "fp8" or not fits(enough):
        return None
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if fits(middle) else (middle, enough)
    return enough


def _traffic_bytes(work: Workload, chosen: Mapping[str, Products], spread: Spread) -> float:
    """Over a ring of n, a gather or a scatter sends (n - 1) / n of a tensor, and an all-reduce twice that."""
    gradients = 2 * work.trained
    between_replicas = 2 * (1 - 1 / spread.replicas) * gradients / spread.shards
    if spread.shards == 1:
        return between_replicas
    *blocks, root = gathered_bytes(work, chosen, spread)
    each_pass = 2 * sum(blocks) + root + gradients  # the root stays gathered for the backward pass
    return between_replicas + work.micro_batches * (1 - 1 / spread.shards) * each_pass
