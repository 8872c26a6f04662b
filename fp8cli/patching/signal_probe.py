"""A process beside the command, which tells the launcher whether a signal went to their whole group.

It also ends the command if the launcher is killed outright.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    command = 0
    for line in sys.stdin:
        kind, number = line.split()[0], int(line.split()[1])
        is_pending = kind == "signal" and number in signal.sigpending()
        if is_pending:
            signal.sigwait({number})
        if kind == "command":
            command = number
        with contextlib.suppress(BrokenPipeError):
            os.write(1, f"{is_pending}\n".encode())
    if command:
        with contextlib.suppress(ProcessLookupError):
            os.kill(command, signal.SIGTERM)  # SIGKILL would keep torchrun from stopping its workers.


if __name__ == "__main__":
    main()
