"""Reads YAML configs and saved plans safely, within the limits on size and nesting."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fp8cli import limits
from fp8cli.errors import UsageError, first_line

# libyaml is much faster, which a large plan needs. PyYAML's own parser explains a mistake better.
_FastLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_FAST_FROM = 100_000  # bytes
_TAG = "tag:yaml.org,2002:"
_MERGE = object()  # The key `<<`.


class _Anchored(NamedTuple):
    """An anchored value, and how much each alias of it adds to the document."""

    value: Any
    values: int
    characters: int
    levels: int


class _Builder:
    """Builds values from PyYAML's parser events, and counts each alias as if it were written out.

    `yaml.safe_load` has no limits and silently keeps the last of two equal keys. A subclass could check both, but would
    still build a graph of nodes first, which for a large plan takes five times the time and nine times the memory.
    """

    def __init__(self, content: bytes, largest: int) -> None:
        self._loader = (yaml.SafeLoader if len(content) < _FAST_FROM else _FastLoader)(content)
        self._largest = largest
        self._anchors: dict[str, _Anchored] = {}
        self._values = self._characters = self._deepest = 0
        self._scalar = functools.lru_cache(4096)(self._construct_scalar)  # A plan repeats a few words.

    def document(self) -> Any:
        """Return the value of the file's only document, or None if the file is empty."""
        self._loader.get_event()  # the start of the stream
        if isinstance(self._loader.get_event(), yaml.StreamEndEvent):
            return None
        value = self._value(self._loader.get_event(), 0)
        self._loader.get_event()  # the end of the document
        if not isinstance(event := self._loader.get_event(), yaml.StreamEndEvent):
            raise _error_at(event, "a second document starts here")
        return value

    def _value(self, event: Any, depth: int) -> Any:
        """Build the value that starts with `event`, resolving an alias or recording an anchor."""
        if isinstance(event, yaml.AliasEvent):
            if (anchored := self._anchors.get(event.anchor or "")) is None:
                raise _error_at(event, "this alias names no value that is complete before it")
            self._count(event, anchored.values, anchored.characters, depth + anchored.levels)
            return anchored.value
        if event.anchor is None:
            return self._new_value(event, depth)
        values, characters, deepest, self._deepest = self._values, self._characters, self._deepest, depth
        value = self._new_value(event, depth)
        added = (self._values - values, self._characters - characters, self._deepest - depth)
        self._anchors[event.anchor], self._deepest = _Anchored(value, *added), max(deepest, self._deepest)
        return value

    def _new_value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            if len(event.value) > limits.LONGEST_YAML_SCALAR:
                raise _error_at(event, f"a value is longer than the limit of {limits.LONGEST_YAML_SCALAR:,} characters")
            self._count(event, 1, len(event.value) + 1, depth)
            try:
                return self._scalar(event.tag, event.implicit, event.value)
            except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
                raise _error_at(event, f"this value cannot be read ({first_line(error)})") from error
        self._count(event, 1, 1, depth + 1)
        is_list = isinstance(event, yaml.SequenceStartEvent)
        if event.tag not in (None, "!", _TAG + ("seq" if is_list else "map")):
            raise _error_at(event, f"the tag {event.tag[:80]} is not allowed")
        if not is_list:
            return self._mapping(depth + 1)
        return [self._value(item, depth + 1) for item in self._items()]

    def _items(self) -> Iterator[Any]:
        """Yield the first event of each item of a list, or of each key of a mapping."""
        count = 0
        while not isinstance(event := self._loader.get_event(), yaml.CollectionEndEvent):
            if (count := count + 1) > limits.MOST_YAML_ITEMS:
                raise _error_at(
                    event, f"a list or mapping is longer than the limit of {limits.MOST_YAML_ITEMS:,} items"
                )
            yield event

    def _mapping(self, depth: int) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for event in self._items():
            key = self._value(event, depth)
            if isinstance(key, list | dict):
                raise _error_at(event, "a key cannot be a list or a mapping")
            if key in mapping:
                raise _error_at(event, f"'{'<<' if key is _MERGE else key}' is given twice")
            value = mapping[key] = self._value(self._loader.get_event(), depth)
            if key is _MERGE:
                mapping[key] = value if isinstance(value, list) else [value]
                if not all(isinstance(merged, dict) for merged in mapping[key]):
                    raise _error_at(event, "'<<' takes a mapping, or a list of mappings")
        if _MERGE not in mapping:
            return mapping
        # A mapping's own keys win over merged ones, and an earlier merge wins over a later one.
        sources = [*reversed(mapping.pop(_MERGE)), mapping]
        return {key: value for source in sources for key, value in source.items()}

    def _construct_scalar(self, tag: str | None, implicit: tuple[bool, bool], text: str) -> Any:
        if tag is None or tag == "!":
            tag = self._loader.resolve(yaml.ScalarNode, text, implicit)
        return _MERGE if tag == _TAG + "merge" else self._loader.construct_document(yaml.ScalarNode(str(tag), text))

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        """Add to the document's totals, and refuse it as soon as one is past its limit."""
        self._values += values
        self._characters += characters
        if depth > self._deepest:
            self._deepest = depth
            if depth > limits.DEEPEST_NESTING:
                raise _error_at(event, f"this {limits.TOO_DEEP}")
        if self._values > limits.MOST_VALUES or self._characters > self._largest:
            is_long = self._characters > self._largest
            limit = f"{self._largest // limits.MB} MB" if is_long else f"{limits.MOST_VALUES:,} values"
            raise _error_at(event, f"with any aliases written out, the file passes the limit of {limit} here")


def _error_at(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def read_mapping(path: Path, largest: int = limits.LARGEST_SETTINGS) -> dict[Any, Any]:
    """Read a YAML file that holds a mapping. `largest` bounds its bytes, also with its aliases expanded."""
    try:
        # Given bytes, PyYAML tells UTF-8 from UTF-16 by the byte-order mark.
        content = _Builder(limits.read_bytes(path, largest), largest).document()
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
