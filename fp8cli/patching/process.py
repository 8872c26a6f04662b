"""Runs a command as if it had been typed alone: its streams, its signals and its exit code."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp8cli.errors import Fp8Error

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
# A scheduler signals a job's processes one after another.
_SETTLING_SECONDS = 0.05


def run_command(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the command, and return its exit code. As in a shell, that is 128 + N if signal N ended it."""
    # A signal that we ignore, as under nohup, stays ignored for the command.
    numbers = {signal.Signals[name] for name in _PASSED_ON if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN}
    with contextlib.ExitStack() as stack:
        signal_probe = stack.enter_context(_start_signal_probe(numbers))
        received: list[int] = []
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: received.append(number)))
        child = _start(command, environment)
        _ask(signal_probe, f"command {child.pid}")
        while child.poll() is None:
            time.sleep(_SETTLING_SECONDS)
            while received:
                _pass_on(received.pop(0), child, signal_probe)
        _ask(signal_probe, "command 0")
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _start(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        remedy = "Check its name and PATH" + ", or put python before it" * command[0].endswith(".py")
        raise Fp8Error(f"Cannot run '{command[0]}': {error.strerror}. {remedy}.") from error


def _start_signal_probe(numbers: set[signal.Signals]) -> subprocess.Popen[bytes]:
    """Start signal_probe.py with these signals blocked, so that any that it receives stay pending."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("signal_probe.py"))]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _pass_on(number: int, child: subprocess.Popen[bytes], signal_probe: subprocess.Popen[bytes]) -> None:
    """Forward a signal, unless it went to the whole process group, as Ctrl-C does. A second could break clean-up."""
    time.sleep(_SETTLING_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        if not (_ask(signal_probe, f"signal {number}") and os.getpgid(child.pid) == os.getpgrp()):
            child.send_signal(number)


def _ask(signal_probe: subprocess.Popen[bytes], question: str) -> bool:
    assert signal_probe.stdin and signal_probe.stdout
    with contextlib.suppress(BrokenPipeError):
        signal_probe.stdin.write(f"{question}\n".encode())
    return signal_probe.stdout.readline() == b"True\n"
