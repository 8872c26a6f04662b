"""The plugin contract; docs/plugins.md describes it. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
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
    """The object that an `fp8cli.plugins` entry point names. Its module must import neither its target nor torch."""

    def __init__(self) -> None:
        self._points: list[PatchPoint] = []

    def wraps(self, module: str, attribute: str, *, optional: bool = False) -> Callable[[SomeHook], SomeHook]:
        """Route calls of a function or method to `hook(context, original, *args, **kwargs)`, once `module` is imported.

        It is an error if the attribute is missing, unless it is `optional`.
        """

        def register(hook: SomeHook) -> SomeHook:
            self._points.append(PatchPoint(module, attribute, hook, optional))
            return hook

        return register


class PluginContext:
    """A hook's first argument, through which it converts models by the user's options and adds to the report."""

    def __init__(self, plugin: str, converter: Callable[[], Converter]) -> None:
        self._plugin, self._converter = plugin, converter

    def convert(
        self,
        model: nn.Module,
        *,
        head: nn.Module | None = None,
        leave: Mapping[nn.Module, str] | None = None,
        classes: Iterable[type[Float8Layer]] = (),
        will_shard: bool = False,
        **defaults: Any,
    ) -> Plan | None:
        """Convert the model in place, and return the plan. Return None if it stays as is, as when already in float8.

        `leave` maps modules that must not be converted to the reason. `classes` are float8 versions of the
        framework's own layers. `will_shard` says that the framework is about to shard the weights. `defaults` are
        planning options that apply unless the user set them.
        """
        return self._converter().convert(self._plugin, model, head, leave or {}, tuple(classes), will_shard, defaults)

    def keep_forward_exact(self, model: nn.Module, reason: str) -> None:
        """State that the model's outputs must stay those of bf16, before or after any plugin converts it.

        Only its gradients then use float8. `reason` is a clause, such as "DPO subtracts log-probabilities".
        """
        self._converter().keep_forward_exact(self._plugin, model, reason)

    def paused(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return a context in which a model that a plugin converted runs its original code, as generation should."""
        return self._converter().paused(model)

    def select(
        self, model: nn.Module, recipe: str, *, leave: Mapping[nn.Module, str] | None = None, **defaults: Any
    ) -> set[nn.Module]:
        """Plan and report as `convert` does, but return the chosen layers, for another library to run in `recipe`."""
        return self._converter().select(self._plugin, model, recipe, leave or {}, defaults)

    def witness(self, scale: torch.Tensor) -> torch.Tensor:
        """Record that another library's float8 GEMM runs, also when compiled. Give the GEMM the result as its scale."""
        return self._converter().recorder.pass_through(scale)

    def note(self, text: str) -> None:
        """Add a line to the report."""
        self._converter().note(self._plugin, text)
