"""The model to export: a checkpoint's tensors, under its own keys, with an adapter merged in as they are read."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from fp8cli.checkpoints.configs import load_config
from fp8cli.checkpoints.loading import build_model
from fp8cli.checkpoints.quantization import quantization_of, refuse_quantized, without_quantization
from fp8cli.checkpoints.saving import record_in
from fp8cli.checkpoints.tasks import AUTO_CLASSES, PEFT_TASKS, name_classes, own_task
from fp8cli.checkpoints.weights import Weights
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.export.adapter import CONFIG, USE_PEFT, Adapter

_TASK_OF_PEFT = {name: task for task, name in PEFT_TASKS.items()}


class Source:
    def __init__(self, location: str, base: str | None, trust_remote_code: bool) -> None:
        self.adapter = Adapter(Path(location)) if Path(location, CONFIG).is_file() else None
        if base and not self.adapter:
            raise UsageError(f"--base is for a LoRA adapter, and {location} holds none. Leave it out.")
        self.base = base or (str(self.adapter.settings.get("base_model_name_or_path")) if self.adapter else location)
        try:
            config = load_config(self.base, trust_remote_code)
        except Fp8Error as error:
            raise Fp8Error(
                f"{error} If the adapter's model has moved, add --base." if self.adapter else error
            ) from error
        refuse_quantized(self.base, config)
        self.outline = build_model(without_quantization(config), "meta", torch.bfloat16, trust_remote_code)
        self.config_changes: dict[str, Any] = {}
        if self.adapter:
            self._take_adapters_head(self.adapter, without_quantization(config), trust_remote_code)
        self._weights = Weights(self.base, quantization_of(config))
        self._own = {name: tuple(tensor.shape) for name, tensor in self.outline.state_dict().items()}
        # The model's name for each key. None for one that is split or joined with others as the model loads.
        self.names, self.parts = _names_in_model(self.outline, list(self._weights.shapes))
        self.shapes = dict(self._weights.shapes)
        self._transposed = {f"{name}.weight" for name, x in self.outline.named_modules() if isinstance(x, Conv1D)}
        parameters = dict(self.outline.named_parameters(remove_duplicate=False))
        uses = Counter(parameters.values())
        self.tied = {name for name, parameter in parameters.items() if uses[parameter] > 1}
        if self.adapter:
            self._fit(self.adapter)

    def read(self, key: str, rows: slice) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The values with the adapter merged, and what it added to them."""
        name, adapter = self.names[key] or "", self.adapter
        is_replaced = adapter is not None and name in adapter.replacements
        values = adapter.replacement(name, rows) if adapter and is_replaced else self._weights.read(key, rows)
        if adapter is None or name not in adapter.factors:
            return values, None
        change = adapter.change(name, rows, name in self._transposed)
        return values.float() + change, change

    def _take_adapters_head(self, adapter: Adapter, config: PreTrainedConfig, trust_remote_code: bool) -> None:
        """An adapter's config has no room for a new head's class and labels. The run's record has them."""
        record = record_in(adapter.folder)
        task = record.get("task") or _TASK_OF_PEFT.get(str(adapter.settings.get("task_type")))
        if task not in AUTO_CLASSES or (task == own_task(self.outline) and "classes" not in record):
            return
        if "classes" in record:
            self.config_changes = name_classes(config, record["classes"], record["pad_token_id"])
        self.outline = build_model(config, "meta", torch.bfloat16, trust_remote_code, AUTO_CLASSES[task])
        self.config_changes["architectures"] = [type(self.outline).__name__]

    def _fit(self, adapter: Adapter) -> None:
        if self.config_changes:  # the old head goes
            self.names = {key: name for key, name in self.names.items() if name is None or name in self._own}
        keys = {name: key for key, name in self.names.items()}
        for name, shape in adapter.shapes(self._transposed).items():
            if self._own.get(name) != shape:
                raise Fp8Error(
                    f"The adapter in {adapter.folder} has {name} {shape}, and {self.base} does not. "
                    f"Name the model that it was trained on with --base. Or: {USE_PEFT}."
                )
            if name in self.tied or (name in adapter.factors and name not in keys):
                raise Fp8Error(f"{name} is tied, or not one tensor in the files of {self.base}. {USE_PEFT}.")
            self.names[keys.get(name, name)], self.shapes[keys.get(name, name)] = name, shape
        self.shapes = {key: self.shapes[key] for key in self.names}


def _names_in_model(model: PreTrainedModel, keys: list[str]) -> tuple[dict[str, str | None], dict[str, list[str]]]:
    """By transformers' own table of the names that it changes on loading. Also each joined tensor's keys."""
    transforms, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    names: dict[str, str | None] = {}
    parts = defaultdict(list)
    for key in keys:
        name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        names[key] = key if key in own and name not in own else None if converter else name
        if names[key] is None:
            parts[name].append(key)
    return names, dict(parts)
