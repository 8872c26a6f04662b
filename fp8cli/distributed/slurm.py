"""What SLURM's variables say of a job. Imports no torch."""

import re
from collections.abc import Mapping
from typing import Any

_FIRST_PORT, _PORTS = 20000, 10000
_FIRST_SPECIAL_STEP = 2**32 - 16  # a batch script and an interactive shell count as steps too


def machines(variables: Mapping[str, str]) -> dict[str, Any]:
    """As settings; none for a job on one machine."""
    count = _number(variables, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1
    if count == 1:
        return {}
    return {"num_machines": count, "machine_rank": _number(variables, "SLURM_NODEID"), **_meeting_point(variables)}


def is_under_srun(variables: Mapping[str, str]) -> bool:
    step = _number(variables, "SLURM_STEP_ID")
    return step is not None and step < _FIRST_SPECIAL_STEP


def as_rank(variables: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables, if srun has started several tasks on each machine. Those are the ranks already."""
    tasks, count = _number(variables, "SLURM_STEP_NUM_TASKS") or 1, _number(variables, "SLURM_STEP_NUM_NODES") or 1
    if tasks <= count:
        return {}
    address, port = _meeting_point(variables).values()
    place = {"RANK": variables.get("SLURM_PROCID"), "LOCAL_RANK": variables.get("SLURM_LOCALID"), "WORLD_SIZE": tasks}
    place |= {"LOCAL_WORLD_SIZE": tasks // count, "MASTER_ADDR": address, "MASTER_PORT": port}
    return {name: str(value) for name, value in place.items() if value is not None}


def first_host(hosts: str) -> str:
    """Of a list such as `rack[1-2]-gpu[07-09,12],login`."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", hosts).partition(",")[0]


def _meeting_point(variables: Mapping[str, str]) -> dict[str, Any]:
    lists = (variables.get(name) for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
    address = variables.get("MASTER_ADDR") or first_host(next(filter(None, lists), "")) or None
    # Jobs that share a machine must not share a port.
    port = _number(variables, "MASTER_PORT") or _FIRST_PORT + (_number(variables, "SLURM_JOB_ID") or 0) % _PORTS
    return {"main_process_ip": address, "main_process_port": port}


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    return next((int(variables[name]) for name in names if variables.get(name, "").isdecimal()), None)
