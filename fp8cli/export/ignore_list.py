"""Builds config.json's ignore list. In every loader, it must match each bf16 layer and no float8 one."""

import re
from collections.abc import Mapping, Sequence

from torch import nn

from fp8cli.export.formats import Float8Format
from fp8cli.export.servers import WRAPPERS, Aliases, experts_of, fused_names
from fp8cli.export.source import ExportSource
from fp8cli.model.layers import Layer, reached_by_text


class IgnoreList:
    """The names of the bf16 layers in transformers, in the files and in the servers.

    `float8` gives the keys of each float8 layer, by its name in transformers. Every other layer is in bf16.
    """

    def __init__(self, source: ExportSource, layers: Sequence[Layer], float8: Mapping[str, Sequence[str]]) -> None:
        self._model, self._servers = source.meta_model, Aliases(source.meta_model)
        self._float8 = {layer: self._all_names(layer, keys) for layer, keys in float8.items()}
        float8_names = WRAPPERS.union(*self._float8.values())
        self._taken = {path for name in float8_names for path in _subpaths(name)}
        self._parents = {path for name in float8_names for path in _prefixes(name)}
        self._text = reached_by_text(self._model)
        self._modules = dict(self._model.named_modules(remove_duplicate=False))

        self._names: set[str] = set()  # in transformers and in the files
        self._aliases: set[str] = set()  # in the servers
        self._subtrees: set[str] = set()  # modules with nothing but bf16 in them, such as a tower
        for layer in layers:
            if layer.name not in float8:
                self._names.add(layer.name)
                is_stack = layer.kind == "experts" and not experts_of(layer.name)
                self._add_aliases(f"{layer.name.rpartition('.')[0]}.experts" if is_stack else layer.name, layer.name)
        self._add_files(source, {key for keys in float8.values() for key in keys})

    def clashes(self) -> list[str]:
        """Return the float8 layers that a loader would take for bf16, or would fuse with a bf16 layer."""
        names = self._names | self._aliases
        # SGLang's rule is the loosest: it drops a leading `model.`, and looks for the rest anywhere in a name.
        entries = {name.removeprefix("model.") for name in names.union(*map(fused_names, names))}
        return [layer for layer, own in self._float8.items() if any(entries & _subpaths(name) for name in own)]

    def entries(self, format: Float8Format) -> list[str]:
        """Return the list for config.json. It is valid only if `clashes` is empty."""
        if not format.takes_patterns:
            # vLLM wants each exact name. SGLang also matches all that lies under an entry.
            return sorted(self._names | self._aliases | set(filter(self._is_free, self._subtrees)))
        # A pattern matches all under its path: servers ask about any stack of experts as `experts.0.gate_proj`.
        paths = set(filter(None, map(self._shortest_free_path, self._subtrees)))
        for alias in sorted(self._aliases):
            if not paths & _subpaths(alias):
                paths.add(self._shortest_free_path(alias) or alias)
        return sorted(self._names) + [rf"re:(.*\.)?{re.escape(path)}(\..*)?$" for path in sorted(paths)]

    def _all_names(self, layer: str, keys: Sequence[str]) -> set[str]:
        """Return the names of a float8 layer in transformers, in the files and in the servers."""
        names = {layer, *(experts_of(key) or key.removesuffix(".weight") for key in keys)}
        return names.union(*map(self._servers.in_text, names), *map(fused_names, names))

    def _add_files(self, source: ExportSource, float8_keys: set[str]) -> None:
        """Add the files' bf16 matrices and stacked experts, with those that transformers does not load."""
        loaded_as = {key: name for name, keys in source.parts.items() for key in keys}
        own = self._model.state_dict()
        for key, shape in source.shapes.items():
            name = source.names[key] or loaded_as.get(key, key)
            module = name.rpartition(".")[0]
            if key in float8_keys or isinstance(self._modules.get(module), nn.Embedding):
                continue
            if len(shape) == 2 and key.endswith(".weight"):
                self._names.add(key.removesuffix(".weight"))
            elif len(shape) != 3 or not experts_of(key):
                continue
            self._add_aliases(key.removesuffix(".weight"), module if name in own else None)

    def _add_aliases(self, name: str, module: str | None) -> None:
        """Add the servers' names for a bf16 layer. `module` is its name in transformers, if transformers loads it."""
        if experts := experts_of(name):
            name = experts
            self._aliases.add(name)
        if module is not None and self._modules.get(module) in self._text:
            self._aliases |= self._servers.in_text(name)
            return
        # Servers rename much inside towers and drafts, so the outermost module without float8 is ignored whole.
        root = next((path for path in _prefixes(name) if path not in self._parents), name)
        roots = {root} - {name}
        if module is None:
            is_appended = re.search(r"\.layers\.\d+$", root) is not None
            self._aliases |= self._servers.in_draft(name, is_appended=is_appended)
            roots |= self._servers.in_draft(root, is_appended=True) if is_appended else set()
        else:
            self._aliases |= self._servers.in_tower(name)
        self._subtrees |= roots

    def _is_free(self, path: str) -> bool:
        """Return whether no float8 layer has `path` in its name."""
        return path.removeprefix("model.") not in self._taken

    def _shortest_free_path(self, name: str) -> str | None:
        """Drop as much of the start of a name as is safe, since each server nests a model in its own way."""
        parts = name.split(".")
        is_whole_module = name in self._subtrees or parts[-1] == "experts"
        # A linear keeps its parent's name: a bare `out_proj` may be a server's name for some float8 layer.
        starts = reversed(range(len(parts) if is_whole_module else len(parts) - 1))
        paths = (".".join(parts[start:]) for start in starts if not parts[start].isdigit())
        return next(filter(self._is_free, paths), None)


def _prefixes(name: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _subpaths(name: str) -> set[str]:
    """Return every run of whole components in a dotted name."""
    parts = name.split(".")
    return {path for start in range(len(parts)) for path in _prefixes(".".join(parts[start:]))}
