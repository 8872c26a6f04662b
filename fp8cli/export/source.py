"""Reads the model to export under its checkpoint's own keys, merging any adapter into each tensor as it is read."""

import functools
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fp8cli.compat.hf_models import float32_patterns
from fp8cli.compat.key_mapping import Group, key_groups
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.export.stacks import StackSlice, slices_of
from fp8cli.hf.adapter import USE_PEFT, Adapter
from fp8cli.hf.configs import load_config
from fp8cli.hf.folder.run_record import record_in, warn_if_superseded
from fp8cli.hf.loading import build_model
from fp8cli.hf.quantization import refuse_quantized, without_quantization
from fp8cli.hf.tasks import AUTO_CLASSES, PEFT_TASKS, has_class_for, keys_of_old_head, name_classes, own_task
from fp8cli.hf.vocabulary import names_with_token_rows, set_vocabulary_size, with_token_rows
from fp8cli.hf.weights.files import ADAPTER_CONFIG
from fp8cli.hf.weights.finite import is_weight
from fp8cli.hf.weights.reader import Weights, row_ranges
from fp8cli.model.experts import projection_names, stack_of
from fp8cli.model.layers import head_of

_TASK_OF_PEFT = {name: task for task, name in PEFT_TASKS.items()}


class ExportSource:
    def __init__(self, location: str, base: str | None, trust_remote_code: bool) -> None:
        self.adapter = Adapter(Path(location)) if Path(location, ADAPTER_CONFIG).is_file() else None
        if self.adapter:
            warn_if_superseded(self.adapter.folder)
        elif base:
            raise UsageError(f"--base is for a LoRA adapter, and {location} holds none. Leave it out.")
        self.base = base or (self.adapter.base if self.adapter else location)
        try:
            config = load_config(self.base, trust_remote_code)
        except Fp8Error as error:
            hint = " If the adapter's model has moved, add --base." if self.adapter else ""
            raise Fp8Error(f"{error}{hint}") from error
        refuse_quantized(self.base, config)
        self._config: PreTrainedConfig = without_quantization(config)
        self._trust_remote_code = trust_remote_code
        self._auto_class: str | None = None
        self.meta_model = self._build(None)
        self.weights = self._values = Weights.of_model(self.base, config)  # `_values` gets any new tokens' rows.
        self.shapes = dict(self.weights.shapes)
        self._stays_tied: set[str] = set()  # the names that the adapter replaces with one matrix
        self.config_changes: dict[str, Any] = {}
        if self.adapter:
            self._take_adapters_head(self.adapter)
            self._name_tensors(self.adapter)
            self._resize(self.adapter)
            self._untie(self.adapter)
        groups = key_groups(self.meta_model, self.shapes)
        # The model's name for each key. None for one that is split or joined with others as the model loads.
        self.names = {key: None if group.converter else group.name for group in groups for key in group.keys}
        self.parts = {group.name: group.keys for group in groups if group.converter}
        self._loads_into = {key: group.name for group in groups for key in group.keys}
        self._own = self.meta_model.state_dict()
        self._transposed = {
            f"{name}.weight" for name, x in self.meta_model.named_modules() if isinstance(x, Conv1D | nn.Embedding)
        }
        stacks = ((name, x) for name, x in self.meta_model.named_modules() if stack_of(x) and x.is_transposed)
        self._transposed |= {f"{name}.{own}" for name, x in stacks for own in projection_names(x)}
        self._norms: dict[str, torch.Tensor] = {}
        self._slices: dict[str, StackSlice] = {}  # for the keys that load as parts of a stack with an adapter
        self._parameters = dict(self.meta_model.named_parameters(remove_duplicate=False))
        uses = Counter(self._parameters.values())
        self.tied = {name for name, parameter in self._parameters.items() if uses[parameter] > 1}
        if self.adapter:
            self._fit(self.adapter, groups)

    @property
    def description(self) -> str:
        return f"{self.base} with the adapter in {self.adapter.folder}" if self.adapter else self.base

    def is_weight(self, key: str) -> bool:
        return is_weight(self._loads_into[key], self._parameters, self._own)

    def dtype_of(self, key: str) -> torch.dtype:
        """Return the dtype that a tensor is exported in, unless it is to be in float8.

        The bulk of the model becomes bf16. A tensor that the source keeps in a dtype of its own, such as a router's
        float32 bias, keeps it. So does one that the model does not load, or loads in high precision.
        """
        stored, own = self.weights.unquantized_dtype(key), self._own.get(self._loads_into[key])
        precise = float32_patterns(self.meta_model, in_any_dtype=True)
        is_bulk = own is not None and own.dtype == torch.bfloat16 and stored == self.weights.main_dtype
        return torch.bfloat16 if is_bulk and not any(part in key for part in precise) else stored

    def read(self, key: str, rows: slice) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return some rows of a tensor with the adapter merged, and the adapter's share of them, if it has one."""
        values, change = self._read_with_factors(key, rows)
        if change is None:
            return values, None
        if self.adapter and (magnitudes := self.adapter.magnitudes.get(self.names[key] or "")):
            # DoRA scales the weights of each output to a trained norm.
            wanted, adapted = self.adapter.weights.read(magnitudes).float(), values + change
            if self.names[key] in self._transposed:
                change = adapted * (wanted / self._column_norms(key)) - values
            else:
                change = adapted * (wanted[rows] / adapted.norm(dim=1))[:, None] - values
        return torch.where(change == 0, values, values + change), change  # Adding zero would drop the sign of -0.

    def _read_with_factors(self, key: str, rows: slice) -> tuple[torch.Tensor, torch.Tensor | None]:
        name, adapter = self.names[key] or "", self.adapter
        if adapter and name in adapter.replacements:
            values = adapter.weights.read(adapter.replacements[name], rows)
        else:
            values = self._values.read(key, rows)
        if adapter and name in adapter.rows:
            values = adapter.with_trained_rows(name, rows, values)
        if adapter and key in self._slices:
            return values, self._slices[key].change(adapter, rows, self._transposed)
        if adapter and name in adapter.factors:
            return values, adapter.change(name, rows, name in self._transposed)
        return values, None

    def _column_norms(self, key: str) -> torch.Tensor:
        if key not in self._norms:
            parts = (self._read_with_factors(key, rows) for rows in row_ranges(self.shapes[key]))
            self._norms[key] = torch.stack([torch.add(*part).square().sum(0) for part in parts]).sum(0).sqrt()  # type: ignore[arg-type]
        return self._norms[key]

    def _build(self, auto_class: str | None, config: PreTrainedConfig | None = None) -> PreTrainedModel:
        return build_model(config or self._config, "meta", torch.bfloat16, self._trust_remote_code, auto_class)

    def _take_adapters_head(self, adapter: Adapter) -> None:
        """Switch to the head that an adapter trained. Its class and labels are in run.json, as peft records neither."""
        record, old = record_in(adapter.folder), self.meta_model
        task = record.get("task") or _TASK_OF_PEFT.get(str(adapter.settings.get("task_type")))
        if task not in AUTO_CLASSES or (task == own_task(old) and "classes" not in record):
            return
        if "classes" in record:
            self.config_changes = name_classes(self._config, record["classes"], record["pad_token_id"])
        self._auto_class = AUTO_CLASSES[task]
        self.meta_model = self._build(self._auto_class)
        self.config_changes["architectures"] = [type(self.meta_model).__name__]
        for key in keys_of_old_head(old, self.meta_model, self.shapes):
            del self.shapes[key]

    def _name_tensors(self, adapter: Adapter) -> None:
        adapter.name_stacks(self.meta_model)
        if not adapter.names <= self.meta_model.state_dict().keys():
            adapter.rename(self._names_from_another_class(adapter.names))

    def _resize(self, adapter: Adapter) -> None:
        """Give the model the vocabulary that the adapter was trained with."""
        embedding = self.meta_model.get_input_embeddings()
        if not isinstance(embedding, nn.Embedding):
            return
        if (size := adapter.vocabulary_size(self.meta_model, self._trust_remote_code)) != len(embedding.weight):
            names = names_with_token_rows(self._config, functools.partial(self._build, self._auto_class))
            self.config_changes |= set_vocabulary_size(self._config, size)
            self.meta_model = self._build(self._auto_class)
            self._values = with_token_rows(self._values, self.meta_model, names, {})
            self.shapes = {key: self._values.shapes[key] for key in self.shapes}

    def _untie(self, adapter: Adapter) -> None:
        """Give a tied head a matrix of its own, if the adapter makes it differ from the embedding."""
        own, head = self.meta_model.state_dict(keep_vars=True), head_of(self.meta_model)
        tied = [name for name, x in own.items() if x is getattr(head, "weight", None)]
        replaced = [name for name in tied if name in adapter.replacements]
        for name in (name for name in replaced if not adapter.is_trained_copy(name)):
            adapter.replacements |= {other: adapter.replacements[name] for other in tied if other not in replaced}
        if len(tied) != 2 or not (replaced or adapter.factors.keys() & tied):
            return
        keys = [adapter.replacements.get(name) for name in tied]
        if all(keys) and not adapter.factors.keys() & tied and torch.equal(*map(adapter.weights.read, keys)):  # type: ignore[arg-type]
            self._stays_tied = set(tied)
            return
        stored = {group.name: group.keys[0] for group in key_groups(self.meta_model, self.shapes) if group.name in tied}
        self._config.tie_word_embeddings = self._config.get_text_config().tie_word_embeddings = False
        self.meta_model, self.config_changes["tie_word_embeddings"] = self._build(self._auto_class), False
        for name in tied if stored else ():
            if name not in stored:
                self._values = self._values.with_tensor_of(name, self._values, next(iter(stored.values())))
                self.shapes[name] = self._values.shapes[name]
            if rows := next((adapter.rows[other] for other in tied if other in adapter.rows), None):
                adapter.rows.setdefault(name, rows)

    def _fit(self, adapter: Adapter, groups: list[Group]) -> None:
        self._fit_rows(adapter)
        keys = {name: key for key, name in self.names.items()}
        for name, shape in adapter.shapes(self._transposed).items():
            if name not in self._own or self._own[name].shape != shape:
                raise Fp8Error(
                    f"The adapter in {adapter.folder} has {name} {shape}, and {self.base} does not. "
                    f"Name the model that it was trained on with --base. Or: {USE_PEFT}."
                )
            group = (
                next((x for x in groups if x.name == name and x.converter), None) if name in adapter.experts else None
            )
            if group and (slices := slices_of(group, self.shapes, shape)):
                self._slices |= slices
                continue
            if name in self._stays_tied:
                continue
            if name in self.tied or (name in adapter.factors and name not in keys):
                raise Fp8Error(f"{name} is tied, or not one tensor in the files of {self.base}. {USE_PEFT}.")
            key = keys.get(name, name)
            self.names[key], self._loads_into[key], self.shapes[key] = name, name, shape

    def _fit_rows(self, adapter: Adapter) -> None:
        """Check that the adapter's trained tokens exist, and give their rows to every name of a tied weight."""
        for name, (tokens, key) in list(adapter.rows.items()):
            shape = self._own[name].shape if name in self._own else (0, 0)
            tied = [other for other, x in self._parameters.items() if x is self._parameters.get(name)]
            is_stored = not set(tied).isdisjoint(self.names.values())
            if max(tokens, default=0) >= shape[0] or adapter.weights.shapes[key][1] != shape[1] or not is_stored:
                raise Fp8Error(
                    f"The adapter in {adapter.folder} has rows of {name} that {self.base} does not. "
                    f"Name the model that it was trained on with --base. Or: {USE_PEFT}."
                )
            rows, others = adapter.weights.read(key), [adapter.rows.setdefault(other, (tokens, key)) for other in tied]
            if any(listed != tokens or not adapter.weights.read(own).equal(rows) for listed, own in others):
                raise Fp8Error(f"{name} is tied, and the adapter in {adapter.folder} unties it. {USE_PEFT}.")

    def _names_from_another_class(self, names: set[str]) -> dict[str, str]:
        """Translate the names of an adapter that was made on another class of this checkpoint.

        That may be the text model without its towers, the model without its head, or an older release's class, whose
        names are the keys in the files. The result is empty if no class has all the names.
        """
        as_keys = {group.keys[0]: group.name for group in key_groups(self.meta_model, names) if not group.converter}
        if set(map(as_keys.get, names)) <= self.meta_model.state_dict().keys():
            return as_keys
        own = {x.keys[0]: x.name for x in key_groups(self.meta_model, self.shapes) if not x.converter}
        for task in ("causal", "seq2seq"):
            if not has_class_for(self._config, task):
                continue
            groups = key_groups(self._build(AUTO_CLASSES[task]), self.shapes)
            ours = {group.name: own.get(group.keys[0]) for group in groups if not group.converter}
            if all(ours.get(name) for name in names):
                return {name: str(ours[name]) for name in names}
        return {}
