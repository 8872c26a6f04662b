"""What is launched, by the flags, SLURM's variables and an accelerate config."""

import os
import shlex

import pytest
from accelerate.commands.launch import launch_command_parser

from fp8cli.commands.rank import as_rank
from fp8cli.distributed import launch, slurm
from fp8cli.distributed.place import Place, own_place
from fp8cli.hardware import target
from tests.support import read_run

SLURM_STEP = {
    "SLURM_JOB_ID": "31207",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "gpu[07-09,12]",
    "SLURM_NODEID": "2",
}


@pytest.fixture
def variables(monkeypatch):
    return lambda values: [monkeypatch.setenv(name, value) for name, value in values.items()]


@pytest.fixture
def launched(fp8, chat_folder, chats):
    """The command that a dry run prints, as accelerate reads it."""

    def launched(*flags):
        last = fp8("train", chat_folder, "--data", chats, *flags, "--dry-run").stdout.splitlines()[-1]
        label, program, verb, *words = shlex.split(last)
        assert (label, program, verb) == ("Launch", "accelerate", "launch")
        return launch_command_parser().parse_args(words)

    return launched


def machines_of(command):
    names = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port")
    return tuple(getattr(command, name) for name in names)


def test_a_dry_run_prints_the_launch_and_starts_nothing(launched, chat_folder, chats, tmp_path):
    command = launched("--processes", 3, "-o", "a b; $(c)", "--no-float8-all-gather", "--betas", 0.8, 0.9)
    assert (command.num_processes, command.num_machines, command.training_script) == (3, 1, "fp8cli")
    assert command.training_script_args[:2] == ["train", str(chat_folder)]
    assert {"a b; $(c)", str(chats), "--no-float8-all-gather", "0.8", "0.9"} < set(command.training_script_args)
    assert not {"--dry-run", "--processes"} & set(command.training_script_args)
    assert not list(tmp_path.iterdir())


def test_the_launcher_leaves_announcing_the_quick_start_to_its_ranks(fp8, monkeypatch):
    commands = []
    monkeypatch.setattr(launch, "run", lambda command, _: commands.append(command) or 0)
    assert "Quick start" not in fp8("train", "--processes", 2).output
    assert [command[-2:] for command in commands] == [["fp8cli", "train"]]


def test_every_visible_gpu_is_used(launched, fails, train, monkeypatch):
    monkeypatch.setattr(target, "count_gpus", lambda: 4)
    assert launched().num_processes == 4
    flags = ["--nnodes", 2, "--node-rank", 1, "--master-addr", "first"]
    assert machines_of(launched(*flags)) == (8, 2, 1, "first", 29500)
    assert "where 4 GPUs are visible" in fails(*train, "--processes", 5, code=2)


def test_slurm_names_the_machines_and_flags_win(launched, variables):
    variables(SLURM_STEP)
    assert machines_of(launched("--processes", 32)) == (32, 4, 2, "gpu07", 21207)
    assert machines_of(launched("--main-process-ip", "other", "--main-process-port", 7)) == (4, 4, 2, "other", 7)


def test_a_task_for_each_gpu_is_a_rank_already(variables):
    variables(SLURM_STEP)
    assert own_place({}) is None
    variables({"SLURM_STEP_NUM_TASKS": "32", "SLURM_PROCID": "19", "SLURM_LOCALID": "3"})
    assert own_place({}) == Place(19, 32, 3, 8, "gpu07", "21207")


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a,b", "a"), ("gpu[007-012]", "gpu007"), ("r[1-2]-n[3,5],login", "r1-n3")]
)
def test_the_first_of_slurms_hosts(hosts, first):
    assert slurm.first_host(hosts) == first


def test_an_accelerate_config_names_the_machines_and_the_strategy(fp8, launched, train, tmp_path):
    (tmp_path / "cluster.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 4\nnum_machines: 2\nmachine_rank: 0\nmain_process_ip: first\n"
        "main_process_port: 1234\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}\n"
    )
    flags = ["--accelerate-config", "cluster.yaml"]
    assert machines_of(launched(*flags, "--machine-rank", 1)) == (4, 2, 1, "first", 1234)
    assert "2 replicas of 2 shards" in fp8(*train, *flags, "--dry-run").stdout
    assert "DDP on 4 processes" in fp8(*train, *flags, "--strategy", "ddp", "--dry-run").stdout


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("lr: 1", "is no accelerate config"),
        ("distributed_type: DEEPSPEED", "asks for deepspeed"),
        ("{distributed_type: FSDP, parallelism_config: {parallelism_config_tp_size: 2}}", "tp_size above 1"),
        ("{distributed_type: MULTI_GPU, num_processes: many}", "--processes"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(fails, train, tmp_path, config, message):
    (tmp_path / "other.yaml").write_text(config)
    assert message in fails(*train, "--accelerate-config", "other.yaml", code=2)


@pytest.mark.parametrize(
    ("flags", "values", "message"),
    [
        (["--processes", 0], {}, "--processes"),
        (["--processes", 3, "--num-machines", 2], {}, "must be a multiple of --num-machines"),
        (["--num-machines", 2], {}, "needs --machine-rank"),
        (["--num-machines", 2, "--machine-rank", 2, "--main-process-ip", "127.0.0.1"], {}, "counts from 0"),
        (["--strategy", "zero"], {}, "fsdp"),
        (["--strategy", "ddp", "--cpu-offload"], {}, "needs a sharded model"),
        (["--strategy", "fsdp", "--lora", 2, "--lora-base", "fp8"], {}, "cannot be sharded"),
        ([], {"WORLD_SIZE": "2"}, "neither a rank nor one process"),
        (["--processes", 2], {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}, "the launcher has started 1"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(fails, train, variables, flags, values, message):
    variables(values)
    assert message in fails(*train, *flags, code=2)


def test_one_process_of_a_larger_job_trains_alone(fp8, train, variables, tmp_path):
    variables(SLURM_STEP)
    fp8(*train, "--steps", 1, "--processes", 1, "-o", "run")
    assert read_run(tmp_path / "run")[0]["strategy"] == "single"


def test_a_rank_leaves_the_launchers_variables_as_they_were(monkeypatch):
    for name in ("MASTER_PORT", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    with as_rank(Place()):
        assert os.environ["WORLD_SIZE"] == "1"
    assert dict(os.environ) == before
