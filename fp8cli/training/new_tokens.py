"""Chooses the tokens whose rows a LoRA run trains beside its adapters, and saves those rows for peft."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from fp8cli.compat.key_mapping import key_groups
from fp8cli.compat.modules import trained_copy
from fp8cli.errors import UsageError
from fp8cli.hf.weights.files import ADAPTER_TOKEN_ROWS
from fp8cli.hf.weights.reader import Weights
from fp8cli.hf.weights.untrained import read_rows, untrained_tokens
from fp8cli.model.layers import embedding_and_head, head_of
from fp8cli.model.token_rows import ROW_DELTAS
from fp8cli.training.adapters.loading import frozen_keys
from fp8cli.training.job import Job
from fp8cli.training.model_spec import ModelSpec

log = logging.getLogger(__name__)


class _Matrix(NamedTuple):
    module: str
    key: str  # in the weight files


def tokens_to_train(job: Job, weights: Weights | None) -> list[int]:
    """Return the tokens that were asked for, and the data's special tokens that are new to the model."""
    spec = job.model
    if not job.config.lora or _are_trained_whole(spec):
        return []
    asked = _asked_for(spec)
    new = asked | _new_in_data(job, weights)
    if new and (obstacle := _obstacle(spec, weights)):
        problem = f"The model has not learnt {spec.token_names(new)}, and {obstacle}"
        remedy = "Put both the embedding and the head in --lora-config's modules_to_save, or leave out --lora"
        if asked:
            raise UsageError(f"{problem}. {remedy}.")
        log.warning("%s. The model may not learn to stop. %s.", problem, remedy)
        return []
    return sorted(new)


def _asked_for(spec: ModelSpec) -> set[int]:
    """peft takes one list of tokens, or one for each module. Here they train in both the embedding and the head."""
    listed = spec.lora_settings.get("trainable_token_indices") or []
    tokens = {token for own in (listed.values() if isinstance(listed, dict) else [listed]) for token in own}
    if outside := [token for token in tokens if not 0 <= token < spec.vocabulary]:
        raise UsageError(f"trainable_token_indices has {outside[0]}, and the model has {spec.vocabulary} tokens.")
    return tokens | set(spec.added_tokens)


def _new_in_data(job: Job, weights: Weights | None) -> set[int]:
    """Judge the data's special tokens by the model's settings and, if given, by its weights."""
    spec, special = job.model, job.corpus.report.special_tokens
    if not special:
        return set()
    # The model may know a token that its own template never writes, but training that row too does no harm.
    borrowed = {x for x in special if spec.token_names([x]) not in spec.own_template}
    new = (borrowed if job.config.chat_template else set()) | set(spec.new_stop_tokens)
    new -= {spec.tokenizer.bos_token_id, spec.tokenizer.eos_token_id, *spec.own_stop_tokens}
    matrices = _matrices(spec.meta_model, weights) if weights else []
    return new.union(*(untrained_tokens(weights, x.key, special) for x in matrices if weights))


def _are_trained_whole(spec: ModelSpec) -> bool:
    return spec.adapted is not None and all(
        trained_copy(x) is not x for x in embedding_and_head(spec.adapted.get_base_model())
    )


def _obstacle(spec: ModelSpec, weights: Weights | None) -> str | None:
    """Return why single rows cannot be trained, as a clause."""
    if not _is_plain_lookup(spec.meta_model) or (weights and not _matrices(spec.meta_model, weights)):
        return "peft cannot train single rows of this embedding or head"
    if spec.adapted and any(list(module.children()) for module in embedding_and_head(spec.adapted.get_base_model())):
        return "the embedding or the head has an adapter already"
    if spec.adapter and not spec.adapter.rows and frozen_keys(spec.adapter, spec.adapted):
        return "the adapter holds a frozen embedding of its own"
    return None


class SavedTokenRows:
    """Turns the trained deltas into peft's trainable tokens, which peft and transformers load with the adapter."""

    def __init__(self, meta_model: PreTrainedModel, weights: Weights, tokens: Sequence[int]) -> None:
        matrices = _matrices(meta_model, weights) if tokens else []
        self._originals = {matrix.module: read_rows(weights, matrix.key, tokens) for matrix in matrices}
        # peft takes a list for the embedding and whatever is tied to it.
        self.setting = {name: list(tokens) for name in self._originals} if matrices[1:] else list(tokens) or None

    def tensors(self, trained: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Return the adapter file's entries for the rows, from the PEFT model's state dict."""
        rows = {}
        for module, original in self._originals.items():
            deltas = trained[f"base_model.model.{module}.{ROW_DELTAS}"]
            rows[f"base_model.model.{module}.{ADAPTER_TOKEN_ROWS}"] = (original + deltas.detach()).to(deltas.dtype)
        return rows


def _is_plain_lookup(model: PreTrainedModel) -> bool:
    """Return whether the embedding only looks rows up and maybe scales them, as peft's trainable tokens assume."""
    embedding = model.get_input_embeddings()
    return _has_plain_ends(model) and len(list(embedding.modules())) == len(list(embedding.parameters())) == 1


def _has_plain_ends(model: PreTrainedModel) -> bool:
    return isinstance(model.get_input_embeddings(), nn.Embedding) and isinstance(head_of(model), nn.Linear | None)


def _matrices(model: PreTrainedModel, weights: Weights) -> list[_Matrix]:
    """Return the embedding and, unless it is tied to that, the head. If either is not one tensor on disk, neither."""
    if not _has_plain_ends(model):
        return []
    keys = {group.name: group.keys[0] for group in key_groups(model, weights.shapes) if not group.converter}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    matrices: dict[torch.Tensor, _Matrix] = {}
    names = {module: name for name, module in model.named_modules()}
    for module in embedding_and_head(model):
        key = next((keys[name] for name, x in parameters.items() if x is module.weight and name in keys), None)
        if key is None:
            return []
        matrices.setdefault(module.weight, _Matrix(names[module], key))
    return list(matrices.values())
