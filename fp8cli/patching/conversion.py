"""Plans and converts the models that plugins hand over, and records each for the report."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fp8cli.compat.compiler import is_compiled
from fp8cli.compat.fsdp import is_fsdp_managed, unwrapped_class
from fp8cli.conversion.apply import RESTORE, apply_plan, revert, reverted
from fp8cli.conversion.host_base import HostBase
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.float8.linear import Float8Layer
from fp8cli.fusion.structure import inner_blocks
from fp8cli.hardware.target import target_here
from fp8cli.model.layers import Hints, find_layers, head_of
from fp8cli.patching.gemm_recorder import GemmRecorder
from fp8cli.patching.shared_folder import SharedFolder
from fp8cli.planner.planner import is_declined_for_speed, make_plan, resolve_request, why_no_float8
from fp8cli.plans.plan import Plan
from fp8cli.settings import flag

log = logging.getLogger(__name__)


class _NothingToConvertError(Fp8Error):
    pass


class Converter:
    def __init__(self, options: Mapping[str, Any], folder: SharedFolder, recorder: GemmRecorder) -> None:
        self.options, self.folder, self.recorder = options, folder, recorder
        self._numbers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._models = 0
        self._notes: set[tuple[str, str]] = set()
        self._arguments: WeakKeyDictionary[nn.Module, tuple[Any, ...]] = WeakKeyDictionary()  # to convert again
        self._exact: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # why the forward pass must be exact

    def convert(
        self,
        plugin: str,
        model: nn.Module,
        head: nn.Module | None,
        leave: Mapping[nn.Module, str],
        classes: Sequence[type[Float8Layer]],
        will_shard: bool,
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
        reason = self._why_exact(model)
        is_exact = reason and self.options.get("forward") != "fp8"
        plan = self._plan(model, hints, defaults, {"forward": "bf16"} if is_exact else {})
        if plan is None:
            return None
        if is_exact:
            self._say(plugin, f"{reason}, so the forward pass stays in bf16, and only the gradients use float8.")
        elif reason:
            self._warn_of_noise(plugin, reason, "--forward fp8 asks for that")
        plan = replace(plan, decodes_in_bf16=True)
        self._arguments[model] = head, leave, classes, will_shard, defaults
        number = self._record(plugin, model, plan, plan.recipe, by="fp8cli")
        self.recorder.expect_blocks(number, inner_blocks(model))
        apply_plan(model, plan, classes)
        if plan.options.lora_base == "fp8":
            with self._recording_errors(model):
                if will_shard or any(map(is_fsdp_managed, model.modules())):
                    raise UsageError("--lora-base fp8 cannot be sharded. Leave it out, or train without sharding.")
                HostBase(model, plan, None if plan.emulated else target_here(plan.arch, False).device)
        self.recorder.expect(number, {layer.name: model.get_submodule(layer.name) for layer in plan.float8_layers})
        return plan

    def keep_forward_exact(self, plugin: str, model: nn.Module, reason: str) -> None:
        model = _unwrapped(model)
        if model in self._exact:
            return
        self._exact[model] = reason
        layers = filter(_is_float8, model.modules())
        if not any(not isinstance(layer, Float8Layer) or layer.float8.forward for layer in layers):
            return
        if model in self._arguments:
            revert(model)
            self.convert(plugin, model, *self._arguments[model])
        else:
            self._warn_of_noise(plugin, reason, "the script converted the model itself")

    def paused(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        layers = [module for module in model.modules() if isinstance(module, Float8Layer)]
        # A stored base has no bf16 weights to run on, and decodes without casts anyway.
        may_pause = layers and all(x.float8.decodes_in_bf16 and RESTORE not in vars(x) for x in layers)
        return reverted(model) if may_pause else contextlib.nullcontext()

    def select(
        self, plugin: str, model: nn.Module, recipe: str, leave: Mapping[nn.Module, str], defaults: Mapping[str, Any]
    ) -> set[nn.Module]:
        model = _unwrapped(model)
        # The library replaces the layer, so any class that multiplies as nn.Linear does will do.
        linear = {unwrapped_class(module) for module in model.modules() if type(module).forward is nn.Linear.forward}
        stacks = (model.get_submodule(layer.name) for layer in find_layers(model) if layer.kind == "experts")
        experts = dict.fromkeys(stacks, "the script's library converts only linears")
        plan = self._plan(model, Hints(_head(model), {**experts, **leave}, linear), defaults, {})
        if plan is None:
            return set()
        self._record(plugin, model, plan, recipe, by="library")
        if (named := self.options.get("recipe", "auto")) != "auto" and not recipe.endswith(f" {named}"):
            self.note(plugin, f"--recipe {named} does not apply: the script's own layers run, in {recipe}.")
        for option, value in (("forward", "bf16"), ("lora_base", "fp8")):
            if self.options.get(option) == value:
                self._say(plugin, f"{flag(option)} {value} does not apply: the script's own layers run.")
        if reason := self._why_exact(model):
            self._warn_of_noise(plugin, reason, f"the script asks for {recipe}")
        return {model.get_submodule(layer.name) for layer in plan.float8_layers}

    def note(self, plugin: str, text: str) -> None:
        if (plugin, text) not in self._notes:  # A hook may repeat its note on every step.
            self._notes.add((plugin, text))
            self.folder.record("note", text=f"{plugin}: {text}")

    def _say(self, plugin: str, text: str) -> None:
        """Warn now, and again in the report."""
        log.warning("%s: %s", plugin, text)
        self.note(plugin, text)

    def _why_exact(self, model: nn.Module) -> str | None:
        return next((self._exact[module] for module in model.modules() if module in self._exact), None)

    def _warn_of_noise(self, plugin: str, reason: str, cause: str) -> None:
        self._say(plugin, f"{reason}, and float8's noise can swamp the difference. The forward pass has it: {cause}.")

    @contextlib.contextmanager
    def _recording_errors(self, model: nn.Module) -> Iterator[None]:
        try:
            yield
        except Fp8Error as error:
            self.folder.record("error", text=f"{unwrapped_class(model).__name__}: {error}")
            raise

    def _plan(
        self, model: nn.Module, hints: Hints, defaults: Mapping[str, Any], required: Mapping[str, Any]
    ) -> Plan | None:
        """Plan a model by the user's options, over `defaults` and under `required`. Return None to leave it alone."""
        name = unwrapped_class(model).__name__
        if self.options.get("recipe") == "bf16":
            return None
        if not find_layers(model, hints):
            self.folder.record("left", text=f"{name} has no linear layers.")
            return None
        guessed = {"compile": is_compiled(model)} | {key: value for key, value in defaults.items() if value is not None}
        if "plan" in self.options:
            guessed = {}  # Guessed options would conflict with a saved plan.
        with self._recording_errors(model):
            try:
                plan = make_plan(model, resolve_request({**guessed, **self.options, **required}, "run"), hints)
                if not plan.float8_layers:
                    raise _NothingToConvertError(_why_nothing(plan))
            except (UsageError, _NothingToConvertError) as error:
                # Globs and saved plans are written for the main model, and a helper may be too small to gain.
                if not self._models or self._numbers.get(model) == 1:
                    raise
                self.folder.record("note", text=f"{name} stays as it is. {error}")
                return None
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
            is_exact=plan.options.forward == "bf16" and by == "fp8cli",
            unfused=_unfused_blocks(plan) if by == "fp8cli" else {},
            fused=plan.prediction.fused_blocks if by == "fp8cli" and plan.fuses else 0,
            layers=[(layer.name, layer.action, layer.reason) for layer in plan.layers],
        )
        count = f"{len(plan.float8_layers)} of {len(plan.layers)}"
        log.info("%s: %s layers of %s are now %s float8.", plugin, count, name, recipe)
        if by == "fp8cli" and plan.fuses:
            log.info("%s: %d of its blocks are fused.", plugin, plan.prediction.fused_blocks)
        if emulated:
            log.warning("Float8 is emulated here: %s's numerics and rules, none of its speed.", plan.arch)
        return number


def _unfused_blocks(plan: Plan) -> dict[str, int]:
    """Return how many blocks stay unfused, for each reason."""
    not_asked = {"under emulation, only --fuse fuses them": 0 if plan.fuses else plan.prediction.fused_blocks}
    return {reason: count for reason, count in (plan.prediction.unfused_blocks | not_asked).items() if count}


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
