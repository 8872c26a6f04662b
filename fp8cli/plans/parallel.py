"""How a run lies over its GPUs. Imports no torch."""

from typing import Any, NamedTuple


class ParallelConfig(NamedTuple):
    processes: int = 1
    strategy: str = "auto"  # once settled: single, ddp, fsdp or hsdp
    machines: int = 1
    cpu_offload: bool = False
    float8_all_gather: bool = True

    @property
    def is_single(self) -> bool:
        """One process, with no process group."""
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
    """A settled spread, and what it costs each GPU."""

    parallel_config: ParallelConfig = ParallelConfig(strategy="single")
    reason: str = ""
    host_gib: float = 0.0  # offloaded
    traffic_gib: float = 0.0  # sent in a step
    fewest_gpus: int | None = 1  # None if no number is enough

    def to_dict(self) -> dict[str, Any]:
        facts = {name: getattr(self.parallel_config, name) for name in ("processes", "strategy", "shards")}
        costs = {"host_memory_gib": self.host_gib, "traffic_gib": self.traffic_gib, "fewest_gpus": self.fewest_gpus}
        return facts | {"strategy_reason": self.reason} | costs

    def __str__(self) -> str:
        parallel_config = self.parallel_config
        how = {"single": "No strategy", "ddp": "DDP"}.get(parallel_config.strategy, "FSDP2")
        how += f" on {parallel_config.processes} process{'es' * (parallel_config.processes > 1)}"
        how += f", as {parallel_config.replicas} replicas of {parallel_config.shards} shards" * (
            parallel_config.strategy == "hsdp"
        )
        return f"{how}{', offloaded to the CPU' * parallel_config.cpu_offload}: {self.reason}"
