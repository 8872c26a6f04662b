"""The plugin contract; docs/plugins.md describes it. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import nn

    from fp8cli.float8.linear import Float8Layer
    from fp8cli.patching.conversion import Converter
    from fp8cli.plans.plan import Plan

Hook = Callable[Concatenate["PluginContext", Callable[..., Any], ...], Any]
SomeHook = TypeVar("SomeHook", bound=Hook)


@dataclass(frozen=True)
class PatchPoint:
    module: str
    attribute: str  # dotted, for a method
    hook: Hook
    optional: bool

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"


class Plugin:
    """What an entry point in the group `fp8cli.plugins` names. Its module must not import its target, or torch."""

    def __init__(self) -> None:
        self._points: list[PatchPoint] = []

    def wraps(self, module: str, attribute: str, *, optional: bool = False) -> Callable[[SomeHook], SomeHook]:
        """Once `module` is imported, calls of its function or method go to `hook(context, original, *args, **kwargs)`.

        A point that is missing is an error, unless it is `optional`.
        """

        def register(hook: SomeHook) -> SomeHook:
            self._points.append(PatchPoint(module, attribute, hook, optional))
            return hook

        return register


class PluginContext:
    """A hook's first argument: the user's options, and the way into the report."""

    def __init__(self, plugin: str, converter: Callable[[], Converter]) -> None:
        self._plugin, self._converter = plugin, converter

    def convert(
        self,
        model: nn.Module,
        *,
        head: nn.Module | None = None,
        leave: Mapping[nn.Module, str] | None = None,
        classes: Iterable[type[Float8Layer]] = (),
        **defaults: Any,
    ) -> Plan | None:
        """Converts the model in place. Returns None if it stays as it is, as when it has float8 layers already.

        `leave` maps modules that must not be converted to the reason. `classes` are float8 versions of the
        framework's own layers. `defaults` are planning options, for where the user named none.
        """
        return self._converter().convert(self._plugin, model, head, leave or {}, tuple(classes), defaults)

    def select(
        self, model: nn.Module, recipe: str, *, leave: Mapping[nn.Module, str] | None = None, **defaults: Any
    ) -> set[nn.Module]:
        """Plans and reports as `convert` does, but returns the layers, for another library to run in its `recipe`."""
        return self._converter().select(self._plugin, model, recipe, leave or {}, defaults)

    def witness(self, scale: torch.Tensor) -> torch.Tensor:
        """Proof of another library's float8 product, also in a compiled graph: use the result in place of `scale`."""
        return self._converter().witness.pass_through(scale)

    def note(self, text: str) -> None:
        """Adds a line to the report."""
        self._converter().note(self._plugin, text)
