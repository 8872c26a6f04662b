"""Stops `fp8 train` just before each change to a file, and resumes a copy of what a kill there would have left.

Every run is a real process, forked from this one, whose own run has done the imports.
"""

import gc
import os
import shutil
import signal
import sys
from pathlib import Path

from fp8cli.cli import app

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree")


def start(arguments, folder, stops=False):
    if pid := os.fork():
        return pid

    def audit(event, details):
        is_change = event in CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if stops and is_change and folder in str(details[0]):
            os.kill(os.getpid(), signal.SIGSTOP)

    sys.addaudithook(audit)
    try:
        app([*arguments, "-o", folder])
    except SystemExit as done:
        os._exit(done.code)


def contents(folder):
    return folder.exists() and {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


earlier, *arguments = sys.argv[1:]
app([*arguments, "-o", "warm-up"], standalone_mode=False)
gc.freeze()
unbroken, states = Path("unbroken"), []
if earlier:
    shutil.copytree(earlier, unbroken)
pid = start(arguments, unbroken.name, stops=True)
while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
    if (state := contents(unbroken)) not in states:
        states.append(state)
        folder = f"killed-{len(states)}"
        if unbroken.exists():
            shutil.copytree(unbroken, folder)
        if os.waitpid(start([*arguments, "--resume"], folder), 0)[1]:
            os.kill(pid, signal.SIGKILL)
            sys.exit(f"{folder} does not resume")
    os.kill(pid, signal.SIGCONT)
sys.exit(os.waitstatus_to_exitcode(status))
