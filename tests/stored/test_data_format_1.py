"""Runs that began with data format 1 go on with its tokens and order. That release wrote all of `data-format-1`.

`cases.json` has files on which today's format differs, or which go through code that the two share, each with the
fingerprint that the release gave it. `stopped` is a classifier's run that got SIGTERM at step 3, and `unbroken.jsonl`
has the metrics of the same run without the stop.
"""

import contextlib
import datetime
import json
import math
import shutil
from pathlib import Path

import pytest
from transformers import ByT5Tokenizer

from fp8cli.data.cache import TokenCache
from fp8cli.data.sources import DataSource
from fp8cli.data.v1.encoder import V1Encoder
from fp8cli.data.v1.layouts import V1LayoutDetector
from fp8cli.data.v1.loading import V1CorpusLoader
from tests.support import byte_tokenizer, read_jsonl, read_run

STORED = Path(__file__).parent / "data-format-1"
CASES = json.loads((STORED / "cases.json").read_text())


def fingerprint(case, folder):
    (folder / case["file"]).write_text(case["content"] * case.get("times", 1))
    tokenizer = ByT5Tokenizer() if case.get("slow") else byte_tokenizer(bos_token="<s>", add_bos_token=True)
    tokenizer.add_tokens(case.get("tokens", []))
    tokenizer.chat_template, task = case.get("template"), case.get("task", "causal")
    layouts = V1LayoutDetector(task, case.get("layout", "auto"), case.get("columns", ()), "template" in case)
    encoder = V1Encoder(task, tokenizer, case.get("seq_len", 512), datetime.datetime(2026, 3, 1), math.inf)
    with contextlib.ExitStack() as resources:
        loader = V1CorpusLoader(layouts, encoder, TokenCache(resources, None))
        return loader.load([DataSource(folder / case["file"])]).fingerprint


@pytest.mark.parametrize("name", CASES)
def test_files_give_the_tokens_that_they_gave(tmp_path, name):
    assert fingerprint(CASES[name], tmp_path) == CASES[name]["fingerprint"]


def test_a_run_that_does_not_pack_resumes_with_its_classes_and_order_and_a_new_one_has_neither(fp8, fails, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED.parents[1] / "training" / "checkpoint-schema-1" / "model", tmp_path / "model")
    assert "--data was 24 records" in fails(
        "train", "--resume", "-o", "stopped", *["--data", "labelled.csv"] * 2, code=2
    )
    assert "Resuming after step 3" in fp8("train", "--resume", "-o", "stopped").stderr
    (record, metrics), unbroken = read_run(tmp_path / "stopped"), read_jsonl(tmp_path / "unbroken.jsonl")
    assert (record["data_format"], record["classes"]) == (1, ["Good", "NA", "bad", "good"])
    assert [line["tokens"] for line in metrics] == [line["tokens"] for line in unbroken]
    assert [line["loss"] for line in metrics] == pytest.approx([line["loss"] for line in unbroken], rel=2e-3)

    fp8("train", "model", "--data", "labelled.csv", "--layout", "labelled", "--steps", 1, "-o", "new")
    record, _ = read_run(tmp_path / "new")
    assert (record["data_format"], record["classes"], record["data"]["dropped"]) == (2, ["bad", "good"], 4)
    (tmp_path / "new" / "run.json").write_text(json.dumps(record | {"data_format": 3, "status": "interrupted"}))
    assert "Upgrade fp8cli" in fails("train", "--resume", "-o", "new")
