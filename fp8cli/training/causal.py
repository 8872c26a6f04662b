"""Which models `fp8 train` takes."""

import transformers
from transformers import PreTrainedModel

from fp8cli.errors import Fp8Error


def require_causal(model: PreTrainedModel) -> None:
    config, name = model.config, type(model).__name__
    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    is_listed = any(mapping.get(type(config), None) is type(model) for mapping in mappings)
    is_causal = is_listed or "ForCausalLM" in name or "LMHead" in name
    if not is_causal or getattr(config, "is_encoder_decoder", False):
        raise Fp8Error(
            f"fp8 train takes causal language models, and this is a {name}. "
            "Train it in your own loop with fp8cli.convert."
        )
