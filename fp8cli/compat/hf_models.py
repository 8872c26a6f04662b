"""Private attributes of Hugging Face models. Covers transformers 5.17 to 5.27, and accelerate 1.15 to 1.16."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils import output_capturing


def build_from_config(cls: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Do for a model's own class what `from_config` does for an auto class."""
    return cls._from_config(config, dtype=dtype)


def collects_attention_weights(hook: Callable[..., Any]) -> bool:
    """Return whether a hook is the one that serves `output_attentions`. It reads nothing but the attention weights.

    transformers installs it for good as soon as any extra output is asked for, such as the routers' logits.
    """
    return getattr(hook, "__module__", None) == output_capturing.__name__ and _captured_key(hook) == "attentions"


@functools.lru_cache(maxsize=1024)
def _captured_key(hook: Callable[..., Any]) -> Any:
    return inspect.getclosurevars(hook).nonlocals.get("key")


def auto_mapping(auto_class: str) -> Any:
    """Return the auto class's mapping from config classes to model classes."""
    return getattr(transformers, auto_class)._model_mapping


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def reset_attention_implementation(config: PreTrainedConfig) -> None:
    """Let transformers choose the attention, whatever config.json asked for."""
    config._attn_implementation = None


def takes_varlen_attention(model: PreTrainedModel) -> bool:
    """Return whether the model calls a registered attention function, and needs no mask in it for text."""
    # Gemma 3 needs a mask only for its images, and so its text model alone claims flash attention.
    takes_flash = model._supports_flash_attn or getattr(model.get_decoder(), "_supports_flash_attn", False)
    return takes_flash and model._can_set_attn_implementation()


def float32_patterns(model: PreTrainedModel, in_any_dtype: bool) -> Collection[str]:
    """Return the name parts of what loads in float32. Without `in_any_dtype`, add those that do so only for float16."""
    return {*(model._keep_in_fp32_modules_strict or ()), *(() if in_any_dtype else model._keep_in_fp32_modules or ())}


def unsaved_keys(model: PreTrainedModel) -> Collection[str]:
    """Return the state-dict keys that `save_pretrained` leaves out."""
    return model._keys_to_ignore_on_save or ()


def classes_replaced_for(quant_method: str) -> set[str]:
    """Return the names of the module classes that transformers swaps for others to load this quantization."""
    table: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION
    return {name for name, entry in table.items() if quant_method in entry["quantization_methods"]}


def reset_accelerate() -> None:
    """Forget accelerate's process-wide state, so that the next Accelerator reads its environment again."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
