"""`fp8 run` as a real process, around real ones."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import venv

import pytest

from tests.launching import FP8, TORCHRUN, environment, fp8_run, install_plugin, launch

TRAIN = "import torch, toy; toy.prepare(torch.nn.Linear(64, 250))(torch.ones(15, 64)).sum().backward()"
# Says which signals come, and ends with 7 when its input does, or with 9 after a minute of nothing.
# It reads them from the wake-up pipe: a Python handler is put off if the signal comes just before a blocking call.
LISTEN = """
import os, select, signal, sys
arrivals, wake_up = os.pipe()
os.set_blocking(wake_up, False)
signal.set_wakeup_fd(wake_up)
for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
    signal.signal(signal.Signals[name], lambda *_: None)
print("ready", flush=True)
while arrivals in (ready := select.select([arrivals, 0], [], [], 60)[0]):
    print(signal.Signals(os.read(arrivals, 1)[0]).name, flush=True)
sys.exit(7 if ready else 9)
"""


def python(code):
    return sys.executable, "-c", code


def error_of(result):
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def listen(**arguments):
    """A shell's background job ignores SIGINT, and `fp8 run` would then not pass it on."""
    command = [*FP8, "run", "--", *python(LISTEN)]
    arguments.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **arguments)


@pytest.mark.slow
def test_streams_arguments_and_the_exit_code_pass_through(tmp_path):
    code = "import sys; print(sys.stdin.read(), sys.argv[1:]); print('warning', file=sys.stderr); sys.exit(42)"
    words = ["--arch", "$HOME; *", "--", "", "--help"]
    for separator in (["--"], []):
        result = fp8_run(tmp_path, *separator, *python(code), *words, code=42, input="hello")
        assert (result.stdout, result.stderr) == (f"hello {words}\n", "warning\n")


def test_the_command_gets_the_users_environment_and_leaves_nothing_behind(tmp_path):
    show = python("import json, os; print(json.dumps(dict(os.environ)))")
    alone = json.loads(launch(tmp_path, *show, path="mine").stdout)
    inside = json.loads(fp8_run(tmp_path, "--recipe", "bf16", "--", *show, path="mine").stdout)
    folder = inside.pop("FP8CLI_RUN")
    assert inside == {**alone, "PYTHONPATH": folder + os.pathsep + alone["PYTHONPATH"]}
    assert not (tmp_path / folder).exists()


def test_a_process_that_imports_no_target_imports_nothing_more(tmp_path):
    show = python("import sys; print(*sys.modules); print(sys.path)")
    alone = launch(tmp_path, *show).stdout.splitlines()
    inside = fp8_run(tmp_path, "--", *show, code=1).stdout.splitlines()
    assert set(inside[0].split()) - set(alone[0].split()) <= {"sitecustomize"}
    assert inside[1] == alone[1]


def test_the_launcher_and_the_plugins_import_no_torch(tmp_path):
    result = launch(tmp_path, sys.executable, "-X", "importtime", "-m", "fp8cli", "run", "--", "true", code=1)
    assert "fp8cli_plugins.trained" in result.stderr
    assert not re.search(r"\| +(torch|transformers|accelerate)$", result.stderr, re.MULTILINE)


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("answer = 42")
    show = python("import sitecustomize; print(sitecustomize.answer)")
    assert fp8_run(tmp_path, "--", *show, path=tmp_path, code=1).stdout == "42\n"


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(send):
    with listen(start_new_session=True) as run:
        assert run.stdout.readline() == "ready\n"
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            send(run.pid, number)
            assert run.stdout.readline() == f"{number.name}\n"
        # Signals are passed on in order, so a second copy of any would come before this one.
        os.kill(run.pid, signal.SIGUSR1)
        assert run.stdout.readline() == "SIGUSR1\n"
        assert (run.communicate()[0], run.returncode) == ("", 7)


def test_ctrl_c_at_a_terminal_arrives_once():
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    with listen(start_new_session=True, preexec_fn=lambda: os.open(name, os.O_RDWR)) as run:
        assert run.stdout.readline() == "ready\n"
        os.write(keyboard, b"\x03")
        assert run.stdout.readline() == "SIGINT\n"
        os.kill(run.pid, signal.SIGUSR1)
        assert run.stdout.readline() == "SIGUSR1\n"
        assert (run.communicate()[0], run.returncode) == ("", 7)
    os.close(keyboard)
    os.close(terminal)


def test_the_command_is_stopped_when_the_launcher_is_killed(tmp_path):
    with listen(env=environment(TMPDIR=str(tmp_path))) as run:
        assert run.stdout.readline() == "ready\n"
        os.kill(run.pid, signal.SIGUSR1)
        assert run.stdout.readline() == "SIGUSR1\n"
        run.kill()
        assert run.stdout.readline() == "SIGTERM\n"


def test_death_by_a_signal_and_nohup(tmp_path):
    fp8_run(tmp_path, "--", "sh", "-c", "kill -KILL $$", code=128 + signal.SIGKILL)
    launch(tmp_path, "nohup", *FP8, "run", "--", "sh", "-c", "kill -HUP $$; exit 3", code=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", *python("pass")], "imported no framework that a plugin waits for"),
        (["--", *python("import toy")], "imported toy, but no model to train reached a patch point"),
        (["--plugin", "lightning", "--", *python("import toy")], "Only these plugins were active: lightning"),
        (["--", sys.executable, "-I", "-c", "pass"], "No Python process of the command loaded the patches"),
        (["--", "sh", "-c", f"PYTHONPATH=. '{sys.executable}' -c pass"], "a script may overwrite it"),
    ],
)
def test_success_without_float8_is_a_failure_with_its_cause(tmp_path, site, words, cause):
    message = error_of(fp8_run(tmp_path, *words, path=site, code=1))
    assert message.startswith("Error: No float8 matmul was seen to run. ") and cause in message


@pytest.mark.slow
@pytest.mark.parametrize("code", ["import toy; print(toy.prepare(1))", "print(1)"])
def test_another_environment_without_the_package(tmp_path, site, code):
    venv.create(tmp_path / "other", symlinks=True)
    other = tmp_path / "other" / "bin" / "python"
    result = fp8_run(tmp_path, "--", other, "-c", code, code=1, path=site)
    assert result.stdout == "1\n"
    assert f"ran {other}, in another environment, which does not have fp8cli" in error_of(result)
    # Said as the framework is imported, and not only when a long run has ended.
    assert ("no float8 here" in result.stderr) == ("toy" in code)


@pytest.mark.slow
def test_a_broken_plugin_is_named_once_and_the_run_succeeds(tmp_path, site):
    install_plugin(site, "faulty", "raise RuntimeError('[bold]no\\x1b[2J luck')")
    result = fp8_run(tmp_path, "--", *python(TRAIN), path=site)
    assert result.stderr.count("'faulty' (faulty_plugin 1.0) is broken") == 1
    assert "[bold]no\\x1b[2J luck" in result.stderr
    assert "fp8: rank 0 of 1: Linear (toy; rowwise-forward on sm90, emulated): 0 converted, 1 padded" in result.stderr
    assert result.stdout == ""


@pytest.mark.slow
@pytest.mark.parametrize("code", ["import toy", "try: import toy\nexcept Exception: pass"])
def test_a_moved_patch_point_is_a_clear_error_even_if_swallowed(tmp_path, site, code):
    (site / "toy" / "engine.py").write_text("")
    assert "patches toy.engine.prepare, which toy does not" in error_of(
        fp8_run(tmp_path, "--", *python(code), path=site, code=1)
    )


def test_debug_shows_a_workers_traceback(tmp_path, site):
    (site / "toy" / "engine.py").write_text("")
    assert "Traceback" in fp8_run(tmp_path, "--debug", "--", *python("import toy"), path=site, code=1).stderr


@pytest.mark.slow
def test_flags_win_over_a_scripts_own_patch_and_a_killed_worker_is_still_reported(tmp_path, site):
    code = (
        "import fp8cli, os, torch, toy; fp8cli.patch(exclude=['0'], include=['[01]'])\n"
        "toy.prepare(torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3))))(torch.ones(3, 16))\n"
        "os.kill(os.getpid(), 9)"
    )
    report = fp8_run(tmp_path, "--exclude", "1", "--", *python(code), path=site, code=137).stderr
    assert "1 converted, 0 padded, 2 skipped; float8 matmuls ran in 1 of 1" in report
    assert re.search("1 +matched by --exclude", report) and re.search("2 +not matched by --include", report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second_rank", "message"),
    [
        (f"'{sys.executable}' -c 'import toy'", "No float8 matmul ran on rank 1 of 2"),
        (f"'{sys.executable}' -I -c pass", "only 1 of this machine's 2 ranks"),
    ],
)
def test_a_rank_without_float8_fails_the_run(tmp_path, site, second_rank, message):
    worker = f"if [ $RANK = 0 ]; then '{sys.executable}' -c '{TRAIN}'; else {second_rank}; fi"
    result = fp8_run(tmp_path, "--", *TORCHRUN, "--no-python", "sh", "-c", worker, path=site, code=1)
    assert "rank 0 of 2: Linear" in result.stderr and message in error_of(result)


@pytest.mark.slow
def test_a_run_inside_one_rank_of_a_job_answers_for_that_rank(tmp_path, site):
    place = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    report = fp8_run(tmp_path, "--", *python(TRAIN), path=site, variables=place).stderr
    assert "rank 3 of 4: Linear" in report and "seen on 1 of 4 ranks" in report


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "Give the command"),
        (["--plugin", "torchtun", "--", "touch", "ran"], 2, "Did you mean 'torchtune'"),
        (["--layers", "most", "--", "touch", "ran"], 2, "--layers cannot be 'most'"),
        (["--arch", "h1000", "--", "touch", "ran"], 2, "Unknown --arch"),
        (["--", "no-such-command"], 1, "Cannot run 'no-such-command'"),
        (["--", "train.py"], 1, "put python before it"),
    ],
)
def test_mistakes_show_before_anything_runs(fails, tmp_path, words, code, message):
    assert message in fails("run", *words, code=code)
    assert not (tmp_path / "ran").exists()


def test_fp8_train_refuses_to_run_under_the_plugins(tmp_path):
    assert "applies its own plan" in error_of(fp8_run(tmp_path, "--", *FP8, "train", code=2))


def test_a_deleted_run_folder_keeps_the_exit_code_and_claims_nothing(tmp_path):
    delete = 'rm -r "$FP8CLI_RUN"; exit $0'
    fp8_run(tmp_path, "--", "sh", "-c", delete, 5, code=5)
    assert "Nothing is known" in error_of(fp8_run(tmp_path, "--", "sh", "-c", delete, 0, code=1))


@pytest.mark.slow
def test_a_rank_exits_cleanly_while_gloo_still_frees_a_tensor(tmp_path, site):
    # Only gloo's thread holds the tensor when the script ends, and it takes a moment to free it.
    code = f"""{TRAIN}
import os, threading, time, weakref, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
tensor, is_freeing = torch.ones(2**22), threading.Event()
watch = weakref.ref(tensor, lambda _: (is_freeing.set(), time.sleep(0.01), os.write(1, b"freed")))
dist.all_reduce(tensor, async_op=True)
del tensor
is_freeing.wait()
"""
    assert fp8_run(tmp_path, "--", *python(code), path=site, variables={"RANK": "0"}).stdout == "freed"
