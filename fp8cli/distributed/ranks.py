"""Joins a run's ranks, and gives them collectives that run on the host, so that none waits for a GPU."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.state import PartialState
from accelerate.utils import patch_environment

from fp8cli.compat.hf_models import reset_accelerate
from fp8cli.distributed.accelerate_config import OVERRULED
from fp8cli.distributed.rank_info import RankInfo
from fp8cli.distributed.watchdog import Failure, Watchdog
from fp8cli.hardware import target

T = TypeVar("T")

# A rank may be this slow, as when it loads the model. The watchdog notices one that has died.
PATIENCE = datetime.timedelta(hours=1)
LONGEST_SILENCE = datetime.timedelta(minutes=5)  # A machine can go off without closing its connections.


@dataclass(frozen=True)
class Ranks:
    """This rank, and collectives over all ranks, which must call each method together. The default is one process."""

    rank: int = 0
    size: int = 1
    host_group: Any = None
    # The watchdog's thread calls these when a rank's failure ends the job.
    before_abort: list[Callable[[], None]] = field(default_factory=list)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def total(self, *numbers: float) -> list[float]:
        return self._reduced(numbers, dist.ReduceOp.SUM)

    def largest(self, *numbers: float) -> list[float]:
        return self._reduced(numbers, dist.ReduceOp.MAX)

    def each(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def broadcast(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.host_group)
        return values[0]

    def wait(self) -> None:
        self.total(0)

    def for_another_thread(self) -> "Ranks":
        """Return these ranks with a group of their own, since two threads' collectives would come in any order."""
        return Ranks(self.rank, self.size, dist.new_group(backend="gloo", timeout=PATIENCE))

    def _reduced(self, numbers: tuple[float, ...], operation: Any) -> list[float]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(values, operation, self.host_group)
        return values.tolist()


@contextlib.contextmanager
def joined(
    rank_info: RankInfo, explain: Callable[[BaseException], Failure], say: Callable[[str], None]
) -> Iterator[Ranks]:
    """Join the process group, and yield the ranks. An error inside ends them all, and each machine prints it once."""
    with _process_group(rank_info):
        ranks = Ranks(rank_info.rank, rank_info.size, dist.new_group(backend="gloo", timeout=PATIENCE))
        if rank_info.size == 1:
            yield ranks
            return

        def before_exit(failure: Failure) -> None:
            if failure.message and rank_info.local_rank == 0:
                say(failure.message)
            for callback in ranks.before_abort:
                callback()

        watchdog = Watchdog(dist.new_group(backend="gloo", timeout=LONGEST_SILENCE), before_exit)
        try:
            yield ranks
        except BaseException as error:
            message, code = explain(error)
            watchdog.end(Failure(message and f"Rank {rank_info.rank}: {message}", code))
        watchdog.end(None)


@contextlib.contextmanager
def _process_group(rank_info: RankInfo) -> Iterator[None]:
    """Create the process group through accelerate, which also selects this rank's GPU."""
    has_gpus = target.count_gpus() > 0
    # accelerate would otherwise set these variables permanently, and warn about the first.
    defaults = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "MASTER_PORT": ""}
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | rank_info.variables
    with patch_environment(**variables, **dict.fromkeys(OVERRULED, "false")):
        reset_accelerate()
        if rank_info.size == 1:  # A single rank needs no address.
            device = (has_gpus and torch.accelerator.current_accelerator()) or "cpu"
            backend = dist.get_default_backend_for_device(device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            PartialState(cpu=not has_gpus, timeout=PATIENCE)
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
            reset_accelerate()
