"""Describes how a run is distributed over its GPUs. Imports no torch."""

from typing import Any, NamedTuple


class ParallelConfig(NamedTuple):
    processes: int = 1
    strategy: str = "auto"  # The planner resolves it to single, ddp, fsdp or hsdp.
    machines: int = 1
    cpu_offload: bool = False
    float8_all_gather: bool = True

    @property
    def is_single(self) -> bool:
        """Whether the run is one process, with no process group."""
        return self.strategy == "single" or (self.processes, self.strategy, self.cpu_offload) == (1, "auto", False)

    @property
    def is_sharded(self) -> bool:
        return self.strategy in ("fsdp", "hsdp")

    @property
    def shards(self) -> int:
        return {"fsdp": self.processes, "hsdp": self.processes // self.machines}.get(self.strategy, 1)

    @property
    def replicas(self) -> int:
        return self.processes // self.shards


class Footprint(NamedTuple):
    """A resolved parallel config, the reason for it, and what it costs each GPU."""

    parallel_config: ParallelConfig = ParallelConfig(strategy="single")
    reason: str = ""
    host_gib: float = 0.0  # Offloaded to pinned host memory.
    traffic_gib: float = 0.0  # Sent in one step.
    fewest_gpus: int | None = 1  # None if no number is enough.

    def to_dict(self) -> dict[str, Any]:
        facts = {name: getattr(self.parallel_config, name) for name in ("processes", "strategy", "shards")}
        costs = {"host_memory_gib": self.host_gib, "traffic_gib": self.traffic_gib, "fewest_gpus": self.fewest_gpus}
        return facts | {"strategy_reason": self.reason} | costs

    def __str__(self) -> str:
        config = self.parallel_config
        text = {"single": "No strategy", "ddp": "DDP"}.get(config.strategy, "FSDP2")
        text += f" on {config.processes} process{'es' * (config.processes > 1)}"
        text += f", as {config.replicas} replicas of {config.shards} shards" * (config.strategy == "hsdp")
        return f"{text}{', offloaded to the CPU' * config.cpu_offload}: {self.reason}"
