"""Masks tokens for a masked language model by BERT's recipe, with a new choice in each epoch."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8cli.data.examples import Sample
from fp8cli.errors import Fp8Error
from fp8cli.kernels.loss.cross_entropy import IGNORED

CHOSEN_SHARE = 0.15
# These are shares of the chosen tokens. The other chosen ones stay as they are.
MASKED_SHARE, REPLACED_SHARE = 0.8, 0.1


class Masker:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: float) -> None:
        if tokenizer.mask_token_id is None:
            raise Fp8Error("This tokenizer has no mask token, which the task mlm needs. Choose another --task.")
        self._mask, self._vocabulary = tokenizer.mask_token_id, int(min(len(tokenizer), vocabulary))
        self._special = np.array(tokenizer.all_special_ids)

    def __call__(self, sample: Sample, seed: Sequence[int]) -> Sample:
        """Return the sample with tokens masked and labelled. At least one is chosen, so every sample has a loss."""
        generator, tokens = np.random.default_rng(seed), sample.tokens.copy()
        candidates = np.flatnonzero(~np.isin(tokens, self._special))
        candidates = generator.permutation(candidates if len(candidates) else len(tokens))
        chosen = candidates[: max(round(CHOSEN_SHARE * len(candidates)), 1)]
        labels = np.full_like(tokens, IGNORED)
        labels[chosen] = tokens[chosen]
        draws = generator.random(len(chosen))
        replaced = chosen[draws > 1 - REPLACED_SHARE]
        tokens[chosen[draws < MASKED_SHARE]] = self._mask
        tokens[replaced] = generator.integers(self._vocabulary, size=len(replaced))
        return sample._replace(tokens=tokens, labels=labels)
