"""The lock that every command takes on the folder that it writes."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fp8cli.errors import Fp8Error
from fp8cli.hf.folder.disk import remove_if_empty

LOCK_FILE = ".fp8.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on a folder. The OS releases it if the process dies.

    A folder that is missing is created, and removed again if nothing was written to it.
    """
    if folder.exists() and not folder.is_dir():
        raise Fp8Error(f"{folder} is a file. Give -o a folder.")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise Fp8Error(
            f"A run or another fp8 command is still going in {folder}. Wait for it, stop it, or write elsewhere."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # Some network file systems have no locks.
            raise
    try:
        yield
    finally:
        # The file goes first. filelock does not accept a lock on a file that has been unlinked.
        with contextlib.suppress(OSError):
            (folder / LOCK_FILE).unlink()
        lock.release()
        remove_if_empty(*created)


def require_unlocked(folder: Path) -> None:
    """Fail if another command is writing to the folder."""
    if (folder / LOCK_FILE).exists():
        with locked(folder):
            pass
