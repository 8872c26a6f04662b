"""Starts this machine's ranks through accelerate's launcher, passes signals on to them, and says how they ended."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fp8cli.distributed.watchdog import LAUNCHER_VARIABLE
from fp8cli.errors import Fp8Error, UsageError, first_line
from fp8cli.hardware import target
from fp8cli.signals import STOP_SIGNALS, handling_stop_signals

DEFAULT_PORT = 29500
# A rank that exits with one of these codes has already printed its reason.
_EXPLAINED = (1, 2, *(128 + number for number in STOP_SIGNALS))
_LAUNCHERS_LOGS = ("torch.distributed.elastic", "torch.distributed.launcher", "torch.distributed.run", "accelerate")


class Launch(NamedTuple):
    processes: int  # on all machines together
    machines: int
    machine_rank: int | None
    address: str | None
    port: int | None
    config_file: Path | None

    def check(self, is_dry_run: bool) -> None:
        """Raise if these settings cannot launch. A dry run may ask for more GPUs than this machine has."""
        each, gpus = self.processes // self.machines, target.count_gpus()
        if gpus and each > gpus and not is_dry_run:
            raise UsageError(f"--processes asks for {each} on this machine, where {gpus} GPUs are visible. Lower it.")
        if self.machines > 1 and (self.machine_rank is None or not self.address):
            raise UsageError("--num-machines needs --machine-rank, and the first machine's --main-process-ip.")
        if (self.machine_rank or 0) >= self.machines:
            raise UsageError(f"--machine-rank counts from 0, and must be below --num-machines ({self.machines}).")

    def command(self, arguments: Sequence[str]) -> list[str]:
        """Return the command that launches `fp8 ARGUMENTS`. It sets every option, to overrule accelerate's defaults."""
        options: dict[str, object] = {"num_processes": self.processes, "num_machines": self.machines}
        if self.machines > 1:
            options |= {"machine_rank": self.machine_rank, "main_process_ip": self.address}
        options["main_process_port"] = self.port or (DEFAULT_PORT if self.machines > 1 else 0)  # 0 picks a free port.
        options |= {"config_file": self.config_file} if self.config_file else {"gpu_ids": "all"}
        options |= {"rdzv_backend": "static", "mixed_precision": "no", "dynamo_backend": "no"}
        if not target.count_gpus() and "OMP_NUM_THREADS" not in os.environ:
            options["num_cpu_threads_per_process"] = max((os.cpu_count() or 1) * self.machines // self.processes, 1)
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        # --multi_gpu is needed without GPUs too: with --cpu, accelerate starts only one process.
        return ["accelerate", "launch", "--multi_gpu", *words, "-m", "fp8cli", *arguments]


def default_processes(machines: int, earlier: int | None) -> int:
    """Return the number of visible GPUs, or the `earlier` number of a resumed run if one machine can give it."""
    gpus = target.count_gpus()
    if earlier and machines == 1 and earlier <= (gpus or earlier):
        return earlier
    return max(gpus, 1) * machines


def run(command: Sequence[str], debug: bool) -> int:
    """Launch the ranks, and return the exit code. In the main thread, the launcher would kill ranks that are saving."""
    from accelerate.commands.launch import launch_command, launch_command_parser
    from accelerate.utils import patch_environment

    arguments, errors = launch_command_parser().parse_args(command[2:]), []

    def launch() -> None:
        try:
            launch_command(arguments)
        except BaseException as error:
            errors.append(error)

    for name in () if debug else _LAUNCHERS_LOGS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    thread = threading.Thread(target=launch, daemon=True)
    with patch_environment(**{LAUNCHER_VARIABLE: os.getpid()}), _passing_on_signals() as received:
        thread.start()
        thread.join()
    return _exit_code(errors[0], received) if errors else 0


@contextlib.contextmanager
def _passing_on_signals() -> Iterator[list[int]]:
    import psutil

    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        ranks = psutil.Process().children()
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)
        if not ranks:  # The launcher is still waiting for the other machines.
            sys.stderr.flush()
            os._exit(128 + number)

    with handling_stop_signals(pass_on):
        yield received


def _exit_code(error: BaseException, received: Sequence[int]) -> int:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else 1
    if not isinstance(error, ChildFailedError):
        raise Fp8Error(
            f"The ranks could not be started: {first_line(error)}. "
            "Check --main-process-ip and --main-process-port, and that every machine runs the command."
        ) from error
    codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
    # Once a rank has failed, the launcher itself sends SIGTERM to the others.
    codes = {rank: code for rank, code in codes.items() if code != -signal.SIGTERM} or codes
    for rank, code in codes.items():
        if code not in _EXPLAINED and -code not in received:
            ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            hint = ", as happens when a machine runs out of memory" * (code == -signal.SIGKILL)
            raise Fp8Error(f"Rank {rank} {ending}{hint}. Add --resume to go on from the last checkpoint.") from error
    return min(code if code > 0 else 128 - code for code in codes.values())
