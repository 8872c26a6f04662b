"""Finds the installed plugins. Imports no torch, and none of their targets."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from fp8cli.errors import Fp8Error, UsageError, first_line, suggest
from fp8cli.patching.plugin import PatchPoint, Plugin

GROUP = "fp8cli.plugins"


@dataclass(frozen=True)
class InstalledPlugin:
    name: str
    source: str  # the distribution that it came with
    points: tuple[PatchPoint, ...] = ()
    error: str | None = None  # why it cannot be used

    @property
    def complaint(self) -> str:
        return f"The plugin '{self.name}' ({self.source}) is broken, and is left out: {self.error}."


def installed_plugins(names: Sequence[str] = ()) -> list[InstalledPlugin]:
    """Load the named plugins, or all if none is named, including broken ones. No others are imported."""
    entries = [entry for entry in metadata.entry_points(group=GROUP) if not names or entry.name in names]
    return sorted(map(_load, entries), key=lambda plugin: plugin.name)


def chosen_plugins(names: Sequence[str]) -> list[InstalledPlugin]:
    """Load the plugins that a user named, or all. Each name must exist, and at least one plugin must work."""
    known = sorted(entry.name for entry in metadata.entry_points(group=GROUP))
    if not known:
        raise Fp8Error("No plugins are installed, not even the built-in ones. Install fp8cli with pip.")
    for name in names:
        if name not in known:
            raise UsageError(f"No plugin is called '{name}'. {suggest(name, known)}")
    chosen = installed_plugins(names)
    if all(plugin.error for plugin in chosen):
        raise Fp8Error(f"{chosen[0].complaint} No other is left to use.")
    return chosen


def version_of(package: str) -> str | None:
    """Return the version of the distribution that provides a top-level package."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return next((metadata.version(name) for name in _distributions().get(package, ())), None)


_distributions = functools.cache(metadata.packages_distributions)


def _load(entry: metadata.EntryPoint) -> InstalledPlugin:
    source = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
    try:
        plugin = entry.load()
    except (Exception, SystemExit) as error:
        return InstalledPlugin(entry.name, source, error=f"{type(error).__name__}: {first_line(error)}")
    if not isinstance(plugin, Plugin):
        return InstalledPlugin(entry.name, source, error=f"{entry.value} is not an fp8cli.Plugin")
    if not plugin._points:
        return InstalledPlugin(entry.name, source, error="it wraps nothing")
    return InstalledPlugin(entry.name, source, tuple(plugin._points))
