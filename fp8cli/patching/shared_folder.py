"""The temporary folder that joins a run's processes: settings go out through it, and events come back.

An event is appended the moment that it happens, so a process that is killed has already said all that it did.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fp8cli.errors import Fp8Error

VARIABLE = "FP8CLI_RUN"  # startup.py repeats this name and the file names, as it cannot import them.
PROTOCOL = 1  # The command's environment may have another release of this package.
FLOAT8_MODULE = "fp8cli.float8"

Event = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    options: dict[str, Any]  # the planning options that the user named
    plugins: Sequence[str]  # none means all
    debug: bool = False


@dataclass(frozen=True)
class SharedFolder:
    path: Path
    lock: int | None = None  # a file descriptor, in the process that made the folder

    @classmethod
    def create(cls, packages: Iterable[str]) -> "SharedFolder":
        """Create the folder. A Python in the run loads the plugins only when it imports one of `packages`."""
        path = Path(tempfile.mkdtemp(prefix="fp8-run-")).absolute()
        shutil.copyfile(Path(__file__).with_name("startup.py"), path / "sitecustomize.py")
        (path / "watched").write_bytes(os.fsencode("\n".join([sys.prefix, FLOAT8_MODULE, *packages])))
        return cls(path, _keep_from_cleaners(path))

    @classmethod
    def inherited(cls) -> "SharedFolder | None":
        path = os.environ.get(VARIABLE)
        return cls(Path(path)) if path and cls(Path(path)).exists() else None

    def exists(self) -> bool:
        return (self.path / "settings.json").is_file()

    def save_settings(self, settings: Settings) -> None:
        (self.path / "settings.json").write_text(json.dumps({"protocol": PROTOCOL, **asdict(settings)}))

    def settings(self) -> Settings:
        stored = json.loads((self.path / "settings.json").read_text())
        if stored.pop("protocol") != PROTOCOL:
            raise Fp8Error(f"{sys.executable} has another release of fp8cli than the launcher. Install the same one.")
        return Settings(**stored)

    def add_to(self, environment: MutableMapping[str, str]) -> None:
        """Set the variables that make every Python started in this environment join the run."""
        earlier = [environment["PYTHONPATH"]] if environment.get("PYTHONPATH") else []
        environment.update({VARIABLE: str(self.path), "PYTHONPATH": os.pathsep.join([str(self.path), *earlier])})

    def take_from(self, environment: MutableMapping[str, str]) -> None:
        environment.pop(VARIABLE, None)
        entries = environment.pop("PYTHONPATH", "").split(os.pathsep)
        if rest := os.pathsep.join(entry for entry in entries if entry != str(self.path)):
            environment["PYTHONPATH"] = rest

    def record(self, event: str, **facts: Any) -> None:
        line = json.dumps({"event": event, **_rank_fields(), **facts})
        # A worker may outlive the run, and a full disk must not end its training.
        with contextlib.suppress(OSError), (self.path / f"events-{os.getpid()}").open("a") as file:
            file.write(line + "\n")

    def events(self) -> list[list[Event]]:
        """Return each process's list of events."""
        return [list(_read_events(file)) for file in sorted(self.path.glob("events-*"))]

    def marks(self, kind: str) -> list[str]:
        """Return the interpreters that startup.py has marked as `started`, `foreign` or `foreign-target`."""
        return sorted({os.fsdecode(file.read_bytes()) for file in self.path.glob(f"{kind}.*")})

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self.lock is not None:
            os.close(self.lock)


def _keep_from_cleaners(folder: Path) -> int | None:
    """Lock the folder, so that systemd-tmpfiles does not delete it during a run that takes weeks."""
    if os.name != "posix":
        return None
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Not every file system has locks.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _read_events(file: Path) -> Iterator[Event]:
    for line in file.read_text().splitlines():
        with contextlib.suppress(json.JSONDecodeError):  # A kill or a full disk may cut a line short.
            yield json.loads(line)


def _rank_fields() -> dict[str, int]:
    variables = os.environ
    fields = {}
    distributed = sys.modules.get("torch.distributed")
    if distributed and getattr(distributed, "is_initialized", bool)():
        fields = {"rank": distributed.get_rank(), "world": distributed.get_world_size()}
    # A cluster may give a launcher RANK and WORLD_SIZE too, counting machines; only workers have LOCAL_RANK.
    elif all(variables.get(name, "").isdigit() for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE")):
        fields = {"rank": int(variables["RANK"]), "world": int(variables["WORLD_SIZE"])}
    if fields and variables.get("LOCAL_WORLD_SIZE", "").isdigit():
        fields["local_world"] = int(variables["LOCAL_WORLD_SIZE"])
    return fields
