"""What is launched, by the flags, SLURM's variables and an accelerate config."""

import os
import shlex
import subprocess
import sys

import pytest
from accelerate.commands.launch import launch_command_parser
from accelerate.state import AcceleratorState

from fp8cli.commands.rank import as_rank
from fp8cli.distributed import launch, slurm
from fp8cli.distributed.rank_info import RankInfo, current_rank_info, with_launcher_settings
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
    assert current_rank_info({}) is None
    variables({"SLURM_STEP_NUM_TASKS": "32", "SLURM_PROCID": "19", "SLURM_LOCALID": "3"})
    assert current_rank_info({}) == RankInfo(19, 32, 3, 8, "gpu07", "21207")


def slurm_shell(machines, tasks):
    """What `srun --pty bash` sets in its first task."""
    counts = {"STEP_NUM_NODES": machines, "NNODES": machines, "STEP_NUM_TASKS": tasks, "NTASKS": tasks}
    place = {"STEP_ID": 0, "NODEID": 0, "PROCID": 0, "LOCALID": 0, "STEP_NODELIST": "127.0.0.[1-2]"}
    values = counts | place | {"JOB_ID": 31207, "PTY_PORT": 40001, "PTY_WIN_COL": 80, "PTY_WIN_ROW": 24}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


ALLOCATION = {"SLURM_NNODES": "2", "SLURM_NTASKS": "8", "SLURM_NODEID": "0", "SLURM_JOB_NODELIST": "127.0.0.[1-2]"}


@pytest.mark.parametrize(
    "values",
    [
        slurm_shell(1, 4),
        slurm_shell(2, 2),
        slurm_shell(2, 8),
        slurm_shell(1, 1) | ALLOCATION | {"SLURM_STEP_ID": "4294967290"},  # salloc's interactive step
        ALLOCATION,  # a batch script, or salloc's own shell
        slurm_shell(2, 8) | {"SLURM_STEP_ID": "-5"},  # a batch script that was submitted from a shell
    ],
)
def test_a_command_that_only_one_task_runs_takes_that_tasks_gpus(variables, caplog, values):
    variables(values)
    assert current_rank_info({}) is None and with_launcher_settings({}, None, None) == {}
    assert "start it with srun" in caplog.text


@pytest.mark.slow
def test_training_in_a_slurm_shell_waits_for_nobody(fp8, launched, train, variables, tmp_path):
    variables(slurm_shell(2, 8) | {"PMI_SIZE": "8", "PMI_RANK": "0"})
    assert machines_of(launched("--processes", 2))[:2] == (2, 1)
    assert machines_of(launched("--machine-rank", 1)) == (2, 2, 1, "127.0.0.1", 21207)
    AcceleratorState._reset_state(reset_partial_state=True)
    fp8(*train, "--steps", 1, "-o", "run")
    assert read_run(tmp_path / "run")[0]["strategy"] == "single"


@pytest.mark.parametrize(
    ("script", "has_terminal", "parent", "is_rank"),
    [
        ('set -m; "$@"; :', True, "slurmstepd: [31207.0]", False),  # typed into `srun --pty bash`
        ('exec "$@"', True, "slurmstepd: [31207.0]", True),  # srun --pty fp8 train
        ('"$@"; :', True, "slurmstepd: [31207.0]", True),  # srun --pty bash train.sh
        ('"$@"; :', False, "slurmstepd: [31207.1]", True),  # srun bash train.sh, typed into such a shell
        ('"$@"; :', False, "slurmstepd: [31208.batch]", False),  # sbatch train.sh, typed into such a shell
    ],
)
def test_the_first_task_tells_a_shell_from_a_command_with_the_same_variables(script, has_terminal, parent, is_rank):
    """Each parent is titled as SLURM's, and starts a session for a task with a terminal as that does."""
    ask = "from fp8cli.distributed.rank_info import current_rank_info; print(current_rank_info({}) is not None)"
    task = ["bash", "-c", f"export SLURM_TASK_PID=$$; {script}", "task", sys.executable, "-c", ask]
    start = f"import subprocess; subprocess.run({task}, start_new_session={has_terminal})"
    options = {"env": os.environ | slurm_shell(1, 4), "stdin": subprocess.DEVNULL, "timeout": 60, "text": True}
    assert subprocess.check_output([sys.executable, "-c", start, parent], **options).strip() == str(is_rank)


def test_a_later_task_is_a_rank_whatever_it_has_inherited(variables):
    variables(slurm_shell(1, 4) | {"SLURM_PROCID": "3", "SLURM_LOCALID": "3"})
    assert current_rank_info({}) == RankInfo(3, 4, 3, 4, "127.0.0.1", "21207")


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
    with as_rank(RankInfo()):
        assert os.environ["WORLD_SIZE"] == "1"
    assert dict(os.environ) == before
