"""Resolves `--strategy auto` by the memory estimate, and works out each GPU's host memory and traffic."""

import bisect

from fp8cli.errors import UsageError
from fp8cli.planner.fitting import SHARE_OF_LIMIT
from fp8cli.planner.memory import GIB, gathered_bytes, peak_bytes, state_bytes
from fp8cli.planner.workload import Chosen, Workload
from fp8cli.plans.parallel import Footprint, ParallelConfig

USABLE_SHARE = 0.9  # of a card's memory; the rest is for the allocator's slack and the collectives' buffers
MOST_GPUS = 2**14


def footprint(work: Workload, chosen: Chosen, card_gb: float) -> Footprint:
    usable = min(USABLE_SHARE * card_gb, SHARE_OF_LIMIT * (work.options.max_memory or card_gb)) * GIB
    parallel_config, reason = _resolve_strategy(work, chosen, usable)
    if parallel_config.is_sharded and work.options.lora_base == "fp8":
        raise UsageError(
            f"--lora-base fp8 cannot be sharded, and this run would be ({reason}). Leave it out, or use --strategy ddp."
        )
    host = (state_bytes(work, chosen) + 2 * work.trained) / parallel_config.shards * parallel_config.cpu_offload
    traffic = _traffic_bytes(work, chosen, parallel_config)
    fewest = _fewest_gpus(work, chosen, usable)
    return Footprint(parallel_config, reason, round(host / GIB, 2), round(traffic / GIB, 2), fewest)


def _resolve_strategy(work: Workload, chosen: Chosen, usable: float) -> tuple[ParallelConfig, str]:
    asked = work.parallel_config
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


def _fewest_gpus(work: Workload, chosen: Chosen, usable: float) -> int | None:
    def fits(count: int) -> bool:
        strategy = "fsdp" if count > 1 or work.parallel_config.cpu_offload else "single"
        parallel_config = work.parallel_config._replace(processes=count, machines=1, strategy=strategy)
        return peak_bytes(work, chosen, parallel_config) <= usable

    if fits(1):
        return 1
    if work.options.lora_base == "fp8" or not fits(MOST_GPUS):
        return None
    return bisect.bisect_left(range(MOST_GPUS), True, lo=2, key=fits)


def _traffic_bytes(work: Workload, chosen: Chosen, parallel_config: ParallelConfig) -> float:
    """Return the bytes that a GPU sends per step. A ring of n sends (n - 1) / n of a tensor, or twice to all-reduce."""
    gradients = 2 * work.trained
    between_replicas = 2 * (1 - 1 / parallel_config.replicas) * gradients / parallel_config.shards
    if parallel_config.shards == 1:
        return between_replicas
    *blocks, root = gathered_bytes(work, chosen, parallel_config)
    each_pass = 2 * sum(blocks) + root + gradients  # The root stays gathered for the backward pass.
    return between_replicas + work.micro_batches * (1 - 1 / parallel_config.shards) * each_pass
