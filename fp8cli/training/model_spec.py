"""Describes the model that a run trains, from its configs and tokenizer, without its weights or the data."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from fp8cli.data.chat.templates import template_texts
from fp8cli.errors import Fp8Error
from fp8cli.hf.adapter import Adapter
from fp8cli.hf.configs import load_config
from fp8cli.hf.folder.run_record import record_in, warn_if_superseded
from fp8cli.hf.generation import stop_tokens_of
from fp8cli.hf.loading import build_model, load_tokenizer
from fp8cli.hf.quantization import refuse_quantized
from fp8cli.hf.tasks import AUTO_CLASSES, name_classes, own_task
from fp8cli.hf.vocabulary import (
    add_tokens,
    names_with_token_rows,
    set_vocabulary_size,
    tokenizer_files,
    with_token_rows,
)
from fp8cli.hf.weights.reader import Weights
from fp8cli.training.adapters.loading import frozen_keys, with_frozen_tensors
from fp8cli.training.adapters.settings import is_adapter_folder
from fp8cli.training.chat_template import replace_chat_template
from fp8cli.training.config import TrainConfig
from fp8cli.training.lora import adapted_copy


class ModelSpec:
    """`fp8 train` and the export of a checkpoint both build the output's files from this."""

    def __init__(
        self,
        run: TrainConfig,
        choose_task: Callable[[PreTrainedModel], str],
        lora_settings: Mapping[str, Any],
        base: str | None = None,
    ) -> None:
        """`base` names the whole weights, if they are not those that MODEL is or names."""
        self.run, self.lora_settings = run, lora_settings
        self.adapter = Adapter(Path(run.model)) if run.lora and is_adapter_folder(run.model) else None
        self.base = base or (self.adapter.base if self.adapter else run.model)
        self.config = self._load_config()
        self.auto_class: str | None = None  # This is set if the head may differ from the checkpoint's.
        self.meta_model = self._build(self.config)
        self._choose_head(choose_task)
        self.classes: Sequence[str] = ()
        self.stop_tokens: Collection[int] = ()  # those that end a learnt answer
        self.config_changes: dict[str, Any] = {}  # for config.json

    def read_tokenizer(self) -> None:
        """Load the tokenizer, with the run's template and new tokens, and fit the vocabulary to it."""
        run, trusted = self.run, self.run.trust_remote_code
        self.tokenizer = load_tokenizer(self._holder_of("tokenizer_config.json"), trusted)
        self._own_pad_token, self.own_template = self.tokenizer.pad_token, "".join(template_texts(self.tokenizer))
        self._spellings = add_tokens(self.tokenizer, run.add_token) if run.add_token else {}
        self.added_tokens = sorted({self.tokenizer.get_added_vocab()[text] for text in run.add_token})
        self.tokenizer_files = tokenizer_files(self.tokenizer) if run.add_token else {}
        if run.chat_template:
            replace_chat_template(self.tokenizer, run.chat_template, trusted)
        is_causal = self.task == "causal"
        self.own_stop_tokens = stop_tokens_of(self._holder_of("generation_config.json"), self.config) * is_causal
        self._resized: set[str] = set()
        size = self.adapter.vocabulary_size(self.meta_model, trusted) if self.adapter else self.vocabulary
        size = max([size, *(token + 1 for token in self.added_tokens)])
        if self._spellings or size != self.vocabulary:
            self._resized = names_with_token_rows(self.config, self._build)
        if size != self.vocabulary:
            self.config_changes |= set_vocabulary_size(self.config, int(size))
            self.meta_model = self._build(self.config)

    def set_classes(self, classes: Sequence[str]) -> None:
        tokenizer, self.classes = self.tokenizer, classes
        if tokenizer.pad_token_id is None:
            if tokenizer.eos_token is None:
                raise Fp8Error("This tokenizer has no padding token, which a classifier needs. Add one to it.")
            tokenizer.pad_token = tokenizer.eos_token
        self.config_changes |= name_classes(self.config, classes, tokenizer.pad_token_id)
        self.meta_model = self._build(self.config)

    @property
    def vocabulary(self) -> float:
        """The number of tokens that the model embeds."""
        return getattr(self.meta_model.get_input_embeddings(), "num_embeddings", math.inf)

    @property
    def is_pad_token_new(self) -> bool:
        """A classifier needs one, and takes the end token if the tokenizer has none."""
        return bool(self.tokenizer.pad_token != self._own_pad_token)

    @property
    def new_stop_tokens(self) -> list[int]:
        """The tokens that end a learnt answer, and that the model's generation config does not yet stop on."""
        return sorted(set(self.stop_tokens) - set(self.own_stop_tokens))

    @functools.cached_property
    def adapted(self) -> Any | None:
        """A PEFT model on the meta device, if the run's adapters are not the default ones."""
        return adapted_copy(self.meta_model, self.run, self.task, self.lora_settings)

    def token_names(self, tokens: Collection[int]) -> str:
        return ", ".join(self.tokenizer.convert_ids_to_tokens(sorted(tokens)))

    @property
    def edits_weights(self) -> bool:
        return bool(self._resized or (self.adapter and frozen_keys(self.adapter, self.adapted)))

    def edited(self, stored: Weights) -> Weights:
        """Return the base's weights as training starts from them, with new tokens' rows and an adapter's own."""
        weights = with_token_rows(stored, self.meta_model, self._resized, self._spellings) if self._resized else stored
        return with_frozen_tensors(weights, self.meta_model, self.adapter, self.adapted) if self.adapter else weights

    def _build(self, config: PreTrainedConfig) -> PreTrainedModel:
        return build_model(config, "meta", torch.bfloat16, self.run.trust_remote_code, self.auto_class)

    def _load_config(self) -> PreTrainedConfig:
        try:
            config = load_config(self.base, self.run.trust_remote_code)
        except Fp8Error as error:
            if not self.adapter:
                raise
            remedy = f"If its model has moved, correct base_model_name_or_path in {self.adapter.folder}'s config"
            raise Fp8Error(f"{self.run.model} is an adapter. {error} {remedy}.") from error
        refuse_quantized(self.base, config)
        return config

    def _choose_head(self, choose_task: Callable[[PreTrainedModel], str]) -> None:
        """Set the task, and give the model its head. `own_classes` are those that the model or the adapter knows."""
        head_task, trained = own_task(self.meta_model), record_in(self.adapter.folder) if self.adapter else {}
        if self.adapter:
            warn_if_superseded(self.adapter.folder)
        self.task = trained["task"] if self.run.task == "auto" and "task" in trained else choose_task(self.meta_model)
        labels = sorted((self.config.id2label or {}).items()) if head_task == "classification" else []
        self.own_classes: list[str] = trained.get("classes") or [str(name) for _, name in labels]
        if self.task != head_task or self.task == "classification":
            self.auto_class = AUTO_CLASSES[self.task]
        if self.task != head_task:
            self.meta_model = self._build(self.config)

    def _holder_of(self, name: str) -> str:
        """Return the adapter's folder if that has the file, and else the base."""
        return str(self.adapter.folder) if self.adapter and (self.adapter.folder / name).is_file() else self.base
