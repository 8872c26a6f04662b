"""Writes a run's result: the source model's files, with the trained weights or with an adapter."""

import collections
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from fp8cli.compat.key_mapping import Tensors
from fp8cli.hf.aux_files import AuxFiles, edit_config, edit_json, read_aux_files, set_chat_template, write_aux_files
from fp8cli.hf.folder.replacing import Content
from fp8cli.hf.generation import add_stop_tokens
from fp8cli.hf.loading import build_model
from fp8cli.hf.tasks import keys_of_old_head, name_classes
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
from fp8cli.plans.plan import PLAN_FILE
from fp8cli.training.job import Job
from fp8cli.training.new_tokens import SavedTokenRows


class Output:
    """The files of the result. It is built before training, so that a problem in the source's files shows at once."""

    def __init__(self, job: Job, model: PreTrainedModel, weights: Weights, is_main: bool) -> None:
        self.job, self.model = job, model
        self._weight_files: Sequence[str] = ()
        data = [each.path for each in (*job.config.data, *(job.config.eval_data or ()))]
        self.aux_files: AuxFiles = read_aux_files(weights, data) if is_main else {}
        if job.config.chat_template:
            set_chat_template(self.aux_files, job.tokenizer.chat_template)
        if job.new_stop_tokens:
            add_stop_tokens(self.aux_files, job.model_config, job.new_stop_tokens)
        if job.is_pad_token_new:
            pad_token = {"pad_token": job.tokenizer.pad_token}
            edit_json(self.aux_files, "tokenizer_config.json", lambda old: old | pad_token)

    @property
    def files(self) -> dict[str, Content]:
        return {**self.aux_files, **dict.fromkeys((*self._weight_files, PLAN_FILE))}

    def round_weights(self) -> None:
        """Round the weights to the dtype that they are saved in, so that the last evaluation measures those values."""

    @contextlib.contextmanager
    def writing(self) -> Iterator[Callable[[Path], None]]:
        """Yield a function that writes everything to a folder. All ranks enter, and the first one calls it."""
        trained = self._gathered()

        def write(folder: Path) -> None:
            self._write_weights(folder, trained)
            write_aux_files(folder, self.aux_files)
            self.job.plan.save(folder / PLAN_FILE)

        try:
            yield write
        finally:
            if is_sharded(self.model):  # Every rank takes part in every gather, also after a write has failed.
                collections.deque(trained, maxlen=0)

    def _gathered(self) -> Iterator[Tensors]:
        raise NotImplementedError

    def _write_weights(self, folder: Path, trained: Iterator[Tensors]) -> None:
        raise NotImplementedError


class ModelOutput(Output):
    def __init__(self, job: Job, model: PreTrainedModel, weights: Weights, is_main: bool, new: Sequence[str]) -> None:
        """`new` names the tensors that start from random values."""
        super().__init__(job, model, weights, is_main)
        changes: dict[str, Any] = {}
        old_head: set[str] = set()
        if job.auto_class:
            old = build_model(job.model_config, "meta", torch.bfloat16, job.config.trust_remote_code)
            old_head, changes["architectures"] = keys_of_old_head(old, model, weights.shapes), [type(model).__name__]
        if job.classes:
            changes |= name_classes(job.model_config, job.classes, job.tokenizer.pad_token_id)
        self.writer = WeightsWriter(weights, model, new, old_head)
        self._weight_files = self.writer.file_names
        if is_main:
            edit_config(self.aux_files, changes)
            self.writer.require_finite_extras()

    def round_weights(self) -> None:
        self.writer.round_model()

    def _gathered(self) -> Iterator[Tensors]:
        return self.writer.gathered()

    def _write_weights(self, folder: Path, trained: Iterator[Tensors]) -> None:
        self.writer.write(folder, trained)


class AdapterOutput(Output):
    def __init__(
        self,
        job: Job,
        model: PreTrainedModel,
        weights: Weights,
        is_main: bool,
        peft_model: Any,
        new_tokens: Sequence[int],
    ) -> None:
        """`new_tokens` are those whose rows of the embedding and the head are trained too."""
        super().__init__(job, model, weights, is_main)
        self._token_rows = SavedTokenRows(job.meta_model, weights, new_tokens)
        self._peft_model, self._weight_files = peft_model, (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
        self._base_checksums = tensor_checksums(weights, model.base_model_prefix) if is_main else {}
        # With a config.json, loaders would take the folder for a whole model. Without one, only the tokenizer's own
        # config can name its class.
        self.aux_files.pop("config.json", None)
        edit_json(self.aux_files, "tokenizer_config.json", self._naming_tokenizer_class)

    def _naming_tokenizer_class(self, settings: dict[str, Any]) -> dict[str, Any]:
        name = type(self.job.tokenizer).__name__
        is_named = settings.get("tokenizer_class") in (name, f"{name}Fast")
        return settings if is_named else settings | {"tokenizer_class": name}

    def _gathered(self) -> Iterator[Tensors]:
        yield gather_adapters(self._peft_model)

    def _write_weights(self, folder: Path, trained: Iterator[Tensors]) -> None:
        state = next(trained)
        self._peft_model.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
        (folder / "README.md").unlink(missing_ok=True)  # peft's model card is an empty form.
        if rows := self._token_rows.tensors(state):
            settings = json.loads((folder / ADAPTER_CONFIG).read_text())
            settings["trainable_token_indices"] = self._token_rows.setting
            (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True))
        # peft takes no metadata, so its file is written again.
        saved = SafetensorsFile(folder / ADAPTER_WEIGHTS)
        specs = {**saved.specs, **{key: TensorSpec(x.dtype, tuple(x.shape)) for key, x in rows.items()}}
        header = make_header(specs, {BASE_CHECKSUMS: json.dumps(self._base_checksums)})
        writer = SafetensorsWriter(folder / f".{ADAPTER_WEIGHTS}", header)
        for key in specs:
            writer.write(key, rows[key] if key in rows else saved.read(key))
        del saved
        writer.path.replace(folder / ADAPTER_WEIGHTS)
