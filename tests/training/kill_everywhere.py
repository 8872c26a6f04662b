"""Kills `fp8 train` just before its first change to a file, then before its second, and so on, and resumes each run.

Every run is a real process, forked from this one, whose own run has done the imports.
"""

import gc
import itertools
import os
import shutil
import signal
import sys

from fp8cli.cli import app

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree")


def run(arguments, folder, kill_at=None):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    changes = itertools.count()

    def audit(event, details):
        is_change = event in CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and folder in str(details[0]) and next(changes) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    try:
        app([*arguments, "-o", folder])
    except SystemExit as done:
        os._exit(done.code)


earlier, *arguments = sys.argv[1:]
app([*arguments, "-o", "warm-up"], standalone_mode=False)
gc.freeze()
for point in itertools.count():
    folder = f"killed-{point}"
    if earlier:
        shutil.copytree(earlier, folder)
    if run(arguments, folder, kill_at=point) == 0:
        break
    if run([*arguments, "--resume"], folder) != 0:
        sys.exit(f"{folder} does not resume")
