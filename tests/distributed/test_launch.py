"""Through the real launchers. Each rank imports torch anew, so a test covers as much as it can."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.distributed.comparing import assert_same_course
from tests.launching import FP8, environment, free_port, launch
from tests.support import read_run

pytestmark = pytest.mark.slow

STEPS = 40


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments):
        command, variables = [*FP8, *map(str, arguments)], environment(OMP_NUM_THREADS="1")
        started.append(psutil.Popen(command, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.communicate()


def wait_for(condition, *launchers):
    deadline = time.monotonic() + 300
    while not condition():
        for launcher in launchers:
            assert launcher.poll() is None, launcher.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def last_words(launcher, code):
    said = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == code and "Traceback" not in said, said
    return said.splitlines()[-1]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_run_outlives_a_killed_rank_on_two_machines_and_a_signal_on_one(fp8, start, train, tmp_path):
    """Not in float8: the step of the kill varies, and one flipped rounding would hide a small fault."""
    command, folder = [*train, "--steps", STEPS, "--lr", 1e-3, "--recipe", "bf16"], tmp_path / "run"
    fp8(*command, "-o", "unbroken")

    def has_logged(steps):
        return (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").read_text().count("\n") >= steps

    both = [*command, "--strategy", "fsdp", "--save-every", 2, "-o", "run", "--num-machines", 2]
    both += ["--main-process-ip", "127.0.0.1", "--main-process-port", free_port()]
    first, second = (start(*both, "--machine-rank", number) for number in (0, 1))
    wait_for(lambda: has_logged(4), first, second)
    ranks = [*first.children(recursive=True), *second.children(recursive=True)]
    ranks[1].kill()
    assert "Rank 1 was killed by SIGKILL" in last_words(second, 1)
    assert "Another rank has died" in last_words(first, 1)
    assert len(ranks) == 2 and not any(map(is_alive, ranks))
    record, metrics = read_run(folder)
    assert (record["status"], record["world_size"], record["strategy"]) == ("failed", 2, "fsdp")

    launcher = start("train", "--resume", "-o", "run", "--strategy", "ddp")
    wait_for(lambda: has_logged(len(metrics) + 2), launcher)
    ranks = launcher.children(recursive=True)
    launcher.send_signal(signal.SIGTERM)
    assert "saved at step" in last_words(launcher, 143)
    assert len(ranks) == 2 and not any(map(is_alive, ranks))
    stopped_at = len(read_run(folder)[1])

    fp8("train", "--resume", "-o", "run", "--processes", 1, "--strategy", "auto")
    assert read_run(folder)[0]["resumed_at"][1:] == [stopped_at]
    assert_same_course(folder, tmp_path / "unbroken", 1e-4)


def test_under_accelerate_launch_it_takes_the_strategy_and_does_not_launch_again(train, tmp_path):
    (tmp_path / "fsdp.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: FSDP\nnum_processes: 2\nmixed_precision: bf16\n"
        "fsdp_config: {fsdp_version: 2, fsdp_offload_params: true, fsdp_cpu_ram_efficient_loading: true}\n"
    )
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", "fsdp.yaml"]
    result = launch(tmp_path, *launcher, "--main_process_port", free_port(), "-m", "fp8cli", *train, "-o", "run")
    record, _ = read_run(tmp_path / "run")
    assert (record["world_size"], record["strategy"], record["config"]["cpu_offload"]) == (2, "fsdp", True)
    assert record["fp8_layers"] == 15 and result.stdout.count("Trained with") == 1


def test_ranks_do_not_outlive_a_launcher_that_is_killed(start, train):
    launcher = start(*train, "--processes", 2, "--steps", 10**6)
    wait_for(lambda: sum("-u" in child.cmdline() for child in launcher.children()) == 2, launcher)
    ranks = launcher.children()
    launcher.kill()
    wait_for(lambda: not any(map(is_alive, ranks)))
    assert launcher.wait() == -signal.SIGKILL
