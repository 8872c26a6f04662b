"""Expected failures. Each message names the cause and the remedy."""

import difflib
import importlib.util
import re
import sys
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
OUT_OF_MEMORY = (
    "The GPU ran out of memory. Lower --batch-size (and raise --grad-accum to match), lower --seq-len, "
    "give a --max-memory below the card's, add --activation-checkpointing, or use more GPUs with --strategy fsdp."
)


class Fp8Error(Exception):
    """A failure that the user can fix. The command line exits with 1."""


class UsageError(Fp8Error, ValueError):
    """A wrong option or value. The command line exits with 2."""


class OutOfMemory(Fp8Error):
    """The GPU ran out of memory, and the message says what would fit."""


def printable(text: object) -> str:
    """Escape control characters, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def first_line(error: BaseException) -> str:
    """Return another library's error, cut to fit inside one of our messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Some errors open with a heading and give the cause beneath it.
    text = " ".join(lines[:2]) if lines and lines[0].endswith(":") else next(iter(lines), type(error).__name__)
    return text[:300].rstrip(".")


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, or lists the choices if none is close and they are few."""
    choices = list(choices)
    close = difflib.get_close_matches(str(word), choices, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}." if len(choices) <= 40 else "See --help."


def first_and_count(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def require_schema(path: object, found: object, known: int) -> None:
    if found != known:
        raise Fp8Error(f"{path} has the schema {found!r}; this release reads {known}. Upgrade fp8cli.")


def caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    """Return whether `error` is of this kind, or was raised from or while handling one that is."""
    while error is not None and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None


def is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and caused_by(error, torch.OutOfMemoryError)


def explanation(error: BaseException) -> str:
    """Return the line or two that the command line shows for any error."""
    if is_out_of_memory(error) and not isinstance(error, OutOfMemory):
        return OUT_OF_MEMORY
    if caused_by(error, UnicodeEncodeError) and sys.getfilesystemencoding() == "ascii":
        return "A path is not ASCII, and this locale allows no other. Set PYTHONUTF8=1, or use a UTF-8 locale."
    if isinstance(error, Fp8Error):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}. Check the path and the disk."
    return f"{type(error).__name__}: {first_line(error)}. Add --debug for the traceback."


def exit_code(error: BaseException) -> int:
    return 2 if isinstance(error, UsageError) else 1


def require_extra(package: str, extra: str, purpose: str) -> None:
    """Raise an error that says what to install, unless an optional package is there."""
    if importlib.util.find_spec(package) is None:
        raise Fp8Error(f"{purpose} needs the extra fp8cli[{extra}]. Run: pip install {package}")
