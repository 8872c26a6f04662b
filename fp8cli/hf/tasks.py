"""The tasks that a model can be trained for, and the transformers class of each."""

from collections.abc import Iterable, Sequence
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from fp8cli.compat.hf_models import auto_mapping
from fp8cli.compat.key_mapping import key_groups
from fp8cli.hf.loading import CLASSIFIER, is_outside_base

AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "mlm": "AutoModelForMaskedLM",
    "classification": CLASSIFIER,
}
PEFT_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classification": "SEQ_CLS"}  # peft has no mlm.


def own_task(model: PreTrainedModel) -> str | None:
    """Return the task that the model's head is made for, or None if it is none of ours."""
    config, name = model.config, type(model).__name__

    def is_in(*mappings: Any) -> bool:
        return any(mapping.get(type(config), None) is type(model) for mapping in mappings)

    if name.endswith("ForSequenceClassification"):
        return "classification"
    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq" if is_in(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING) else None
    causal = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    if is_in(*causal) or "ForCausalLM" in name or "LMHead" in name:
        return "causal"
    return "mlm" if name.endswith("ForMaskedLM") else None


def has_class_for(config: PreTrainedConfig, task: str) -> bool:
    auto_class = AUTO_CLASSES[task]
    is_remote = auto_class in (getattr(config, "auto_map", None) or {})
    return is_remote or type(config) in auto_mapping(auto_class)


def is_auto_class_for(model: PreTrainedModel, task: str) -> bool:
    """Return whether the task's auto class builds this model's class from the same config."""
    auto_class = AUTO_CLASSES[task]
    if model.is_remote_code() or auto_class in (getattr(model.config, "auto_map", None) or {}):
        return True
    built = auto_mapping(auto_class).get(type(model.config), ())
    return isinstance(model, built)


def name_classes(config: PreTrainedConfig, classes: Sequence[str], pad_token_id: int) -> dict[str, Any]:
    """Write a classifier's classes and padding token into its config, and return the changes."""
    changes = {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
        "problem_type": "single_label_classification",
        "pad_token_id": pad_token_id,
    }
    config.update(changes)
    config.get_text_config().pad_token_id = pad_token_id
    return changes


def keys_of_old_head(old: PreTrainedModel, new: PreTrainedModel, keys: Iterable[str]) -> set[str]:
    """Return the checkpoint's keys that belong to `old`'s head, and that the model `new` does not load."""
    keys, old_names, new_names = list(keys), old.state_dict(), new.state_dict()
    head = [group for group in key_groups(old, keys) if group.name in old_names and is_outside_base(old, group.name)]
    used = {key for group in key_groups(new, keys) if group.name in new_names for key in group.keys}
    return {key for group in head for key in group.keys} - used
