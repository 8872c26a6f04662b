"""Relates the keys in a checkpoint's files to the model's tensors, in both directions.

transformers renames keys as it loads, and converts some tensors: it may stack one matrix for each expert, or split a
joint q, k and v. Its table of these rules is internal, and this module alone reads it.
Covers transformers 5.17 to 5.27.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

Tensors = dict[str, torch.Tensor]


@dataclass
class Group:
    """Keys of the files that load together, as one or more of the model's tensors."""

    model: PreTrainedModel
    name: str  # of the model's first tensor
    converter: Any | None  # None for a single key that is at most renamed
    patterns: dict[str, str | None] = field(default_factory=dict)  # by key, the converter's pattern that it matches

    @property
    def keys(self) -> list[str]:
        return list(self.patterns)

    def to_model(self, stored: Mapping[str, torch.Tensor]) -> Tensors:
        """Convert tensors as transformers does when it loads them."""
        if self.converter is None:
            return {self.name: stored[self.keys[0]]}
        return self._run(copy.deepcopy(self.converter), self.name, [(self.patterns[x], stored[x]) for x in self.keys])

    def to_files(self, tensors: Tensors, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], Any]) -> Tensors:
        """Undo `to_model`. `read` gives a key's stored tensor, for any part of it that the model does not load."""
        if self.converter is None:
            return {self.keys[0]: tensors[self.name]}
        return self._reversed(tensors, shapes) or self._traced(tensors, read)

    def _reversed(self, tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors | None:
        """Use transformers' reverse of the rule, if it has one whose result loads as `tensors` again."""
        assert self.converter
        try:
            reverse = self.converter.reverse_transform()
            inputs = [(reverse.rename_source_key(name)[1], tensor) for name, tensor in tensors.items()]
            outputs = self._run(reverse, reverse.rename_source_key(self.name)[0], inputs)
            # The results have transformers' default names. They pair up with the keys by pattern and by order.
            patterns = {x: self.converter.rename_source_key(x)[1] for x in sorted(outputs, key=dot_natural_key)}
            pairs = zip(_by_pattern(self.patterns), _by_pattern(patterns), strict=True)
            # A rule that transposes only where the shapes differ does not transpose on the way back.
            stored = {key: outputs[x] if outputs[x].shape == shapes[key] else outputs[x].mT for key, x in pairs}
            if any(tensor.shape != shapes[key] for key, tensor in stored.items()):
                return None
            loaded = self.to_model(stored)
            return stored if all(loaded[name].equal(x) for name, x in tensors.items()) else None
        except Exception:
            return None

    def _traced(self, tensors: Tensors, read: Callable[[str], torch.Tensor]) -> Tensors:
        """Undo `to_model` by converting each stored value's index, which shows where that value ended up.

        This holds for any rule that only moves values, and takes an int64 for each value.
        """
        stored = {key: read(key) for key in self.keys}
        sizes = [tensor.numel() for tensor in stored.values()]

        def unflatten(flat: torch.Tensor) -> Tensors:
            return {key: part.view(stored[key].shape) for key, part in zip(stored, flat.split(sizes), strict=True)}

        values = torch.cat([tensor.flatten() for tensor in stored.values()])
        values = values.to(torch.promote_types(values.dtype, tensors[self.name].dtype))
        for name, positions in self.to_model(unflatten(torch.arange(len(values)))).items():
            if name in tensors:
                values[positions] = tensors[name].to(values.dtype)
        return unflatten(values)

    def _run(self, converter: Any, name: str, inputs: Iterable[tuple[str | None, torch.Tensor]]) -> Tensors:
        for pattern, tensor in inputs:
            converter.add_tensor(name, name, pattern, tensor)
        outputs = converter.convert(name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in outputs.items()}


def key_groups(model: PreTrainedModel, keys: Iterable[str]) -> list[Group]:
    """Group keys as transformers does. A key that the model does not load is in a group whose name it lacks."""
    rules, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    groups: dict[str, Group] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        converter = converter_of[pattern] if pattern else None
        groups.setdefault(f"into {name}" if converter else key, Group(model, name, converter)).patterns[key] = pattern
    return list(groups.values())


def _by_pattern(patterns: Mapping[str, str | None]) -> list[str]:
    return sorted(patterns, key=lambda key: patterns[key] or "")
