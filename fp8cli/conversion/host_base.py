"""`--lora-base fp8` in someone else's loop, which may still save or merge the base. The originals wait on the host."""

import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8cli.compat.modules import tensors_of, unwrapped
from fp8cli.conversion.apply import RESTORE, store_base
from fp8cli.errors import UsageError
from fp8cli.model.experts import weights_of
from fp8cli.plans.plan import Plan

log = logging.getLogger(__name__)


class _Original(NamedTuple):
    """A converted layer before its weights were stored in float8."""

    cls: type
    tensors: dict[str, Any]
    attributes: set[str]
    is_transposed: bool | None  # of experts


class HostBase:
    """Stores a converted model's frozen layers in float8. Its state dict still has the original weights."""

    def __init__(self, model: nn.Module, plan: Plan, device: torch.device | None) -> None:
        layers = [model.get_submodule(x.name) for x in plan.float8_layers if x.kind != "head"]
        homes = {weight: weight.device for x in layers for weight in weights_of(x) if not weight.requires_grad}
        if not homes:
            raise UsageError("--lora-base fp8 is for a frozen base, and this script trains all of its layers.")
        before = {x: _Original(type(x), tensors_of(x), set(vars(x)), vars(x).get("is_transposed")) for x in layers}
        for weight in homes:
            weight.data = weight.data.cpu()
        device = device or next(iter(homes.values()))
        store_base(model, plan, device)
        for weight in homes.keys() & set(model.parameters()):  # These were not stored, such as tied ones.
            weight.data = weight.data.to(homes[weight])

        self._originals = {x: original for x, original in before.items() if _replaced(x, original)}
        self._wrappers = [x for x in model.modules() if hasattr(x, "merge") and unwrapped(x) in self._originals]
        self._hooks = []
        for layer in self._originals:
            vars(layer)[RESTORE] = self.restore
            self._hooks.append(layer.register_state_dict_post_hook(functools.partial(self._save)))
            self._hooks.append(layer.register_load_state_dict_pre_hook(self._load))
        for wrapper in self._wrappers:
            vars(wrapper)["merge"] = functools.partial(self._merge, wrapper)

    def restore(self) -> None:
        """Put the original weights back. The layers stay converted, and cast them on each call."""
        for hook in self._hooks:
            hook.remove()
        for wrapper in self._wrappers:
            del wrapper.merge
        for layer, original in self._originals.items():
            for name, weight in _replaced(layer, original).items():
                weight.data = weight.data.to(getattr(layer, name).device)
                setattr(layer, name, weight)
            for name in (tensors_of(layer).keys() - original.tensors.keys()) | (
                vars(layer).keys() - original.attributes
            ):
                delattr(layer, name)
            if original.is_transposed is not None:
                vars(layer)["is_transposed"] = original.is_transposed
            layer.__class__ = original.cls
        self._originals, self._wrappers, self._hooks = {}, [], []

    def _save(self, layer: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
        state.update({prefix + name: x.detach() for name, x in _replaced(layer, self._originals[layer]).items()})

    def _load(self, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Accept a checkpoint with the same base, as when a run resumes. Another one ends the storing."""
        for name, weight in _replaced(layer, self._originals[layer]).items():
            if prefix + name in state:
                if not torch.equal(state[prefix + name].to(weight), weight):
                    return self._give_up("load other weights")
                state[prefix + name] = getattr(layer, name)

    def _merge(self, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        self._give_up("merge the adapters")
        wrapper.merge(*args, **kwargs)

    def _give_up(self, purpose: str) -> None:
        log.warning("The base is back in high precision to %s, and takes its full memory again.", purpose)
        self.restore()


def _replaced(layer: nn.Module, original: _Original) -> dict[str, nn.Parameter]:
    """Return the layer's original weights that float8 ones have replaced."""
    now = tensors_of(layer)
    return {
        name: x for name, x in original.tensors.items() if x is not None and now[name].dtype == torch.int8 != x.dtype
    }
