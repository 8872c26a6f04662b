"""Wraps each patch point as its module is imported, and takes the wrappers off again."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from fp8cli.errors import Fp8Error
from fp8cli.patching.plugin import PatchPoint, PluginContext
from fp8cli.patching.points import Location, locate, module_exists, moved_message
from fp8cli.patching.shared_folder import SharedFolder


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
