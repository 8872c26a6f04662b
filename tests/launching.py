"""Real processes: `fp8` as users start it, and the scripts and plugins that it is tried on."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent / "plugins" / "scripts"
FP8 = [sys.executable, "-m", "fp8cli"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def environment(path=None, **variables):
    search_path = os.pathsep.join(str(entry) for entry in (path, os.environ.get("PYTHONPATH")) if entry)
    return {**os.environ, "PYTHONPATH": search_path, **variables}


def launch(folder, *command, code=0, path=None, variables=None, **arguments):
    command, env = list(map(str, command)), environment(path, **variables or {})
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600, **arguments)
    assert result.returncode == code, result.stdout[-2000:] + result.stderr[-8000:]
    return result


def fp8_run(folder, *words, **arguments):
    return launch(folder, *FP8, "run", *words, **arguments)


def environment_python(name):
    """Of a framework that needs an environment of its own."""
    python = Path(sys.prefix, "envs", name, "bin", "python")
    assert python.exists(), f"{python} is missing: make test sets it up"
    return python


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def install_plugin(folder, name, source):
    """As a distribution that is found once `folder` is on the path."""
    info = folder / f"{name}_plugin-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}_plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[fp8cli.plugins]\n{name} = {name}_plugin:plugin\n")
    (folder / f"{name}_plugin.py").write_text(source)


def read_evidence(folder, rank=0):
    return json.loads((folder / f"evidence-{rank}.json").read_text())


def assert_trained_in_float8(facts, *, world=1, weight_gradients=True):
    """For a 64 -> 250 layer that was given 15 tokens."""
    shapes = [gemm["shape"] for gemm in facts["products"]]
    assert [15, 64, 256] in shapes
    assert ([250, 16, 64] in shapes) == weight_gradients
    assert facts["changed"] == facts["trainable"] != []
    assert facts["world"] == world
