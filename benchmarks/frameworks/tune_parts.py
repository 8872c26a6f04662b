"""Components for torchtune's own recipes: random weights, random tokens, and a logger that is the clock."""

import types
from typing import Any

import torch
from clock import ALL_STEPS, HAS_GPU, SETTINGS, Clock
from torchtune.models.llama3_1 import llama3_1


def checkpointer(shape: Any, **_: Any) -> Any:
    def load_checkpoint() -> dict[str, Any]:
        with torch.device("cuda" if HAS_GPU else "cpu"):
            return {"model": {name: x.bfloat16() for name, x in llama3_1(**shape).state_dict().items()}}

    return types.SimpleNamespace(load_checkpoint=load_checkpoint)


def tokenizer() -> Any:
    return types.SimpleNamespace(pad_id=0, max_seq_len=SETTINGS["seq_len"])


def dataset(_tokenizer: Any, **_: Any) -> list[dict[str, list[int]]]:
    shape = (ALL_STEPS * SETTINGS["batch_size"], SETTINGS["seq_len"])
    return [
        {"tokens": row, "labels": row} for row in torch.randint(1, SETTINGS["config"]["vocab_size"], shape).tolist()
    ]


def logger() -> Any:
    clock = Clock()
    return types.SimpleNamespace(log_config=lambda _: None, log_dict=lambda *_, **__: clock.step_ended())
