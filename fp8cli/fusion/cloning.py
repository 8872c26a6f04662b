"""Clones a model so that its code runs in milliseconds on the CPU, whatever its weights' size, dtype and device."""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from fp8cli.compat.fsdp import unwrapped_class
from fp8cli.compat.linear_attention import delta_rule_namespace
from fp8cli.compat.modules import bare_copy, unwrapped
from fp8cli.errors import first_line
from fp8cli.float8.frozen_linear import StoredLinear
from fp8cli.float8.linear import Float8Layer, has_own_lora
from fp8cli.float8.probe import isolated_torch_state
from fp8cli.fusion.gathering import CannotFuseError
from fp8cli.fusion.intercepting import Announced, tensors_among
from fp8cli.fusion.structure import base_linear
from fp8cli.model.linear_subclasses import computes_linear

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_DUMMY_ATTENTION = "fp8cli_dummy"
_RANK = 4
_LARGEST_TENSOR = 2**22  # elements; a router's weight is smaller, and the experts' weights are far larger


def random_like(shape: tuple[int, ...], device: torch.device | str, dtype: torch.dtype, seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device, dtype=dtype)


@functools.lru_cache(maxsize=256)
def _random(*shape: int, seed: int) -> torch.Tensor:
    return random_like(shape, "cpu", torch.float32, seed)


def _mix(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Combine [B, heads, S, D] into [B, S, heads, D], so that every element counts."""
    heads = max(query.shape[1], value.shape[1])
    query, key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (query, key, value))
    mixed = F.pad((query + key.flip(-1)).cumsum(-1), (value.shape[-1] - key.shape[-1], 0))
    return (value + mixed / 8).transpose(1, 2).contiguous()


def _dummy_attention(_module: Any, *tensors: torch.Tensor, **named: Any) -> tuple[torch.Tensor, None]:
    given = [*tensors[:3], *(named[name] for name in ("query", "key", "value") if name in named)]
    return Announced(None, _mix).announce(*given), None


def dummy_delta_rule(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **named: Any) -> Any:
    """Stand in for the gated delta rule on [B, S, heads, D]."""

    def mix(*tensors: torch.Tensor) -> torch.Tensor:
        return (
            _mix(*(x.transpose(1, 2) for x in tensors[:3])) + (tensors[3] + tensors[4]).tanh().sum(-1)[..., None, None]
        )

    return Announced(None, mix).announce(query, key, value, named["g"].flatten(2), named["beta"].flatten(2)), None


def dummy_convolution(x: torch.Tensor, *_arguments: Any, **_named: Any) -> torch.Tensor:
    return Announced(None, torch.sin).announce(x)


AttentionInterface.register(_DUMMY_ATTENTION, _dummy_attention)


class LowRankLinear(nn.Module):
    """A random linear of rank 4. Its `weight` has the real shape, for code that reads that, and takes no memory."""

    def __init__(self, in_features: int, out_features: int, has_bias: bool, seed: int, is_transposed: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.seed, self.is_transposed = seed, is_transposed
        self.weight = _random(seed=0).expand(out_features, in_features)
        self.bias = _random(out_features, seed=seed) if has_bias else None
        self.gain = 1.0

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        down = _random(self.in_features, _RANK, seed=self.seed)
        up = _random(_RANK, self.out_features, seed=self.seed + 1)
        return input @ down @ up * (self.gain / (self.in_features * _RANK) ** 0.5)


def set_gain(modules: Iterable[nn.Module], gain: float) -> None:
    """Set the magnitude of each low-rank linear's output, for an input of magnitude 1."""
    for module in modules:
        if isinstance(module, LowRankLinear):
            module.gain = gain


def _repeating(shape: torch.Size) -> torch.Tensor:
    """Return a large tensor that takes no memory. A short last dimension varies, as it may tell cos from sin."""
    return _random(*(shape[-1:] if shape and shape[-1] <= _RANK else ()), seed=0).expand(shape)


def _embed(width: int, ids: torch.Tensor, *_arguments: Any, **_named: Any) -> torch.Tensor:
    return _random(*ids.shape[:2], width, seed=1).clone()


def _unchanged(*args: Any, **kwargs: Any) -> torch.Tensor:
    return tensors_among([*args, *kwargs.values()])[0].clone()


def _is_too_costly(module: nn.Module) -> bool:
    """Return whether a module has stacked or huge weights of its own, or is a recurrent layer with a scan."""
    weights = [x for x in module._parameters.values() if x is not None and not isinstance(module, nn.Conv1d)]
    has_scan = any(isinstance(child, nn.Conv1d) for child in module.children()) and not delta_rule_namespace(module)
    return has_scan or any(x.ndim > 2 or x.numel() > _LARGEST_TENSOR for x in weights)


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """Isolate a clone's run from the caller's state, and turn any failure of the model's code into a reason."""
    default_device = _CPU if torch.get_default_device() != _CPU else contextlib.nullcontext()
    try:
        with isolated_torch_state(_CPU), torch.random.fork_rng(devices=[]), default_device:
            yield
    except CannotFuseError:
        raise
    except Exception as error:
        log.debug("Tracing failed", exc_info=True)
        raise CannotFuseError(f"it cannot be traced ({first_line(error)})") from error


def clone_for_tracing(model: nn.Module, attention: str = _DUMMY_ATTENTION) -> dict[nn.Module, nn.Module]:
    """Return the clone of each module, in training mode, with random weights, and without hooks or adapters.

    Linears become low-rank, attention becomes a cheap mix, and experts and recurrent layers pass their input on.
    """
    clones: dict[nn.Module, nn.Module] = {}
    configs: dict[int, PreTrainedConfig] = {}

    def clone_config(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in configs:
            configs[id(config)] = copy.copy(config)
            configs[id(config)]._attn_implementation_internal = attention
        return configs[id(config)]

    def clone_tensor(tensor: torch.Tensor | None, seed: int) -> torch.Tensor | None:
        if tensor is None or tensor.is_floating_point():
            return None if tensor is None else 1 + _random(*tensor.shape, seed=seed) / 4
        return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.cpu()

    def clone_of(original: nn.Module, seed: int) -> nn.Module:
        clone: nn.Module
        linear = base_linear(original)
        # A router may be a small linear with a forward of its own, which then runs on random weights.
        is_ours = isinstance(linear, Float8Layer | StoredLinear)
        is_plain = is_ours or (linear and type(linear).forward is nn.Linear.forward)
        is_plain = is_plain or (linear and computes_linear(unwrapped_class(linear)))
        if has_own_lora(linear):
            clone = LowRankLinear(linear.weight.shape[1], len(linear.weight), linear.bias is not None, seed, False)
        elif linear and (is_plain or linear.in_features * linear.out_features > _LARGEST_TENSOR):
            clone = LowRankLinear(linear.in_features, linear.out_features, linear.bias is not None, seed, False)
        elif isinstance(base := original._modules.get("base_layer", original), Conv1D):
            clone = LowRankLinear(base.nx, base.nf, True, seed, True)
        else:
            clone = bare_clone(original, seed)
        return clones.setdefault(original, clone)

    def bare_clone(original: nn.Module, seed: int) -> nn.Module:
        original = unwrapped(original)
        clone = bare_copy(original)
        attributes = vars(clone)
        attributes.update({name: clone_config(x) for name, x in attributes.items() if isinstance(x, PreTrainedConfig)})
        if "gradient_checkpointing" in attributes:
            attributes["gradient_checkpointing"] = False
        if isinstance(original, nn.Embedding):
            attributes["forward"] = functools.partial(_embed, original.embedding_dim)
        elif _is_too_costly(original):
            attributes["forward"] = _unchanged
        for kind in ("_parameters", "_buffers"):
            for index, (name, tensor) in enumerate(getattr(original, kind).items()):
                is_unread = tensor is not None and ("forward" in attributes or tensor.numel() > _LARGEST_TENSOR)
                attributes[kind][name] = _repeating(tensor.shape) if is_unread else clone_tensor(tensor, seed + index)
        for index, (name, child) in enumerate(original._modules.items()):
            # All members of a list get the same seed, so that blocks share their random tensors.
            own_seed = seed if isinstance(original, nn.ModuleList) else (seed * 31 + index + 1) * 2 % 2**31
            clone._modules[name] = child if child is None else clones.get(child) or clone_of(child, own_seed)
        return clone

    clone_of(model, 1)
    return clones
