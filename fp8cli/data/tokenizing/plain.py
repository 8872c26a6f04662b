"""Tokenizes texts, and adds the special tokens that begin and end one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8cli.compat.tokenizers import plain_backend

# Text that will be truncated is first cut to this many characters per token. No language comes near that.
CHARACTERS_PER_TOKEN = 256
# The size of a worker's task, and of one call of the tokenizer, which takes about 100 bytes for each character.
GROUP_ITEMS, GROUP_CHARACTERS = 1024, 2**17

Item = TypeVar("Item")


class PlainTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.eos = tokenizer, tokenizer.eos_token_id
        self._backend = plain_backend(tokenizer)
        bare, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        # The special tokens that the tokenizer adds before a text, and those that it adds after.
        self.prefix, self.suffix = whole[:start], whole[start + len(bare) :]

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's tokens, with no special token added."""
        if not texts:
            return []
        if self._backend:  # This saves a third of the time, as it tracks no offsets.
            return [x.ids for x in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        ids_only = {"return_attention_mask": False, "return_token_type_ids": False}
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False, **ids_only).input_ids

    def with_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def with_eos(self, ids: list[int]) -> list[int]:
        end = self.eos
        ids = ids if end is not None and ids[-1:] == [end] else ids + self.suffix
        return ids if end is None or ids[-1:] == [end] else [*ids, end]


def to_array(ids: Sequence[int]) -> np.ndarray:
    return np.array(ids, dtype=np.int32)


def in_groups(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    group, size = [], 0
    for item in items:
        group.append(item)
        size += characters(item)
        if len(group) == GROUP_ITEMS or size >= GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group
