"""Keeps a rank that has finished its work from aborting as Python exits. Imports no torch.

Covers torch 2.13, where the abort was reproduced. The wait does no harm in other releases.
"""

import atexit
import time

_GRACE_SECONDS = 0.1


def wait_for_gloo_at_exit() -> None:
    """Release the GIL for a moment at exit, so that gloo's threads can free the tensors of the last collectives.

    They need the GIL for that, and a thread that asks for it once Python is finalizing aborts the process. torch
    cannot join them: they outlive `destroy_process_group` while anything, such as a DeviceMesh, holds their group.
    """
    atexit.register(time.sleep, _GRACE_SECONDS)
