"""Chooses the tokens whose rows a LoRA run must train because the base model never did, and saves them for peft."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from fp8cli.compat.key_mapping import key_groups
from fp8cli.hf.weights.files import ADAPTER_TOKEN_ROWS
from fp8cli.hf.weights.reader import Weights
from fp8cli.hf.weights.untrained import read_rows, untrained_tokens
from fp8cli.model.layers import head_of
from fp8cli.model.token_rows import ROW_DELTAS
from fp8cli.training.job import Job

log = logging.getLogger(__name__)


class _Matrix(NamedTuple):
    module: str
    key: str  # in the weight files


def tokens_to_train(job: Job, weights: Weights | None) -> list[int]:
    """Return the data's special tokens that are new to the model, by its settings and, if given, by its weights."""
    report, tokenizer = job.corpus.report, job.tokenizer
    if not job.config.lora or not report.special_tokens:
        return []
    # The model may know a token that its own template never writes, but training that row too does no harm.
    borrowed = {x for x in report.special_tokens if job.token_names([x]) not in job.own_template}
    new = (borrowed if job.config.chat_template else set()) | set(job.new_stop_tokens)
    new -= {tokenizer.bos_token_id, tokenizer.eos_token_id, *job.model_stop_tokens}
    matrices = _matrices(job.meta_model, weights) if weights else []
    new = new.union(*(untrained_tokens(weights, x.key, report.special_tokens) for x in matrices if weights))
    if new and (not _is_plain_lookup(job.meta_model) or (weights and not matrices)):
        log.warning(
            "The model has not learnt %s, and peft cannot train single rows of its embedding or head. "
            "Leave out --lora, or it may not learn to stop.",
            job.token_names(new),
        )
        return []
    return sorted(new)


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
    return _has_two_matrices(model) and len(list(embedding.modules())) == len(list(embedding.parameters())) == 1


def _has_two_matrices(model: PreTrainedModel) -> bool:
    return isinstance(model.get_input_embeddings(), nn.Embedding) and isinstance(head_of(model), nn.Linear)


def _matrices(model: PreTrainedModel, weights: Weights) -> list[_Matrix]:
    """Return the embedding and, unless it is tied to that, the head. If either is not one tensor on disk, neither."""
    if not _has_two_matrices(model):
        return []
    keys = {group.name: group.keys[0] for group in key_groups(model, weights.shapes) if not group.converter}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    matrices: dict[torch.Tensor, _Matrix] = {}
    names = {module: name for name, module in model.named_modules()}
    ends: list[Any] = [model.get_input_embeddings(), head_of(model)]
    for module in ends:
        key = next((keys[name] for name, x in parameters.items() if x is module.weight and name in keys), None)
        if key is None:
            return []
        matrices.setdefault(module.weight, _Matrix(names[module], key))
    return list(matrices.values())
