"""Components for torchtune configs: rows of 15 tokens, with no tokenizer files."""

import types

import torch


def tokenizer():
    return types.SimpleNamespace(pad_id=0, max_seq_len=15)


def dataset(_tokenizer, **_):
    rows = torch.randint(1, 256, (8, 15), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"tokens": row, "labels": row} for row in rows]
