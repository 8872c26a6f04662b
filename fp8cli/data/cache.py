"""Keeps tokens and packed rows between commands, so that all ranks and resumes share one tokenization.

An entry is a folder that is named by a hash of all that went into it. Its manifest is written last, so an entry is
either whole or built again. The first process to want one builds it under a lock, and the others wait.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from filelock import FileLock, Timeout
from huggingface_hub import constants

from fp8cli.errors import Fp8Error

log = logging.getLogger(__name__)

CACHE_VARIABLE = "FP8_CACHE"
DAYS_KEPT = 14  # since an entry's last use
SETTLED_SECONDS = 2  # A file that changed this recently could change again, and keep its timestamps.

_MANIFEST = "entry.json"
_ENTRY_NAME = re.compile(r"tokens-[0-9a-f]{32}")
_LARGE_FILE = 2**24  # bytes; a smaller file is hashed in less time than its entry takes

Build = Callable[[list[IO[bytes]]], Any]  # This fills an entry's files, and returns JSON values to keep with them.


class CacheEntry(NamedTuple):
    files: list[IO[bytes]]
    facts: Any


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or Path(constants.HF_HOME, "fp8cli")).expanduser()


class TokenCache:
    def __init__(self, resources: contextlib.ExitStack, folder: Path | None, scratch: Path | None = None) -> None:
        """Files stay open as long as `resources`. What is not to be kept in `folder` goes to `scratch`, unnamed."""
        self._resources, self.folder, self._scratch = resources, folder, scratch

    def entry(self, key: Any, names: Sequence[str], build: Build) -> CacheEntry:
        """Open the files `names` of the entry for `key`, which is built if need be. With no key, nothing is kept."""
        if key is not None and self.folder:
            try:
                return self._kept_entry(self.folder, key, names, build)
            except (OSError, NotImplementedError) as error:  # A home folder may be read-only, full, or without locks.
                reason = getattr(error, "strerror", None) or "it has no file locks"
                log.warning("Tokens are not cached in %s: %s. Set %s to a folder.", self.folder, reason, CACHE_VARIABLE)
                self.folder = None
        try:
            unnamed = functools.partial(tempfile.TemporaryFile, dir=self._scratch)
            files: list[Any] = [self._resources.enter_context(unnamed()) for _ in names]
            return CacheEntry(files, _built(files, build))
        except OSError as error:
            raise Fp8Error(
                f"Cannot keep the tokens in {self._scratch or tempfile.gettempdir()}: {error.strerror}. "
                f"Free some space, or set {CACHE_VARIABLE} or -o to a folder on a larger disk."
            ) from error

    def digest(self, path: Path) -> str:
        """Return a file's SHA-256. A large file is read again only once its size or timestamps have changed."""

        def read(_files: object = None) -> str:
            try:
                with path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise Fp8Error(f"Cannot read {path}: {error.strerror}. Check the path.") from error

        status = path.stat()
        if status.st_size < _LARGE_FILE or time.time() - status.st_ctime < SETTLED_SECONDS:
            return read()
        return str(self.entry([str(path.resolve()), file_version(path)], (), read).facts)

    def _kept_entry(self, folder: Path, key: Any, names: Sequence[str], build: Build) -> CacheEntry:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder / f"tokens-{hashlib.sha256(json.dumps([key, _code_identity()]).encode()).hexdigest()[:32]}"
        with _locked(path):
            manifest = _read_manifest(path, names) or self._build(path, names, build)
            path.touch()
            return CacheEntry([self._resources.enter_context((path / x).open("rb")) for x in names], manifest["facts"])

    def _build(self, path: Path, names: Sequence[str], build: Build) -> dict[str, Any]:
        _remove_unused(path.parent)
        shutil.rmtree(path, ignore_errors=True)  # Readers of a damaged entry keep their open files.
        path.mkdir()
        try:
            with contextlib.ExitStack() as stack:
                files: list[IO[bytes]] = [stack.enter_context((path / name).open("wb")) for name in names]
                facts = _built(files, build)
                for file in files:
                    os.fsync(file.fileno())
            (path / _MANIFEST).write_text(text := json.dumps({"facts": facts, "files": _stamps(path, names)}))
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        return dict(json.loads(text))


def file_version(path: Path) -> list[int]:
    """Return numbers that change whenever a file is written to. No program can set the last one back."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _built(files: list[IO[bytes]], build: Build) -> Any:
    facts = build(files)
    for file in files:
        file.flush()
    return facts


def _stamps(path: Path, names: Sequence[str]) -> list[list[int]]:
    return [[status.st_size, status.st_mtime_ns] for status in ((path / name).stat() for name in names)]


def _read_manifest(path: Path, names: Sequence[str]) -> dict[str, Any] | None:
    """Return an entry's manifest, or None if the entry is missing, unfinished, or was changed since."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((path / _MANIFEST).read_text())
        return manifest if manifest["files"] == _stamps(path, names) and "facts" in manifest else None
    return None


@contextlib.contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[None]:
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=5 if wait else 0)
    except Timeout:
        if not wait:
            raise
        log.info("Waiting for another process, which is tokenizing the same data.")
        lock.acquire()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # filelock does not accept a lock on a file that has been unlinked.
            Path(lock.lock_file).unlink()
        lock.release()


def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may be building or removing it.
            if _ENTRY_NAME.fullmatch(path.name) and time.time() - path.stat().st_mtime > DAYS_KEPT * 24 * 3600:
                with _locked(path, wait=False):
                    shutil.rmtree(path)


@functools.cache
def _code_identity() -> str:
    """Hash this package's source, so that no change to it can meet tokens that an earlier version made."""
    return hashlib.sha256(b"".join(x.read_bytes() for x in sorted(Path(__file__).parent.rglob("*.py")))).hexdigest()
