"""Module names as people read and write them. Imports no torch."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

from fp8cli.compat.wrapper_names import WRAPPER_NAMES

Facts = TypeVar("Facts", bound=Hashable)

_INDEX = re.compile(r"(?<![^._])\d+(?=\.|$)")


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def split_index(name: str) -> tuple[str, int | None]:
    """Split `layers.3.mlp` into `layers.*.mlp` and 3. Any later number, such as an expert's, stays."""
    match = _INDEX.search(name)
    return (_INDEX.sub("*", name, count=1), int(match[0])) if match else (name, None)


def fold_repeats(layers: Iterable[tuple[str, Facts]]) -> list[tuple[str, Facts]]:
    """Fold layers that differ only in their block's number into one row, such as `layers.*.mlp.up_proj x16`."""
    groups = defaultdict(list)
    for name, facts in layers:
        groups[_INDEX.sub("*", name), facts].append(name)
    return [
        (names[0] if len(names) == 1 else f"{pattern} x{len(names)}", facts)
        for (pattern, facts), names in groups.items()
    ]
