import functools

import pytest

from tests.distributed.forking import run_ranks


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return functools.partial(run_ranks, tmp_path)


@pytest.fixture
def train(chat_folder, chats):
    """With dropout, and rows of uneven lengths. An epoch's last step is short, and leaves some ranks no row."""
    batch = ["--seq-len", 112, "--batch-size", 1, "--global-batch-size", 6]
    return ["train", chat_folder, "--data", chats, *batch, "--lr", 3e-3, "--steps", 5]
