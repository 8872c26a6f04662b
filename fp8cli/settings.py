"""Reads settings from flags, YAML or Python keywords into a dataclass, by the types of its fields."""

import dataclasses
import math
import os
import reprlib
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fp8cli.errors import UsageError, suggest
from fp8cli.limits import LARGEST_INTEGER, LARGEST_SETTING


def brief(value: Any) -> str:
    """A value's repr, cut to fit a message."""
    try:
        return reprlib.repr(value)[:200]
    except ValueError:  # Python does not write out an integer of thousands of digits.
        return "a huge number"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def field_names(schema: type) -> list[str]:
    return [field.name for field in dataclasses.fields(schema)]


def read_settings(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that were given (None was not), each as its field's type."""
    hints = get_type_hints(schema)
    for name in values:
        if name not in hints:
            raise UsageError(f"Unknown option '{name}'. {suggest(name, hints)}")
    return {name: _read(name, value, hints[name]) for name, value in values.items() if value is not None}


def to_plain(settings: Any) -> dict[str, Any]:
    """A settings dataclass in JSON's types."""
    return {name: plain(getattr(settings, name)) for name in field_names(type(settings))}


def plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def require_at_least(settings: Any, least: float, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and value < least:
            raise UsageError(f"{flag(name)} must be at least {least}, not {value}.")


def require_path(name: str, value: Any) -> None:
    """`Path("")` is the working folder, so an unset shell variable would name it. `name` is as the user writes it."""
    if isinstance(value, str) and not value.strip():
        raise UsageError(f"{name} is empty, as when a shell variable is unset. Give a path; . is the working folder.")


def _read(name: str, value: Any, kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is types.UnionType:  # X | None
        return _read(name, value, arguments[0])
    if origin is Literal:
        if value not in arguments:
            raise UsageError(f"{flag(name)} cannot be {brief(value)}. Choose from: {', '.join(arguments)}.")
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if arguments[-1] is not Ellipsis:
            items = value.replace(",", " ").split() if isinstance(value, str) else items
            if len(items) != len(arguments):
                raise UsageError(f"{flag(name)} takes {len(arguments)} values, not {brief(value)}.")
        return tuple(_read(name, item, arguments[0]) for item in items)
    if kind is bool and isinstance(value, bool):
        return value
    if kind in (str, Path) and isinstance(value, str | os.PathLike):
        if kind is str:
            return os.fspath(value)
        require_path(flag(name), value)
        return Path(value).expanduser()
    if kind is int and type(value) is int:
        return _within_limit(name, value, LARGEST_INTEGER)
    if kind in (int, float) and not isinstance(value, bool):
        try:
            number = float(value)  # YAML 1.1 reads 2e-5 as text
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(_within_limit(name, number, LARGEST_INTEGER if kind is int else math.inf))
    wanted = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path", str: "text"}[kind]
    raise UsageError(f"{flag(name)} must be {wanted}, not {brief(value)}.")


def _within_limit(name: str, number: float, default: float) -> float:
    largest = LARGEST_SETTING.get(name, default)
    if number > largest:
        raise UsageError(f"{flag(name)} must be at most {largest:,}, not {brief(number)}.")
    return number
