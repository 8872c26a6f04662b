"""Reads YAML configs and saved plans safely, within the limits on size and nesting."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from fp8cli import limits
from fp8cli.errors import UsageError, first_line

# libyaml is much faster, which a large plan needs. PyYAML's own parser explains a mistake better.
_FastLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_FAST_FROM = 100_000  # bytes


class _LimitChecker:
    """Walks the parser's events before any value is built, and counts each alias as if it were written out."""

    def __init__(self, events: Iterator[Any], largest: int) -> None:
        self._events, self._largest = events, largest
        self._values = self._characters = 0
        self._anchors: dict[str | None, tuple[int, int, int]] = {}  # the values, characters and levels under each

    def check(self, event: Any, depth: int) -> int:
        """Check the value that starts with `event`, and return how many levels it has."""
        values, characters, levels = self._values, self._characters, 0
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _error_at(event, "this alias names no value that is complete before it")
            values, characters, levels = self._anchors[event.anchor]
            self._count(event, values, characters, depth + levels)
            return levels
        if isinstance(event, yaml.ScalarEvent):
            if len(event.value) > limits.LONGEST_YAML_SCALAR:
                raise _error_at(event, f"a value is longer than the limit of {limits.LONGEST_YAML_SCALAR:,} characters")
            self._count(event, 1, len(event.value) + 1, depth)
        else:
            self._count(event, 1, 1, depth + 1)
            levels = 1 + max((self.check(item, depth + 1) for item in self._items(event)), default=0)
        self._anchors[event.anchor] = self._values - values, self._characters - characters, levels
        return levels

    def _items(self, start: Any) -> Iterator[Any]:
        """Yield the first event of each item, key and value. PyYAML would silently keep the last of two equal keys."""
        is_mapping, most, keys = isinstance(start, yaml.MappingStartEvent), limits.MOST_YAML_ITEMS, set()
        for index, event in enumerate(self._events):
            if isinstance(event, yaml.CollectionEndEvent):
                return
            if index == (2 * most if is_mapping else most):
                raise _error_at(event, f"a list or mapping is longer than the limit of {most:,} items")
            if is_mapping and index % 2 == 0 and isinstance(event, yaml.ScalarEvent):
                if event.value in keys:
                    raise _error_at(event, f"'{event.value}' is given twice")
                keys.add(event.value)
            yield event

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        if depth > limits.DEEPEST_NESTING:
            raise _error_at(event, f"this {limits.TOO_DEEP}")
        if (is_long := self._characters > self._largest) or self._values > limits.MOST_VALUES:
            limit = f"{self._largest // limits.MB} MB" if is_long else f"{limits.MOST_VALUES:,} values"
            raise _error_at(event, f"with any aliases written out, the file passes the limit of {limit} here")


def parse_yaml(content: bytes, largest: int) -> Any:
    class Loader(yaml.SafeLoader if len(content) < _FAST_FROM else _FastLoader):  # type: ignore[misc]
        def construct_object(self, node: Any, deep: bool = False) -> Any:
            try:
                return super().construct_object(node, deep)
            except (ValueError, LookupError, AttributeError, OverflowError) as error:  # These would name no line.
                raise _error_at(node, f"this value cannot be read ({first_line(error)})") from error

    events = yaml.parse(content, Loader)
    for index, root in enumerate(event for event in events if isinstance(event, yaml.NodeEvent)):
        if index:
            raise _error_at(root, "a second document starts here")
        _LimitChecker(events, largest).check(root, 0)
    return yaml.load(content, Loader)


def _error_at(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def read_mapping(path: Path, largest: int = limits.LARGEST_SETTINGS) -> dict[Any, Any]:
    """Read a YAML file that holds a mapping. `largest` bounds its bytes, also with its aliases expanded."""
    try:
        # Given bytes, PyYAML tells UTF-8 from UTF-16 by the byte-order mark.
        content = parse_yaml(limits.read_bytes(path, largest), largest)
    except limits.LimitError as error:
        raise UsageError(str(error)) from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # libyaml looks ahead, and so may hit its built-in depth limit before we reach ours.
        problem = f"this {limits.TOO_DEEP}" if "maximum nesting depth" in str(error.problem) else error.problem
        raise UsageError(f"{path}{line}: {problem}. Fix the YAML there.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML text ({first_line(error)}). Save it as UTF-8.") from error
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold 'key: value' lines at its top level.")
    return content
