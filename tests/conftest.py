import contextlib
import gc
import logging
import os
import signal

import pytest
import torch
from typer.testing import CliRunner

import fp8cli
from fp8cli.cli import app
from fp8cli.float8 import probe
from fp8cli.hardware import target
from fp8cli.hardware.archs import arch_named
from tests.local_hub import serving
from tests.support import SENTENCES, TEMPLATE, chat, save_folder, small_model, write_jsonl, write_records

GPU = target.detect_gpu()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("frameworks") and "frameworks" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="make test-frameworks runs it"))
        if item.get_closest_marker("gpu") and not (GPU and GPU.arch.dtypes):
            item.add_marker(pytest.mark.skip(reason="needs a GPU with float8"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the libraries
    os.environ.pop("GLIBC_TUNABLES", None)  # from `make test`; it would hide growth in a child whose memory is measured


@pytest.fixture(scope="session", autouse=True)
def _own_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FP8_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_state(request, monkeypatch):
    from accelerate.state import AcceleratorState

    # Tests without the marker are about a machine without a GPU, wherever they run.
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(target, "detect_gpu", lambda: None)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    AcceleratorState._reset_state(reset_partial_state=True)
    logger = logging.getLogger("fp8cli")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def pretend_gpu(monkeypatch):
    """For planning. The probe runs on the CPU, under that arch's rules."""

    def pretend(name, arch):
        monkeypatch.setattr(target, "detect_gpu", lambda: target.Gpu(name, arch_named(arch), "cpu"))
        probe._probe.cache_clear()

    yield pretend
    probe._probe.cache_clear()


@pytest.fixture
def patch(tmp_path, monkeypatch):
    """`fp8cli.patch` in a scratch folder, undone when the test ends."""
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def activate(**options):
            patches = fp8cli.patch(**options)
            stack.callback(patches.undo)
            return patches

        yield activate


@pytest.fixture
def fp8(tmp_path, monkeypatch):
    """Runs the command in a scratch folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments])
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def fails(fp8):
    """Runs a command that must fail, and returns its one-line message."""

    def run(*arguments, code=1):
        result = fp8(*arguments, code=code)
        assert "Traceback" not in result.output
        message = result.stderr.splitlines()[-1]
        assert message.startswith("Error: ")
        assert len(message) < 600
        return message

    return run


@pytest.fixture
def stop_at(fp8, monkeypatch):
    """Runs a command that gets SIGTERM during a step."""
    from fp8cli.training.step.stepper import Stepper

    def run(step, *command):
        def signalling(stepper, *arguments, original=Stepper.step):
            if stepper.steps_taken + 1 == step:
                os.kill(os.getpid(), signal.SIGTERM)
            return original(stepper, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Stepper, "step", signalling)
            return fp8(*command, code=143)

    return run


@pytest.fixture
def train(chat_folder, chats):
    """Three steps an epoch, the last one short."""
    batch = ["--seq-len", 112, "--batch-size", 2, "--grad-accum", 2]
    return ["train", chat_folder, "--data", chats, *batch, "--lr", 3e-3, "--steps", 7]


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hub, to which the user is logged in."""
    with serving() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "write")
        yield server


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    """Tied, and with a 250-wide MLP and an odd vocabulary, which both need padding."""
    return save_folder(small_model(intermediate_size=250, tie_word_embeddings=True), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", SENTENCES)


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """With a chat template, and with dropout."""
    model = small_model(attention_dropout=0.1, initializer_range=0.1, max_position_embeddings=128)
    return save_folder(model, tmp_path_factory.mktemp("chat"), chat_template=TEMPLATE)


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    records = [{"messages": chat(f"Day {day}{'?' * (day % 7)}", "It rained.")} for day in range(24)]
    return write_records(tmp_path_factory.mktemp("data") / "chats.jsonl", records)
