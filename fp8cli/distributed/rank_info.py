"""Finds out whether a launcher started this process as a rank, and with what settings. Imports no torch."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fp8cli.distributed import accelerate_config, slurm
from fp8cli.errors import UsageError
from fp8cli.settings import flag

log = logging.getLogger(__name__)

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class RankInfo(NamedTuple):
    """A process's rank and the world size, over all machines and on its own."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # For ranks that srun has started. Other launchers set the variables themselves.
    address: str | None = None
    port: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        names = (*_NUMBERS, "MASTER_ADDR", "MASTER_PORT")
        return {name: str(value) for name, value in zip(names, self, strict=True) if value is not None}


def current_rank_info(given: Mapping[str, Any]) -> RankInfo | None:
    """Return this process's rank, or None if no launcher started it as one."""
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        variables = dict(os.environ)
    else:
        variables = {} if given.get("processes") == 1 else slurm.as_rank(os.environ)
    if not variables:
        return None
    variables = {"LOCAL_WORLD_SIZE": variables["WORLD_SIZE"], **variables}
    needed = (*_NUMBERS, *("MASTER_PORT",) * (variables["WORLD_SIZE"] != "1"))
    if wrong := [name for name in needed if not variables.get(name, "").isdecimal()]:
        raise UsageError(f"This process was started as a rank, but {wrong[0]} is not a number. Start it with torchrun.")
    rank, size, local_rank, local_size = (int(variables[name]) for name in _NUMBERS)
    return RankInfo(rank, size, local_rank, local_size, variables.get("MASTER_ADDR"), variables.get("MASTER_PORT"))


def with_launcher_settings(
    given: Mapping[str, Any], config_file: Path | None, rank_info: RankInfo | None
) -> dict[str, Any]:
    """Merge the user's settings over the launcher's or SLURM's, and those over an accelerate config's."""
    if rank_info:
        started = {"processes": rank_info.size, "num_machines": max(rank_info.size // rank_info.local_size, 1)}
        for name, count in started.items():
            if given.get(name, count) != count:
                raise UsageError(f"{flag(name)} is {given[name]}, but the launcher has started {count}. Leave it out.")
        environment = accelerate_config.from_variables(os.environ) | started
    else:
        environment = _slurm_machines(given)
    layers = (accelerate_config.from_file(config_file) if config_file else {}, environment, given)
    settings = {name: value for layer in layers for name, value in layer.items() if value is not None}
    if not rank_info and os.environ.get("WORLD_SIZE", "1") != "1" and "num_machines" not in settings:
        raise UsageError(
            "WORLD_SIZE is set and LOCAL_RANK is not, so this is neither a rank nor one process. "
            "If it counts machines, give --num-machines, --machine-rank and --main-process-ip; or unset it."
        )
    return settings


def _slurm_machines(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the machines of the SLURM job, if this command runs on each of them."""
    if 1 in (given.get("processes"), given.get("num_machines")):
        return {}
    # These flags say that the user starts the command on each machine.
    if given.get("num_machines") or given.get("machine_rank") is not None or slurm.is_on_every_task(os.environ):
        return slurm.machines(os.environ)
    if slurm.has_idle_tasks(os.environ):
        log.warning("No other task of this SLURM job runs this command. To train on all of them, start it with srun.")
    return {}
