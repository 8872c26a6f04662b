"""Writes a run's result: the source model's files, with the trained weights or with an adapter."""

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from fp8cli.compat.key_mapping import Tensors
from fp8cli.hf.aux_files import (
    AuxFiles,
    edit_config,
    edit_json,
    read_aux_files,
    replace_tokenizer,
    set_chat_template,
    with_adapters_files,
    write_aux_files,
)
from fp8cli.hf.folder.replacing import Content
from fp8cli.hf.folder.run_record import SAMPLES
from fp8cli.hf.generation import add_stop_tokens
from fp8cli.hf.loading import build_model
from fp8cli.hf.model_card import set_base_card_aside
from fp8cli.hf.tasks import keys_of_old_head
from fp8cli.hf.weights.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    SafetensorsFile,
    SafetensorsWriter,
    TensorSpec,
    make_header,
)
from fp8cli.hf.weights.fingerprints import BASE_CHECKSUMS, tensor_checksums
from fp8cli.hf.weights.reader import Weights
from fp8cli.hf.weights.writer import WeightsWriter, gather_adapters, is_sharded
from fp8cli.model.layers import head_of
from fp8cli.model.token_rows import add_token_rows
from fp8cli.plans.plan import PLAN_FILE, Plan
from fp8cli.training.adapters.loading import frozen_keys
from fp8cli.training.lora import add_adapters
from fp8cli.training.model_spec import ModelSpec
from fp8cli.training.new_tokens import SavedTokenRows

Reader = Callable[[str], torch.Tensor | None]  # This gives a trained tensor by its name, and None for a frozen one.


class Loaded(NamedTuple):
    model: PreTrainedModel
    new: Sequence[str]  # the tensors that start from random values
    stored: Weights  # the base's weights, as they are in its files


class Output:
    """The files of the result. It is built before training, so that a problem in the source's files shows at once."""

    def __init__(self, spec: ModelSpec, plan: Plan | None, loaded: Loaded, is_main: bool) -> None:
        self.spec, self.plan, self.model = spec, plan, loaded.model
        config, stored = spec.run, loaded.stored
        self._own_files: Sequence[str] = ()
        self._samples = [SAMPLES] * bool(config.sample_prompts)
        data = [each.path for each in (*config.data, *(config.eval_data or ()))]
        data += [config.sample_prompts] if config.sample_prompts else []
        self.aux_files: AuxFiles = read_aux_files(stored, data) if is_main else {}
        if spec.adapter and is_main:
            own = read_aux_files(spec.adapter.weights, data, stored.nbytes)
            self.aux_files = with_adapters_files(self.aux_files, own)
        set_base_card_aside(self.aux_files)
        if spec.tokenizer_files:
            replace_tokenizer(self.aux_files, spec.tokenizer_files)
        if config.chat_template:
            set_chat_template(self.aux_files, spec.tokenizer.chat_template)
        if spec.new_stop_tokens:
            add_stop_tokens(self.aux_files, spec.config, spec.new_stop_tokens)
        if spec.is_pad_token_new:
            pad_token = {"pad_token": spec.tokenizer.pad_token}
            edit_json(self.aux_files, "tokenizer_config.json", lambda old: old | pad_token)

    @property
    def files(self) -> dict[str, Content]:
        return {**self.aux_files, **dict.fromkeys((*self._own_files, *self._samples, PLAN_FILE))}

    def round_weights(self) -> None:
        """Round the weights to the dtype that they are saved in."""

    def rounded(self) -> contextlib.AbstractContextManager[None]:
        """Round the weights for a while, so that an evaluation measures the values that would be saved."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Callable[[Path], None]]:
        """Yield a function that writes everything to a folder. All ranks enter, and the first one calls it."""
        trained = self._gathered()
        try:
            yield functools.partial(self._write, trained=trained)
        finally:
            if is_sharded(self.model):  # Every rank takes part in every gather, also after a write has failed.
                collections.deque(trained, maxlen=0)

    def write_from(self, folder: Path, read: Reader) -> None:
        """Write everything for a model on the meta device."""
        self._write(folder, self._read_from(read))

    def _write(self, folder: Path, trained: Iterator[Tensors]) -> None:
        self._write_weights(folder, trained)
        write_aux_files(folder, self.aux_files)
        if self.plan:
            self.plan.save(folder / PLAN_FILE)

    def _gathered(self) -> Iterator[Tensors]:
        raise NotImplementedError

    def _read_from(self, read: Reader) -> Iterator[Tensors]:
        raise NotImplementedError

    def _write_weights(self, folder: Path, trained: Iterator[Tensors]) -> None:
        raise NotImplementedError


class ModelOutput(Output):
    def __init__(self, spec: ModelSpec, plan: Plan | None, loaded: Loaded, is_main: bool = True) -> None:
        super().__init__(spec, plan, loaded, is_main)
        model, new, stored = loaded
        changes, old_head = dict(spec.config_changes), set[str]()
        if spec.auto_class:
            old = build_model(spec.config, "meta", torch.bfloat16, spec.run.trust_remote_code)
            old_head, changes["architectures"] = keys_of_old_head(old, model, stored.shapes), [type(model).__name__]
        self.writer = WeightsWriter(spec.edited(stored), model, new, old_head)
        self._own_files = self.writer.file_names
        if is_main:
            edit_config(self.aux_files, changes)
            self.writer.require_finite_extras()

    def round_weights(self) -> None:
        self.writer.round_model()

    def rounded(self) -> contextlib.AbstractContextManager[None]:
        return self.writer.rounding_model()

    def _gathered(self) -> Iterator[Tensors]:
        return self.writer.gathered()

    def _read_from(self, read: Reader) -> Iterator[Tensors]:
        return self.writer.read_from(read)

    def _write_weights(self, folder: Path, trained: Iterator[Tensors]) -> None:
        self.writer.write(folder, trained)


class AdapterOutput(Output):
    """Building this gives the model its adapters."""

    def __init__(
        self, spec: ModelSpec, plan: Plan | None, loaded: Loaded, new_tokens: Sequence[int], is_main: bool = True
    ) -> None:
        """`new_tokens` are those whose rows of the embedding and the head are trained too."""
        super().__init__(spec, plan, loaded, is_main)
        model, new, stored = loaded
        self.peft_model = add_adapters(model, spec.run, spec.task, new, spec.lora_settings)
        if new_tokens:
            add_token_rows(model.get_input_embeddings(), head_of(model), new_tokens, model.modules())
        self._token_rows = SavedTokenRows(spec.meta_model, spec.edited(stored), new_tokens)
        self._own_files = ADAPTER_CONFIG, ADAPTER_WEIGHTS
        self.base_checksums = tensor_checksums(stored, model.base_model_prefix) if is_main else {}
        # With a config.json, loaders would take the folder for a whole model. Without one, only the tokenizer's own
        # config can name its class.
        self.aux_files.pop("config.json", None)
        edit_json(self.aux_files, "tokenizer_config.json", self._naming_tokenizer_class)

    def _naming_tokenizer_class(self, settings: dict[str, Any]) -> dict[str, Any]:
        name = type(self.spec.tokenizer).__name__
        is_named = settings.get("tokenizer_class") in (name, f"{name}Fast")
        return settings if is_named else settings | {"tokenizer_class": name}

    def _gathered(self) -> Iterator[Tensors]:
        yield gather_adapters(self.peft_model)

    def _read_from(self, read: Reader) -> Iterator[Tensors]:
        values = ((name, read(name)) for name in self.model.state_dict())
        yield {f"base_model.model.{name}": tensor for name, tensor in values if tensor is not None}

    def _write_weights(self, folder: Path, trained: Iterator[Tensors]) -> None:
        state = next(trained)
        self.peft_model.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
        (folder / "README.md").unlink(missing_ok=True)  # peft's model card is an empty form.
        if rows := self._token_rows.tensors(state):
            settings = json.loads((folder / ADAPTER_CONFIG).read_text())
            settings["trainable_token_indices"] = self._token_rows.setting
            (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True))
        if start := self.spec.adapter:
            rows |= {key: start.weights.read(key) for key in frozen_keys(start, self.spec.adapted).values()}
        # peft takes no metadata, so its file is written again.
        saved = SafetensorsFile(folder / ADAPTER_WEIGHTS)
        specs = {**saved.specs, **{key: TensorSpec(x.dtype, tuple(x.shape)) for key, x in rows.items()}}
        header = make_header(specs, {BASE_CHECKSUMS: json.dumps(self.base_checksums)})
        writer = SafetensorsWriter(folder / f".{ADAPTER_WEIGHTS}", header)
        for key in specs:
            writer.write(key, rows[key] if key in rows else saved.read(key))
        del saved
        writer.path.replace(folder / ADAPTER_WEIGHTS)
