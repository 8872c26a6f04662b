"""Reads a job from SLURM's variables, and tells whether srun started this command on every task. Imports no torch."""

import os
import re
from collections.abc import Mapping
from typing import Any

_FIRST_PORT, _PORTS = 20000, 10000
_FIRST_SPECIAL_STEP = 2**32 - 16  # A batch script and salloc's shell get step ids from here up.


def machines(variables: Mapping[str, str]) -> dict[str, Any]:
    """Return the launch settings of a job on several machines, or nothing for a job on one."""
    count = _number(variables, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1
    if count == 1:
        return {}
    return {"num_machines": count, "machine_rank": _number(variables, "SLURM_NODEID"), **_rendezvous(variables)}


def is_on_every_task(variables: Mapping[str, str]) -> bool:
    """Return whether every task runs this command. In a batch script, salloc or `srun --pty`, no other task does."""
    step, task = _number(variables, "SLURM_STEP_ID"), _number(variables, "SLURM_TASK_PID")
    if step is None or step >= _FIRST_SPECIAL_STEP or (task and _is_batch_script(task)):
        return False
    # Only the first task gets the terminal. The others' shells read /dev/null, and exit.
    has_pty = "SLURM_PTY_PORT" in variables and not _number(variables, "SLURM_PROCID")
    return not has_pty or bool(task and _runs_own_command(task))


def _runs_own_command(task: int) -> bool:
    """Return whether the task runs srun's command, and not one typed in a shell that inherited srun's variables.

    A task with a terminal leads a session, and an interactive shell puts each command in a process group of its own.
    """
    try:
        return os.getsid(task) != task or os.getpgrp() == task
    except OSError:  # The task is not visible inside a container that the shell has started.
        return False


def _is_batch_script(task: int) -> bool:
    """Tell a batch script by its slurmstepd's title. Its variables may be those of the step that submitted it."""
    import psutil

    try:
        parent = psutil.Process(task).parent()
        return parent is not None and " ".join(parent.cmdline()).strip().endswith(".batch]")
    except psutil.Error:
        return False


def as_rank(variables: Mapping[str, str]) -> dict[str, str]:
    """Return torchrun's variables for this task, if srun started several on each machine, which makes them ranks."""
    tasks, count = _number(variables, "SLURM_STEP_NUM_TASKS") or 1, _number(variables, "SLURM_STEP_NUM_NODES") or 1
    if tasks <= count or not is_on_every_task(variables):
        return {}
    address, port = _rendezvous(variables).values()
    rank = {"RANK": variables.get("SLURM_PROCID"), "LOCAL_RANK": variables.get("SLURM_LOCALID"), "WORLD_SIZE": tasks}
    rank |= {"LOCAL_WORLD_SIZE": tasks // count, "MASTER_ADDR": address, "MASTER_PORT": port}
    return {name: str(value) for name, value in rank.items() if value is not None}


def has_idle_tasks(variables: Mapping[str, str]) -> bool:
    """Return whether the job has other tasks or machines that do not run this command."""
    counts = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_JOB_NUM_NODES", "SLURM_NNODES")
    return any((_number(variables, name) or 1) > 1 for name in counts) and not is_on_every_task(variables)


def first_host(hosts: str) -> str:
    """Return the first host of a node list such as `rack[1-2]-gpu[07-09,12],login`."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", hosts).partition(",")[0]


def _rendezvous(variables: Mapping[str, str]) -> dict[str, Any]:
    lists = (variables.get(name) for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
    address = variables.get("MASTER_ADDR") or first_host(next(filter(None, lists), "")) or None
    # Jobs that share a machine must not share a port.
    port = _number(variables, "MASTER_PORT") or _FIRST_PORT + (_number(variables, "SLURM_JOB_ID") or 0) % _PORTS
    return {"main_process_ip": address, "main_process_port": port}


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    return next((int(variables[name]) for name in names if variables.get(name, "").isdecimal()), None)
