import functools
import shutil
from pathlib import Path

import pytest

from tests.distributed.comparing import assert_same_course, tensors_in
from tests.distributed.on_ranks import (
    at_step,
    in_a_folder_of_its_own,
    killed_beside_a_slow_disk,
    with_a_full_disk_for_the_model,
)
from tests.support import course, read_jsonl, read_run, write_jsonl

pytestmark = pytest.mark.slow


def during(step, action, rank=1):
    return functools.partial(at_step, step, action, rank)


@pytest.mark.parametrize(
    "flags",
    [
        ["--strategy", "fsdp", "--optimizer", "adamw-8bit", "--recipe", "delayed"],
        ["--strategy", "fsdp", "--lora", 1, "--cpu-offload"],
        ["--strategy", "ddp", "--lora", 2, "--lora-base", "fp8"],
    ],
)
def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_exactly(ranks, train, tmp_path, flags):
    ranks(2, *train, *flags, "-o", "unbroken")
    assert (
        "saved at step 3 of 5" in ranks(2, *train, *flags, "-o", "run", prepare=during(3, "terminate"), code=143).said
    )
    ranks(2, "train", "--resume", "-o", "run")
    assert course(tmp_path / "run") == course(tmp_path / "unbroken")
    resumed, unbroken = tensors_in(tmp_path / "run"), tensors_in(tmp_path / "unbroken")
    assert unbroken and all(tensor.equal(resumed[key]) for key, tensor in unbroken.items())


@pytest.mark.parametrize(
    ("recipe", "optimizer", "tolerance"),
    [("bf16", "adamw", 1e-5), ("bf16", "adamw-8bit", 2e-3), ("auto", "adamw", 1e-2)],
)
def test_a_run_resumes_at_any_world_size(fp8, ranks, train, tmp_path, recipe, optimizer, tolerance):
    command = [*train, "--steps", 10, "--recipe", recipe, "--optimizer", optimizer]
    resume = ["train", "--resume", "-o", "run"]
    fp8(*command, "-o", "unbroken")
    ranks(2, *command, "--strategy", "fsdp", "-o", "run", prepare=during(2, "terminate"), code=143)
    ranks(3, *resume, prepare=during(4, "terminate"), code=143)
    said = ranks(4, *resume, "--strategy", "hsdp", machines=2, prepare=during(5, "terminate"), code=143).said
    assert "2 of 4 processes idle" in said
    ranks(2, *resume, "--strategy", "ddp", prepare=during(6, "terminate"), code=143)
    ranks(3, *resume, "--strategy", "fsdp", prepare=during(8, "terminate"), code=143)
    fp8(*resume, "--processes", 1, "--strategy", "auto")
    record, _ = read_run(tmp_path / "run")
    assert (record["resumed_at"], record["strategy"], record["global_batch_size"]) == ([2, 4, 5, 6, 8], "single", 6)
    assert_same_course(tmp_path / "run", tmp_path / "unbroken", tolerance)


def test_a_resume_keeps_the_rows_of_a_step(fails, ranks, chat_folder, chats, tmp_path):
    command = ["train", chat_folder, "--data", chats, "--seq-len", 64, "--batch-size", 3, "--steps", 3, "-o", "run"]
    ranks(2, *command, prepare=during(1, "terminate"), code=143)
    conflict = fails(*command, "--resume", "--grad-accum", 1, "--processes", 3, code=2)
    assert "times --processes) was 6, not 9" in conflict
    ranks(3, "train", "--resume", "-o", "run")
    assert read_run(tmp_path / "run")[0]["config"].items() >= {"batch_size": 2, "grad_accum": 1}.items()


def test_a_stored_checkpoint_of_one_process_resumes_sharded(ranks, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "training" / "checkpoint-schema-1", tmp_path, dirs_exist_ok=True)
    ranks(2, "train", "--resume", "-o", "run", "--strategy", "fsdp")
    expected = read_jsonl(tmp_path / "unbroken.jsonl")
    record, metrics = read_run(tmp_path / "run")
    assert (record["resumed_at"], record["world_size"]) == ([3], 2)
    assert [line["tokens"] for line in metrics] == [line["tokens"] for line in expected]
    assert [line["loss"] for line in metrics] == pytest.approx([line["loss"] for line in expected], rel=2e-3)


@pytest.mark.parametrize(
    ("strategy", "step", "action", "message"),
    [
        ("fsdp", 2, "run out of memory", "Error: Rank 1: The GPU ran out of memory"),
        ("ddp", 1, "convert nothing", "Error: Rank 1: None of the 15 planned layers ran in float8"),
        ("fsdp", 2, "spoil a shard", "first in model.layers.1.mlp.up_proj"),
    ],
)
def test_one_ranks_error_ends_all_and_is_said_on_each_machine(ranks, train, tmp_path, strategy, step, action, message):
    result = ranks(2, *train, "--strategy", strategy, "-o", "run", machines=2, prepare=during(step, action), code=1)
    for said in (result.said, *result.others):
        assert message in said.splitlines()[-1] and said.count("Error") == 1
    assert read_run(tmp_path / "run")[0]["status"] == "failed"


def test_the_others_end_by_themselves_when_a_rank_is_killed_and_the_run_resumes(fp8, ranks, train, tmp_path):
    command = [*train, "--strategy", "fsdp", "--save-every", 1, "-o", "run"]
    result = ranks(3, *command, prepare=killed_beside_a_slow_disk, code=[1, -9, 1])
    assert "Another rank has died" in result.said.splitlines()[-1]
    assert read_run(tmp_path / "run")[0]["status"] == "failed"
    ranks(2, "train", "--resume", "-o", "run")
    record, _ = read_run(tmp_path / "run")
    assert (record["resumed_at"], record["fp8_gathered_layers"]) == ([1], 14)
    fp8(*train, "-o", "unbroken")
    assert_same_course(tmp_path / "run", tmp_path / "unbroken", 1e-2)


def test_machines_need_the_same_files_and_shards_need_one_folder(ranks, chat_folder, tmp_path):
    for rank, text in enumerate(["The cat sat.", "The dog sat."]):
        (tmp_path / f"machine-{rank}").mkdir()
        write_jsonl(tmp_path / f"machine-{rank}" / "own.jsonl", [text])
        write_jsonl(tmp_path / f"machine-{rank}" / "same.jsonl", ["The cat sat."])

    def run(data, *flags, code):
        command = ["train", chat_folder, "--data", data, "--save-every", 1, "-o", "run", *flags]
        return ranks(2, *command, machines=2, prepare=in_a_folder_of_its_own, code=code).said

    assert "differ in their data" in run("own.jsonl", code=1)
    assert "a folder that all machines share" in run("same.jsonl", "--strategy", "fsdp", code=1)
    assert "Trained with" in run("same.jsonl", "--strategy", "ddp", code=0)


def test_sharded_ranks_agree_on_a_damaged_checkpoint_and_keep_the_weights_on_a_full_disk(ranks, train, tmp_path):
    command = [*train, "--strategy", "fsdp", "--recipe", "bf16", "--save-every", 2, "-o", "run"]
    ranks(2, *command, prepare=during(4, "terminate"), code=143)
    (shard,) = tmp_path.glob("run/checkpoints/step-000004/shard-00002-*")
    shard.write_bytes(shard.read_bytes()[:-4] + b"flip")
    said = ranks(2, *command, "--resume", prepare=with_a_full_disk_for_the_model, code=1).said
    assert f"{shard.name} does not match its checksum" in said and "Resuming after step 2" in said
    assert "No space left" in said and "without training again" in said
    assert "Resuming after step 5" in ranks(2, *command, "--resume").said
    assert tensors_in(tmp_path / "run") and len(course(tmp_path / "run")) == 5


def test_all_ranks_end_when_a_run_diverges(ranks, train, tmp_path):
    command = [*train, "--strategy", "fsdp", "--recipe", "bf16", "--save-every", 1, "--lr", 10, "--steps", 2]
    assert "The run diverged at step 2" in ranks(2, *command, "-o", "run", code=1).said.splitlines()[-1]
    assert {path.name for path in (tmp_path / "run").iterdir()} <= {"run.json", "metrics.jsonl", ".fp8.lock"}
