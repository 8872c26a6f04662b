"""The processes of one run, and what they settle among themselves on the host, so that no GPU is waited for."""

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

# For a rank that is slow, as in loading. One that dies is noticed by the lifeline.
PATIENCE = datetime.timedelta(hours=1)
LONGEST_SILENCE = datetime.timedelta(minutes=5)  # from a machine that went off without closing its connections


@dataclass(frozen=True)
class Ranks:
    """By default, one process on its own. All ranks must call each method together."""

    rank: int = 0
    size: int = 1
    host_group: Any = None
    # Called from another thread when the job is ended by a rank's failure.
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

    def of_main(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.host_group)
        return values[0]

    def wait(self) -> None:
        self.total(0)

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
    """An error inside ends the job: the first rank of each machine says it, and all exit."""
    with _process_group(rank_info):
        ranks = Ranks(rank_info.rank, rank_info.size, dist.new_group(backend="gloo", timeout=PATIENCE))
        if rank_info.size == 1:
            yield ranks
            return

        def last_words(failure: Failure) -> None:
            if failure.message and rank_info.local_rank == 0:
                say(failure.message)
            for callback in ranks.before_abort:
                callback()

        watchdog = Watchdog(dist.new_group(backend="gloo", timeout=LONGEST_SILENCE), last_words)
        try:
            yield ranks
        except BaseException as error:
            message, code = explain(error)
            watchdog.end(Failure(message and f"Rank {rank_info.rank}: {message}", code))
        watchdog.end(None)


@contextlib.contextmanager
def _process_group(rank_info: RankInfo) -> Iterator[None]:
    """accelerate makes it, and gives this process its GPU."""
    has_gpus = target.count_gpus() > 0
    # accelerate would set these for good, and warn of the first.
    defaults = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "MASTER_PORT": ""}
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | rank_info.variables
    with patch_environment(**variables, **dict.fromkeys(OVERRULED, "false")):
        reset_accelerate()
        if rank_info.size == 1:  # it needs no address
            backend = dist.get_default_backend_for_device(
                (has_gpus and torch.accelerator.current_accelerator()) or "cpu"
            )
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            PartialState(cpu=not has_gpus, timeout=PATIENCE)
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
            reset_accelerate()
