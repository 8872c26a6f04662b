"""Builds or loads a Hugging Face model, and loads its tokenizer."""

import contextlib
import copy
import importlib
import logging
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from fp8cli.compat.hf_models import build_from_config
from fp8cli.errors import Fp8Error, caused_by, first_line
from fp8cli.hf.configs import broken_config, explain_unreadable
from fp8cli.hf.model_limits import check_tokenizer_files
from fp8cli.hf.quantization import quantization_of, refuse_quantized, without_quantization
from fp8cli.hf.weights.reader import Weights
from fp8cli.limits import LimitError
from fp8cli.model.experts import stack_of

log = logging.getLogger(__name__)

# A config that names no model class gets the first of these auto classes that supports it.
_AUTO_CLASSES = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModel": "MODEL_MAPPING",
}
CLASSIFIER = "AutoModelForSequenceClassification"
Dtype = torch.dtype | str  # "auto" is the checkpoint's own.


def build_model(
    config: PreTrainedConfig,
    device: torch.device | str,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    auto_class: str | None = None,
) -> PreTrainedModel:
    """Build a model with random weights, or none on the meta device. `auto_class` asks for another head."""
    factory = _model_factory(config, trust_remote_code, auto_class)
    config = copy.deepcopy(config)  # building writes the dtype into it
    try:
        with torch.device(device):
            if issubclass(factory, PreTrainedModel):
                return _with_runnable_experts(build_from_config(factory, config, dtype))
            return _with_runnable_experts(factory.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code))
    except torch.OutOfMemoryError:
        raise
    except ImportError as error:
        raise Fp8Error(f"This model needs another package: {first_line(error)}. Install it.") from error
    except Exception as error:
        raise broken_config(str(config.name_or_path), error) from error


def load_model(model: str, config: PreTrainedConfig, dtype: Dtype, trust_remote_code: bool = False) -> PreTrainedModel:
    return load_with_head(model, config, dtype, trust_remote_code, None)[0]


def load_with_head(
    model: str,
    config: PreTrainedConfig,
    dtype: Dtype,
    trust_remote_code: bool,
    auto_class: str | None,
    edited: Weights | None = None,
) -> tuple[PreTrainedModel, list[str]]:
    """Load a model, and name its randomly initialized parameters. Only the head of `auto_class` may have any.

    `edited` is a view of the model's weights, to load in place of its files.
    """
    refuse_quantized(model, config)
    factory = _model_factory(config, trust_remote_code, auto_class)
    options = {"output_loading_info": True, "ignore_mismatched_sizes": auto_class is not None}
    try:
        if edited or quantization_of(config):
            weights = edited or Weights.of_model(model, config)
            loaded, report = _load_by_tensor(weights, config, dtype, trust_remote_code, auto_class, **options)
        else:
            loaded, report = factory.from_pretrained(
                model, config=config, dtype=dtype, trust_remote_code=trust_remote_code, **options
            )
    except Fp8Error:
        raise
    except Exception as error:
        if caused_by(error, GatedRepoError):
            raise explain_unreadable(model, error) from error
        raise Fp8Error(
            f"Cannot load the weights of {model}: {first_line(error)}. "
            "Check that its weight files are there, whole, and match its config.json."
        ) from error
    # transformers fills these with random values, and only warns.
    initialized = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if missing := [name for name in initialized if not (auto_class and is_in_head(loaded, name))]:
        raise Fp8Error(
            f"{model} has no weights for {missing[0]} ({len(missing)} missing in all). "
            "Check that its config.json belongs to these weight files."
        )
    if unused := sorted(report["unexpected_keys"]):
        log.warning(
            "%s does not load %d tensors of %s, such as %s.", type(loaded).__name__, len(unused), model, unused[0]
        )
    return _with_runnable_experts(loaded), initialized


def _with_runnable_experts(model: PreTrainedModel) -> PreTrainedModel:
    """Fall back to eager experts if transformers' default, a grouped GEMM, cannot run: it needs 16-byte rows."""
    stacks = filter(None, map(stack_of, model.modules()))
    if any(size % 8 for stack in stacks for sizes in stack.projections for size in sizes):
        model.set_experts_implementation("eager")
    return model


def is_in_head(model: PreTrainedModel, name: str) -> bool:
    """Return whether a module or parameter is in the task's head. The pooler counts, as checkpoints may omit it."""
    return is_outside_base(model, name) or "pooler" in name.split(".")


def is_outside_base(model: PreTrainedModel, name: str) -> bool:
    return model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")


@dataclass(frozen=True)
class _LazyTensor:
    """A tensor that is read when transformers indexes it, like a safetensors slice."""

    weights: Weights
    key: str
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        values = self.weights.read(self.key)[index]
        return values.to(self.dtype) if self.key in self.weights.scales else values


def _load_by_tensor(
    weights: Weights,
    config: PreTrainedConfig,
    dtype: Dtype,
    trust_remote_code: bool,
    auto_class: str | None,
    **options: Any,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Load through our reader. transformers would keep FP8 or MXFP4 quantized, and misread a partial block's scale."""
    if not isinstance(dtype, torch.dtype):
        dtype = config.dtype if config.dtype in (torch.float16, torch.float32) else torch.bfloat16
    model, format = weights.model, "MXFP4" if weights.packed else "FP8"
    if weights.scales:
        log.info("%s is in %s: %d tensors are dequantized with their scales.", model, format, len(weights.scales))
    plain = without_quantization(config)
    cls: Any = type(build_model(plain, "meta", dtype, trust_remote_code, auto_class))
    state = {key: _LazyTensor(weights, key, dtype) for key in weights.shapes}
    loaded, report = cls.from_pretrained(None, config=plain, state_dict=state, dtype=dtype, **options)
    loaded.name_or_path = loaded.config.name_or_path = model
    with contextlib.suppress(OSError):
        loaded.generation_config = transformers.GenerationConfig.from_pretrained(model)
    return loaded, report


def _model_factory(config: PreTrainedConfig, trust_remote_code: bool, auto_class: str | None) -> Any:
    """Return the class that builds this config's model. All commands use it, so that they see the same layer names."""
    if auto_class:
        return getattr(transformers, auto_class)
    auto_map = getattr(config, "auto_map", None) or {}
    if trust_remote_code and (remote := [name for name in _AUTO_CLASSES if name in auto_map]):
        classifier = str(auto_map.get(CLASSIFIER, "")).rpartition(".")[2]
        return getattr(transformers, CLASSIFIER if classifier in (config.architectures or ()) else remote[0])
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            return named
    if getattr(config, "is_decoder", False) and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    for name, mapping in _AUTO_CLASSES.items():
        if type(config) in getattr(transformers, mapping):
            return getattr(transformers, name)
    # Parts of larger models, and some task models, are in no mapping.
    with contextlib.suppress(ImportError):
        modeling = vars(importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_")))
        for name in sorted(modeling, key=len):
            if getattr(modeling[name], "config_class", None) is type(config) and "PreTrained" not in name:
                return modeling[name]
    if auto_map:
        raise Fp8Error(f"{config.name_or_path} is defined by code of its own. Read it, then add --trust-remote-code.")
    raise Fp8Error(f"No model class fits {config.name_or_path}. Name one under 'architectures' in its config.json.")


def load_tokenizer(model: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    remedy = "Put the model's tokenizer files beside its config.json."
    try:
        check_tokenizer_files(model)
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    except LimitError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise Fp8Error(
                f"The tokenizer of {model} is code of its own. Read it, then add --trust-remote-code."
            ) from error
        raise Fp8Error(f"Cannot load the tokenizer of {model}: {first_line(error)}. {remedy}") from error
    # Without its files, transformers may build one that knows little more than its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise Fp8Error(f"{model} has no tokenizer. {remedy}")
    return tokenizer
