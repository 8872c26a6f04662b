"""Declares options as dataclass fields, and validates their values.

A field such as `steps: int | None = option(None, "Optimizer steps.", ge=1)` is the whole declaration. The flag, the
YAML key, the Python keyword, the entry in run.json and the rule for `--resume` are all derived from it.
"""

import contextlib
import functools
import os
import reprlib
import types
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from fp8cli.errors import UsageError, suggest
from fp8cli.limits import LARGEST_INTEGER, LARGEST_WEIGHT

# In --help's order.
Panel = Literal[None, "Data", "Step", "LoRA", "Evaluation", "Checkpoints", "Output", "Planning", "Memory", "Scale"]
Resume = Literal[
    "fixed",  # It must keep the run's value.
    "may_change",
    "may_change_after_divergence",
    "not_inherited",  # The run's value is ignored: each command gives it again.
    "input",  # A path that may move, provided that its contents stay the same.
    "batch",  # It may change, provided that the global batch size stays the same.
]

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path", str: "text"}
_BOUND_NAMES = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


class WeightedPath(NamedTuple):
    """An option's item that is a path or, in YAML, a mapping of `path` and `weight`."""

    path: Path
    weight: float = 1.0


@dataclass(frozen=True)
class OptionSpec:
    help: str  # It may use {choices} and {default}. The default is appended unless the text names one.
    # Bounds on a number, or on each number of a tuple.
    ge: int | None = None
    gt: int | None = None
    le: int | None = None
    lt: int | None = None
    hint: str = ""  # A sentence added to the error for a value that is out of bounds, or of another type.
    # The flag.
    panel: Panel = None
    metavar: str | None = None
    alias: str | None = None
    negatable: bool = True  # A bool also gets --no-NAME.
    bench: bool = False  # `fp8 bench` takes this training option too.
    check: bool = False  # `fp8 check` takes this training option too.
    # The records, and --resume.
    in_run_record: bool = True
    in_bench_report: bool = True
    resume: Resume = "fixed"
    # Saved plans.
    keeps_plan: bool = False  # A saved plan still applies when this option differs from it.
    reset_on_replan: bool = False  # When a saved plan is set aside, its value for this option is dropped too.
    # Several processes.
    per_machine: bool = False  # Ranks need not agree on it.
    launcher_only: bool = False  # The launcher consumes the flag, and does not pass it to the ranks.
    # `options_of` fills these in from the field.
    name: str = ""
    type: Any = None  # Without `| None`.
    default: Any = None

    @property
    def item_type(self) -> Any:
        """The option's type, or that of its items if it is a tuple."""
        return get_args(self.type)[0] if get_origin(self.type) is tuple else self.type

    def read(self, value: Any) -> Any:
        """Convert a value from a flag, YAML or Python to the option's type, or raise a UsageError."""
        if get_origin(self.type) is not tuple:
            return self._read_item(value)
        items, item_types = value if isinstance(value, list | tuple) else [value], get_args(self.type)
        if Ellipsis not in item_types:
            items = value.replace(",", " ").split() if isinstance(value, str) else items
            if len(items) != len(item_types):
                raise UsageError(f"{flag(self.name)} takes {len(item_types)} values, not {brief(value)}.")
        return tuple(map(self._read_item, items))

    def _read_item(self, value: Any) -> Any:
        from pydantic import ValidationError  # Imported late, to keep --help quick.

        name, kind = flag(self.name), self.item_type
        if kind is WeightedPath:
            return self._read_weighted_path(value)
        if kind is Path:
            require_path(name, value)
        bounds = {key: getattr(self, key) for key in _BOUND_NAMES if getattr(self, key) is not None}
        if kind is int:
            bounds.setdefault("le", LARGEST_INTEGER)
        try:
            return _validator(kind, **bounds).validate_python(_normalized(value, kind))
        except ValidationError as error:
            broken = bounds.keys() & error.errors()[0].get("ctx", {})
        if broken:
            key = broken.pop()
            raise UsageError(
                f"{name} must be {_BOUND_NAMES[key]} {bounds[key]:,}, not {brief(value)}. {self.hint}".strip()
            )
        if choices := get_args(kind):
            raise UsageError(f"{name} cannot be {brief(value)}. Choose from: {', '.join(choices)}.")
        raise UsageError(f"{name} must be {_TYPE_NAMES[kind]}, not {brief(value)}. {self.hint}".strip())

    def _read_weighted_path(self, value: Any) -> WeightedPath:
        item = dict(value) if isinstance(value, Mapping) else {"path": value}
        if unknown := [key for key in item if key not in WeightedPath._fields]:
            hint = suggest(unknown[0], WeightedPath._fields)
            raise UsageError(f"{flag(self.name)} has an item with the unknown key {brief(unknown[0])}. {hint}")
        if "path" not in item:
            raise UsageError(f"{flag(self.name)} has an item with no 'path'. Write it as {{path: FILE, weight: 2}}.")
        weight = replace(self, name=f"{self.name} weight", type=float, gt=0, le=LARGEST_WEIGHT)
        return WeightedPath(replace(self, type=Path).read(item["path"]), weight.read(item.get("weight", 1.0)))


@functools.cache
def _validator(kind: Any, **bounds: Any) -> Any:
    from pydantic import Field, TypeAdapter

    return TypeAdapter(Annotated[kind, Field(**bounds)], config={"strict": True, "allow_inf_nan": False})


def _normalized(value: Any, kind: Any) -> Any:
    """Apply the only conversions that we allow. pydantic's lax mode would take `true` for 1, and refuse `1e3`."""
    if kind in (str, Path) and isinstance(value, str | os.PathLike):
        return os.fspath(value) if kind is str else Path(value).expanduser()
    if kind in (int, float) and type(value) not in (kind, bool):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)  # YAML 1.1 reads 2e-5 as text.
            return int(number) if kind is int and number.is_integer() else number
    return value


def option(default: Any, help: str, **properties: Any) -> Any:
    """Declare a dataclass field as an option, with any of `OptionSpec`'s properties. MISSING makes it required."""
    return field(default=default, metadata={"option": OptionSpec(help, **properties)})


def same_option(schema: type, name: str, default: Any, **changes: Any) -> Any:
    """Declare a field as an option of another dataclass, with its own default and any changed properties."""
    return field(default=default, metadata={"option": replace(options_of(schema)[name], **changes)})


def options_of(schema: type, **wanted: Any) -> dict[str, OptionSpec]:
    """Return a dataclass's options by name, or those with the given properties, as in `resume="input"`."""
    options = {}
    for each in fields(schema):
        if all(getattr(each.metadata["option"], key) == value for key, value in wanted.items()):
            kind = get_args(each.type)[0] if types.NoneType in get_args(each.type) else each.type
            default = None if each.default is MISSING else each.default
            options[each.name] = replace(each.metadata["option"], name=each.name, type=kind, default=default)
    return options


def read_settings(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate and convert values for a dataclass's options. A value of None counts as not given, and is dropped."""
    options = options_of(schema)
    for name in values:
        if name not in options:
            raise UsageError(f"Unknown option '{name}'. {suggest(name, options)}")
    return {name: options[name].read(value) for name, value in values.items() if value is not None}


def subset(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the items of `values` that have these names, in the order of the names."""
    return {name: values[name] for name in names if name in values}


def without(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def to_plain(settings: Any) -> dict[str, Any]:
    """Return a dataclass's fields as JSON values."""
    return {each.name: plain(getattr(settings, each.name)) for each in fields(settings)}


def plain(value: Any) -> Any:
    """Turn tuples into lists and paths into text, for JSON. A single path with no weight is not put in a list."""
    if isinstance(value, WeightedPath):
        return {"path": str(value.path), "weight": value.weight}
    if isinstance(value, tuple):
        is_one_path = len(value) == 1 and isinstance(value[0], WeightedPath) and value[0].weight == 1
        return str(value[0].path) if is_one_path else [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def require_path(name: str, value: Any) -> None:
    """Refuse an empty path, which `Path` would take for the working folder. `name` is the flag or argument."""
    if isinstance(value, str) and not value.strip():
        raise UsageError(f"{name} is empty, as when a shell variable is unset. Give a path; . is the working folder.")


def brief(value: Any) -> str:
    """Return a value's repr, cut to fit a message."""
    try:
        return reprlib.repr(value)[:200]
    except ValueError:  # Python does not write out an integer of thousands of digits.
        return "a huge number"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
