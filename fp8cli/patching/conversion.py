"""Plans and converts the models that plugins hand over, and records each for the report."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fp8cli.compat.compiler import is_compiled
from fp8cli.compat.fsdp import unwrapped_class
from fp8cli.conversion.apply import apply_plan
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.float8.linear import Float8Layer
from fp8cli.model.experts import is_in_registry
from fp8cli.model.layers import Hints, find_layers, head_of
from fp8cli.patching.gemm_recorder import GemmRecorder
from fp8cli.patching.shared_folder import SharedFolder
from fp8cli.planner.planner import is_declined_for_speed, make_plan, resolve_request, why_no_float8
from fp8cli.plans.plan import Plan

log = logging.getLogger(__name__)


class _NothingToConvertError(Fp8Error):
    pass


class Converter:
    def __init__(self, options: Mapping[str, Any], folder: SharedFolder, recorder: GemmRecorder) -> None:
        self.options, self.folder, self.recorder = options, folder, recorder
        self._numbers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._models = 0

    def convert(
        self,
        plugin: str,
        model: nn.Module,
        head: nn.Module | None,
        leave: Mapping[nn.Module, str],
        classes: Sequence[type[Float8Layer]],
        defaults: Mapping[str, Any],
    ) -> Plan | None:
        model = _unwrapped(model)
        if layer := next(filter(_is_float8, model.modules()), None):
            if not isinstance(layer, Float8Layer):
                library = unwrapped_class(layer).__module__.partition(".")[0]
                hint = " Keep the plugin 'torchao' active to watch them." * (library == "torchao")
                name = unwrapped_class(model).__name__
                self.folder.record("left", text=f"{name} has {library}'s own float8 layers, and was left alone.{hint}")
            return None
        hints = Hints(_head(model) if head is None else head, leave, [cls.plain_class for cls in classes])
        plan = self._plan(model, hints, defaults)
        if plan:
            number = self._record(plugin, model, plan, plan.recipe, by="fp8cli")
            apply_plan(model, plan, classes)
            self.recorder.expect(number, {layer.name: model.get_submodule(layer.name) for layer in plan.float8_layers})
        return plan

    def select(
        self, plugin: str, model: nn.Module, recipe: str, leave: Mapping[nn.Module, str], defaults: Mapping[str, Any]
    ) -> set[nn.Module]:
        model = _unwrapped(model)
        # The library replaces the layer, so any class that multiplies as nn.Linear does will do.
        linear = {unwrapped_class(module) for module in model.modules() if type(module).forward is nn.Linear.forward}
        experts = dict.fromkeys(filter(is_in_registry, model.modules()), "the script's library converts only linears")
        plan = self._plan(model, Hints(_head(model), {**experts, **leave}, linear), defaults)
        if plan is None:
            return set()
        self._record(plugin, model, plan, recipe, by="library")
        if (named := self.options.get("recipe", "auto")) != "auto" and not recipe.endswith(f" {named}"):
            self.note(plugin, f"--recipe {named} does not apply: the script's own layers run, in {recipe}.")
        return {model.get_submodule(layer.name) for layer in plan.float8_layers}

    def note(self, plugin: str, text: str) -> None:
        self.folder.record("note", text=f"{plugin}: {text}")

    def _plan(self, model: nn.Module, hints: Hints, defaults: Mapping[str, Any]) -> Plan | None:
        """Plan a model. Return None if it is to stay unconverted."""
        name = unwrapped_class(model).__name__
        if self.options.get("recipe") == "bf16":
            return None
        if not find_layers(model, hints):
            self.folder.record("left", text=f"{name} has no linear layers.")
            return None
        guessed = {"compile": is_compiled(model)} | {key: value for key, value in defaults.items() if value is not None}
        if "plan" in self.options:
            guessed = {}  # Guessed options would conflict with a saved plan.
        try:
            plan = make_plan(model, resolve_request({**guessed, **self.options}, "run"), hints)
            if not plan.float8_layers:
                raise _NothingToConvertError(_why_nothing(plan))
        except Fp8Error as error:
            # Globs and saved plans are written for the main model, and a helper beside it may be too small to gain.
            if self._models and isinstance(error, UsageError | _NothingToConvertError):
                self.folder.record("note", text=f"{name} stays as it is. {error}")
                return None
            self.folder.record("error", text=f"{name}: {error}")
            raise
        return plan

    def _record(self, plugin: str, model: nn.Module, plan: Plan, recipe: str, by: str) -> int:
        """Record a plan for the report, and return the model's number. A model converted again keeps its number."""
        self._models += 1
        number = self._numbers.setdefault(model, self._models) if by == "fp8cli" else self._models
        name = unwrapped_class(model).__name__
        emulated = plan.emulated and by == "fp8cli"
        self.folder.record(
            "planned",
            model=number,
            name=name,
            plugin=plugin,
            by=by,
            recipe=recipe,
            arch=plan.arch,
            emulated=emulated,
            tokens=plan.options.tokens if plan.options.layers == "auto" and not plan.emulated else None,
            layers=[(layer.name, layer.action, layer.reason) for layer in plan.layers],
        )
        count = f"{len(plan.float8_layers)} of {len(plan.layers)}"
        log.info("%s: %s layers of %s are now %s float8.", plugin, count, name, recipe)
        if by == "fp8cli" and plan.fuses:
            log.info("%s: %d of its blocks run fused.", plugin, plan.prediction.fused_blocks)
        if emulated:
            log.warning("Float8 is emulated here: %s's numerics and rules, none of its speed.", plan.arch)
        return number


def _why_nothing(plan: Plan) -> str:
    cause = f"{why_no_float8(plan)}."
    if is_declined_for_speed(plan) and not plan.options.compile:
        return f"{cause} Compiled, it may pay: turn that on in the script, or if it is on, add --compile."
    return cause


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"A plugin must hand over a torch.nn.Module, not {type(model).__name__}.")
    is_replicated = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return _unwrapped(model.get_submodule("module")) if is_replicated else model


def _head(model: nn.Module) -> nn.Module | None:
    """Find the LM head in any submodule, as the language model may be only a part of what is trained."""
    return next((head for head in map(head_of, model.modules()) if head is not None), None)


def _is_float8(module: nn.Module) -> bool:
    cls = unwrapped_class(module)
    return isinstance(module, Float8Layer) or "Float8" in cls.__name__ or "transformer_engine" in cls.__module__
