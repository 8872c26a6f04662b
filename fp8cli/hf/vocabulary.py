"""Adds tokens to a tokenizer, and gives a checkpoint's embedding and head the rows for them."""

import copy
import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AddedToken, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from fp8cli.compat.key_mapping import key_groups
from fp8cli.errors import Fp8Error
from fp8cli.hf.weights.reader import Weights, row_ranges

Spellings = Mapping[int, Sequence[int]]  # for each new token, the old tokens that its text was split into
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")


def add_tokens(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> Spellings:
    """Make each text one token. They are not marked special, so `skip_special_tokens` keeps them in an answer."""
    known, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    pieces = {text: tokenizer(text, add_special_tokens=False).input_ids for text in texts if text not in known}
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in dict.fromkeys(texts) if text not in added])
    return {int(tokenizer.get_added_vocab()[text]): tokens for text, tokens in pieces.items()}


def tokenizer_files(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Return the files that list a tokenizer's added tokens."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {name: path.read_bytes() for name in _TOKENIZER_FILES if (path := Path(folder, name)).exists()}


def set_vocabulary_size(config: PreTrainedConfig, size: int) -> dict[str, int]:
    """Return the changes for config.json. Some configs repeat the size, as Marian's does in `decoder_vocab_size`."""
    text, old = config.get_text_config(), config.get_text_config().vocab_size
    names = ["vocab_size", *(name for name, x in vars(config).items() if name.endswith("_vocab_size") and x == old)]
    text.vocab_size = size
    config.update({name: size for name in names if name in vars(config)})
    return dict.fromkeys(names, size)


def names_with_token_rows(config: PreTrainedConfig, build: Callable[[PreTrainedConfig], PreTrainedModel]) -> set[str]:
    """Name the tensors whose shape follows the vocabulary's size, by building the model with one token more."""
    model, larger = build(config), copy.deepcopy(config)
    size = len(model.get_input_embeddings().get_parameter("weight"))
    set_vocabulary_size(larger, size + 1)
    before, after = model.state_dict(), build(larger).state_dict()
    names = {name for name, tensor in before.items() if after[name].shape != tensor.shape}
    tables = [name for name, x in model.named_modules() if isinstance(x, nn.Embedding) and len(x.weight) == size]
    if fixed := [name for name in tables if f"{name}.weight" not in names and "position" not in name]:
        raise Fp8Error(f"The rows of {fixed[0]} do not follow the config's vocab_size, so no token can be added.")
    return names


def with_token_rows(weights: Weights, model: PreTrainedModel, names: set[str], spellings: Spellings) -> Weights:
    """Return a view of the weights in which the tensors `names` have the shapes that they have in `model`.

    A new token's row is the mean of those that spelled it, so it starts with their meaning and the mean of their
    logits. Any other new row is the mean of all rows: a row of zeros could have the highest logit.
    """
    own = model.state_dict()
    for group in key_groups(model, weights.shapes):
        if group.name in names and not group.converter:
            key, shape = group.keys[0], tuple(own[group.name].shape)
            weights = weights.with_tensor(key, shape, _ResizedTensor(weights, key, shape, spellings).read)
    return weights


class _ResizedTensor:
    def __init__(self, weights: Weights, key: str, shape: tuple[int, ...], spellings: Spellings) -> None:
        self._read, self._shape, self._spellings = functools.partial(weights.read, key), shape, spellings
        self._stored_shape = weights.shapes[key]

    def read(self, rows: slice) -> torch.Tensor:
        (start, stop, _), count = rows.indices(self._shape[0]), self._stored_shape[0]
        if self._shape[0] == 1:  # BART keeps a bias of the logits as [1, V].
            return F.pad(self._read(rows), (0, self._shape[1] - self._stored_shape[1]))
        stored = self._read(slice(min(start, count), min(stop, count)))
        values = torch.cat([stored, stored.new_empty(stop - start - len(stored), *self._shape[1:])])
        for token in {*range(count, stop), *self._spellings}:
            if start <= token < stop:
                values[token - start] = self._first_row(token)
        return values

    def _first_row(self, token: int) -> torch.Tensor:
        pieces = [self._read(slice(x, x + 1)) for x in self._spellings.get(token, ()) if x < self._stored_shape[0]]
        return torch.cat(pieces).float().mean(0) if pieces else self._mean_row

    @functools.cached_property
    def _mean_row(self) -> torch.Tensor:
        sums = [self._read(rows).float().sum(0) for rows in row_ranges(self._stored_shape)]
        return torch.stack(sums).sum(0) / self._stored_shape[0]
