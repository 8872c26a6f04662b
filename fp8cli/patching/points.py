"""Locates a patch point in its target package, and reports one that has moved."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from types import ModuleType
from typing import Any, NamedTuple

from fp8cli.errors import first_line
from fp8cli.patching.discovery import version_of
from fp8cli.patching.plugin import PatchPoint


class Location(NamedTuple):
    owner: Any  # a module or a class
    name: str
    member: Any  # as stored: a static or class method is still in its descriptor


def locate(point: PatchPoint, module: ModuleType) -> Location | None:
    *path, name = point.attribute.split(".")
    owner: Any = module
    try:
        for part in path:
            owner = getattr(owner, part)
        function = getattr(owner, name)
    except AttributeError:
        return None
    return Location(owner, name, inspect.getattr_static(owner, name, function)) if inspect.isroutine(function) else None


def module_exists(name: str, package: ModuleType) -> bool:
    """Return whether an imported top-level package has this module, without importing anything."""
    if name in sys.modules:
        return True
    folders, parts = list(getattr(package, "__path__", ())), name.split(".")
    for depth in range(2, len(parts) + 1):
        finders = filter(None, map(pkgutil.get_importer, folders))
        spec = next(filter(None, (finder.find_spec(".".join(parts[:depth])) for finder in finders)), None)
        if spec is None:
            return False
        folders = list(spec.submodule_search_locations or ())
    return True


def moved_message(plugin: str, point: PatchPoint) -> str:
    target = " ".join(filter(None, (point.package, version_of(point.package))))
    return (
        f"The plugin '{plugin}' patches {point}, which {target} does not have. Upgrade the plugin, install a version "
        f"of {point.package} that has it, or name only other plugins with --plugin."
    )


class Finding(NamedTuple):
    status: str  # ok, moved, absent (and optional), not installed, or import fails
    error: str | None = None


def examine(plugin: str, point: PatchPoint) -> Finding:
    """Import a patch point's target, and report whether the point is still there."""
    try:
        if importlib.util.find_spec(point.package) is None:
            return Finding("not installed")
        exists = module_exists(point.module, importlib.import_module(point.package))
        if exists and locate(point, importlib.import_module(point.module)):
            return Finding("ok")
    except (Exception, SystemExit) as error:
        return Finding("import fails", f"{point.package} fails to import: {type(error).__name__}: {first_line(error)}.")
    return Finding("absent") if point.optional else Finding("moved", moved_message(plugin, point))
