"""The linears in a model's blocks: those that get a LoRA adapter, and those that are served in float8."""

import re

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fp8cli.model.layers import Layer, find_layers
from fp8cli.model.obstacles import UNKNOWN_CLASS

_IN_A_BLOCK = re.compile(r"\.\d+\.")


def reached_by_text(model: PreTrainedModel) -> set[nn.Module]:
    """Return the modules that a text input runs through, which leaves out vision and audio towers."""
    has_towers = bool(model.config.sub_configs) and not getattr(model.config, "is_encoder_decoder", False)
    return set((model.get_decoder() if has_towers else model).modules())


def block_linears(model: PreTrainedModel) -> list[Layer]:
    """Return the blocks' linears, without routers, layers that their parent does not call, and towers."""
    reached, found = reached_by_text(model), []
    for layer in find_layers(model):
        module = model.get_submodule(layer.name)
        is_called = isinstance(module, nn.Linear | Conv1D) and (layer.obstacle or UNKNOWN_CLASS).endswith(UNKNOWN_CLASS)
        if is_called and layer.kind != "head" and module in reached and _IN_A_BLOCK.search(f".{layer.name}"):
            found.append(layer)
    return found
