"""Finds each patch point and wraps it as its module is imported, and takes the wrappers off again."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import ClassMethodDescriptorType, ModuleType
from typing import Any, NamedTuple

from wrapt import register_post_import_hook

from fp8cli.errors import Fp8Error, first_line
from fp8cli.patching.discovery import version_of
from fp8cli.patching.plugin import PatchPoint, PluginContext
from fp8cli.patching.shared_folder import SharedFolder


class Location(NamedTuple):
    owner: Any  # a module or a class
    name: str
    member: Any  # as stored: a static or class method is still in its descriptor


class Finding(NamedTuple):
    status: str  # ok, moved, absent (and optional), not installed, or import fails
    error: str | None = None


class Hooks:
    def __init__(self, folder: SharedFolder) -> None:
        self.folder = folder
        self.active = True
        self.on_undo = contextlib.ExitStack()

    def when_imported(self, name: str, action: Callable[[ModuleType], object]) -> None:
        """Run `action` on the module when it is imported, or now if it already has been."""
        register_post_import_hook(lambda module: self.active and action(module), name)

    def add(self, plugin: str, point: PatchPoint, context: PluginContext) -> None:
        def moved() -> None:
            if not point.optional:
                self.folder.record("error", text=moved_message(plugin, point))
                raise Fp8Error(moved_message(plugin, point))

        def check_package(package: ModuleType) -> None:
            # A lone file by that name, such as a project's own lightning.py, is not the target.
            if hasattr(package, "__path__") and not module_exists(point.module, package):
                moved()

        def wrap(module: ModuleType) -> None:
            if (location := locate(point, module)) is None:
                return moved()
            self._wrap(location, point, context)
            self.folder.record("patched", package=point.package)

        self.when_imported(point.package, check_package)
        self.when_imported(point.module, wrap)

    def undo(self) -> None:
        self.active = False
        self.on_undo.close()

    def _wrap(self, location: Location, point: PatchPoint, context: PluginContext) -> None:
        owner, name, member = location
        is_descriptor = isinstance(member, staticmethod | classmethod)
        original, hook = member.__func__ if is_descriptor else member, point.hook

        # The wrapper checks `active`, since someone may hold a reference to it after `undo`.
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(context, original, *args, **kwargs) if self.active else original(*args, **kwargs)

        replacement = type(member)(wrapper) if is_descriptor else wrapper
        if isinstance(member, ClassMethodDescriptorType):  # From torch 2.14, `Function.apply` is such a method, in C.
            replacement = classmethod(wrapper)
        is_inherited = name not in vars(owner)
        setattr(owner, name, replacement)

        def restore() -> None:
            if vars(owner).get(name) is not replacement:
                return  # Another library has wrapped it since, and keeps its patch.
            if is_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, member)

        self.on_undo.callback(restore)
        if isinstance(owner, ModuleType):
            _rebind(original, wrapper)
            self.on_undo.callback(_rebind, wrapper, original)


def _rebind(old: object, new: object) -> None:
    """Replace `old` in every module that has imported it by name, as with `from module import function`."""
    for module in list(sys.modules.values()):
        # This bypasses a lazy module's attribute look-up, which would import it.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        names.update({name: new for name, value in list(names.items()) if value is old})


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
