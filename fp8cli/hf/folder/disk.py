"""Locks and writes folders so that they are in a known state after a kill, a power cut or a full disk."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fp8cli.errors import Fp8Error, first_line

LOCK_FILE = ".fp8.lock"


def sync(path: Path) -> None:
    """Flush a file, or a folder and everything in it, so that it survives a power cut."""
    for each in [*(path.rglob("*") if path.is_dir() else ()), path]:
        sync_entry(each)


def sync_entry(path: Path) -> None:
    """Flush one file, or one folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync.
            raise
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    """Return the hidden file that `write_atomically` fills before it renames it to `path`."""
    return path.with_name(f".{path.name}")


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that a reader sees the old text or the new, and never a part of either."""
    draft = draft_of(path)
    try:
        draft.write_text(text, encoding="utf-8")
        sync_entry(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def write_failure(error: BaseException) -> str | None:
    """Return the OS's reason if `error` is a failed write. Libraries written in Rust give it only as text."""
    if isinstance(error, OSError):
        return error.strerror or first_line(error)
    match = re.search(r"\(os error (\d+)\)", str(error))
    return os.strerror(int(match[1])) if match else None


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
