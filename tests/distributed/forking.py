"""Ranks as real processes over gloo, forked from one that has done the imports."""

import faulthandler
import multiprocessing
import os
import sys
from types import SimpleNamespace

from tests.launching import free_port

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.distributed.preloaded"])


def _rank(folder, variables, prepare, arguments):
    from fp8cli.cli import app

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    with (folder / f"said-{variables['RANK']}.txt").open("w") as said:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(said.fileno(), stream.fileno())
    faulthandler.enable()
    if prepare:
        prepare(int(variables["RANK"]))
    app(arguments)


def run_ranks(folder, size, *arguments, machines=1, prepare=None, code=0, on_gpu=False):
    """`fp8 ARGUMENTS` with the variables that torchrun gives. Each rank first calls `prepare` with its number."""
    each, ranks = size // machines, []
    context = multiprocessing.get_context("spawn") if on_gpu else _FORKS  # the imports start CUDA, which cannot fork
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": each, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank in range(size):
        own = {"RANK": rank, "LOCAL_RANK": rank % each}
        variables = {name: str(x) for name, x in (os.environ | shared | own).items()}
        ranks.append(context.Process(target=_rank, args=(folder, variables, prepare, list(map(str, arguments)))))
        ranks[-1].start()
    try:
        for process in ranks:
            process.join(timeout=300)
    finally:
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
    said = [(folder / f"said-{rank}.txt").read_text() for rank in range(size)]
    assert codes == (code if isinstance(code, list) else [code] * size), "\n".join([f"Exit codes {codes}", *said])
    return SimpleNamespace(said=said[0], others=said[1:])
