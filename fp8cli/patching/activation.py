"""Turns the plugins on: in a script through `patch`, and in each process that a run starts. Imports no torch."""

import atexit
import functools
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from fp8cli.compat.shutdown import wait_for_gloo_at_exit
from fp8cli.errors import Fp8Error, printable
from fp8cli.patching.discovery import InstalledPlugin, chosen_plugins, installed_plugins
from fp8cli.patching.hooks import Hooks
from fp8cli.patching.plugin import PluginContext
from fp8cli.patching.report import Report, read_report
from fp8cli.patching.shared_folder import FLOAT8_MODULE, Settings, SharedFolder

if TYPE_CHECKING:
    from fp8cli.patching.conversion import Converter
    from fp8cli.patching.gemm_recorder import GemmRecorder

log = logging.getLogger(__name__)

_hooks: Hooks | None = None
_patches: "Patches | None" = None


class Patches:
    """The active patches, which `patch` returns. As a context manager, it undoes them on exit."""

    def __init__(self, folder: SharedFolder, hooks: Hooks, is_inherited: bool) -> None:
        self._folder, self._hooks, self._pid = folder, hooks, os.getpid()
        self._last_report: Report | None = None
        self._is_inherited = is_inherited  # A parent process owns the run, and checks it.
        if not is_inherited:
            folder.add_to(os.environ)
        atexit.register(self._finish)

    def report(self) -> str:
        """Return what has been converted, padded, skipped and run so far, as `fp8 run` prints it."""
        return "\n".join(map(printable, self._report().lines))

    def check(self) -> None:
        """Raise an Fp8Error, with the likely cause, unless float8 GEMMs have run on every rank."""
        if failure := self._report().fault:
            raise Fp8Error(failure)

    def undo(self) -> None:
        """Remove the patches. Models stay converted until `revert`."""
        if self._last_report:
            return
        self._last_report = self._report()
        self._hooks.undo()
        atexit.unregister(self._finish)
        if not self._is_inherited:
            self._folder.take_from(os.environ)
        if self._owns_the_run:
            self._folder.remove()

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.undo()
        else:
            self._finish()

    @property
    def _owns_the_run(self) -> bool:
        return not self._is_inherited and os.getpid() == self._pid

    def _report(self) -> Report:
        return self._last_report or read_report(self._folder)

    def _finish(self) -> None:
        self.undo()
        if self._owns_the_run and (failure := self._report().fault):
            log.warning("%s", printable(failure))


def patch(*, plugins: str | Sequence[str] = (), **options: Any) -> Patches:
    """Activate the plugins, or those named, in this process and in every Python that it starts.

    `options` are the planning options. Calling it again replaces the earlier call.
    """
    global _patches
    names = [plugins] if isinstance(plugins, str) else list(plugins)
    named, found = checked_options(options), chosen_plugins(names)
    if _patches:
        _patches.undo()
    if inherited := SharedFolder.inherited():
        folder, outer = inherited, inherited.settings()
        named, found = {**named, **outer.options}, installed_plugins(outer.plugins or names)
    else:
        folder = open_run(Settings(named, names), found)
    try:
        hooks = _activate(folder, found, named)
    except BaseException:
        if not inherited:
            folder.remove()
        raise
    _patches = Patches(folder, hooks, is_inherited=inherited is not None)
    return _patches


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate and return the planning options that were given, so that a mistake shows before a model is loaded."""
    from fp8cli.plans.options import PlanOptions
    from fp8cli.settings import read_settings

    given = dict(options)
    plan, emulate = given.pop("plan", None), given.pop("emulate", None)
    named = read_settings(PlanOptions, given)
    PlanOptions(**named)
    if plan is not None:
        from fp8cli.plans.plan import Plan
        from fp8cli.plans.saved import read_plan

        named["plan"] = plan if isinstance(plan, Plan) else Path(plan).absolute()
        read_plan(named["plan"])
    return {**named, "emulate": True} if emulate else named


def open_run(settings: Settings, plugins: Sequence[InstalledPlugin]) -> SharedFolder:
    """Create the folder that a run's processes share, and save the settings and any plan in it."""
    for plugin in plugins:
        if plugin.error:
            log.warning("%s", printable(plugin.complaint))
    folder = SharedFolder.create({point.package for plugin in plugins for point in plugin.points})
    plan = settings.options.get("plan")
    if plan is not None:
        path = plan if isinstance(plan, Path) else folder.path / "plan.yaml"
        if path is not plan:
            plan.save(path)
        settings = replace(settings, options={**settings.options, "plan": str(path)})
    folder.save_settings(settings)
    return folder


def start_worker() -> bool:
    """Activate the plugins in a process of the run, for startup.py. Return False if its settings cannot be read."""
    folder = SharedFolder.inherited()
    if folder is None or _hooks is not None:
        return True
    try:
        settings = folder.settings()
    except Fp8Error:
        return False
    _log_to_stderr(settings.debug)
    if "RANK" in os.environ:
        wait_for_gloo_at_exit()
    _activate(folder, installed_plugins(settings.plugins), settings.options)
    return True


def _activate(folder: SharedFolder, plugins: Sequence[InstalledPlugin], options: Mapping[str, Any]) -> Hooks:
    global _hooks
    if _hooks:
        _hooks.undo()
    hooks = _hooks = Hooks(folder)

    @functools.cache
    def recorder() -> "GemmRecorder":
        from fp8cli.patching.gemm_recorder import GemmRecorder

        return hooks.on_undo.enter_context(GemmRecorder(folder))

    @functools.cache
    def converter() -> "Converter":
        from fp8cli.patching.conversion import Converter

        return Converter(options, folder, recorder())

    try:
        hooks.when_imported(FLOAT8_MODULE, lambda _: recorder())  # A script may also call `convert` itself.
        for plugin in plugins:
            if plugin.error:
                folder.record("broken", text=plugin.complaint)
            context = PluginContext(plugin.name, converter)
            for point in plugin.points:
                hooks.add(plugin.name, point, context)
    except BaseException:
        hooks.undo()
        raise
    return hooks


class _Prefixed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"fp8: {printable(record.getMessage())}"


def _log_to_stderr(debug: bool) -> None:
    """Print our log, and an uncaught Fp8Error, as lines that start with `fp8:`."""
    handler, logger = logging.StreamHandler(), logging.getLogger("fp8cli")
    handler.setFormatter(_Prefixed())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    earlier = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, Fp8Error) and not debug:
            sys.stderr.write(f"fp8: {printable(error)}\n")
        else:
            earlier(kind, error, trace)

    sys.excepthook = show
