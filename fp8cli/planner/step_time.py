"""Estimates a step's time under any savings, from its time with every block treated alike."""

from collections.abc import Callable
from typing import NamedTuple

from fp8cli.planner.fast_path import why_savings_forbid
from fp8cli.planner.memory import MOMENT_BYTES
from fp8cli.planner.workload import Workload
from fp8cli.plans.savings import Savings

# Bytes per second each way over PCIe 5: for copies, and for AdamW's kernel, which reads and writes the host's memory.
COPY_RATE, STREAMING_RATE = 50e9, 42e9
OFFLOAD_SECONDS = 100e-6  # for each block, even if its copies are hidden
TILE_SECONDS = 250e-6  # Each further tile of an MLP or of the loss adds small kernels, and GEMMs that end unevenly.


class StepTime(NamedTuple):
    """All times are per micro-batch."""

    work: Workload
    # The GPU's and the host's seconds, by whether blocks are checkpointed, MLPs recomputed, and casts cached.
    uniform: Callable[[bool, bool, bool], tuple[float, float]]
    has_graph: bool
    attention_forward: float
    bandwidth: float

    def seconds(self, savings: Savings, caches_casts: bool) -> float:
        gpu, has_graph = self.gpu(savings, caches_casts), self.has_graph and not why_savings_forbid(self.work, savings)
        return gpu if has_graph else max(gpu, self.host(savings))

    def host(self, savings: Savings) -> float:
        return self._mixed(savings, False, of_host=True)

    def gpu(self, savings: Savings, caches_casts: bool) -> float:
        work, seconds = self.work, self._mixed(savings, caches_casts, of_host=False)
        checkpointed = savings.checkpointed_blocks / max(work.blocks, 1)
        seconds -= self.attention_forward * checkpointed * savings.keeps_attention
        stream = 2 * work.tokens * work.width
        if savings.offloads_activations:  # The forward pass is the shorter, and may wait for its copies.
            forward = self.uniform(True, False, False)[0] - self.uniform(False, False, False)[0]
            copies = stream * work.depth * (1 + savings.keeps_attention) / COPY_RATE
            seconds += checkpointed * (max(copies - forward, 0) + OFFLOAD_SECONDS * work.depth)
        if savings.mlp_tile:
            seconds += work.depth * (TILE_SECONDS * (work.tokens / savings.mlp_tile - 1) + 4 * stream / self.bandwidth)
        if savings.loss_tile:  # Each tile casts the head's weight, and adds to its gradient.
            seconds += (TILE_SECONDS + 10 * work.head_weights / self.bandwidth) * (work.tokens / savings.loss_tile - 1)
        moments = savings.host_moments * MOMENT_BYTES[work.options.optimizer] * work.trained
        return seconds + moments / work.parallel_config.shards / STREAMING_RATE / work.micro_batches

    def _mixed(self, savings: Savings, caches_casts: bool, of_host: bool) -> float:
        blocks, both = max(self.work.blocks, 1), min(savings.checkpointed_blocks, savings.recomputed_mlps)
        counts = {
            (True, True): both,
            (True, False): savings.checkpointed_blocks - both,
            (False, True): savings.recomputed_mlps - both,
            (False, False): blocks - max(savings.checkpointed_blocks, savings.recomputed_mlps),
        }
        used = ((kind, count) for kind, count in counts.items() if count)
        return sum(count / blocks * self.uniform(*kind, caches_casts)[of_host] for kind, count in used)
