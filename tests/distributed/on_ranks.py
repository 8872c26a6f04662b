"""What tests have a rank do before its command starts."""

import errno
import json
import os
import signal
import threading
import time
from pathlib import Path

import huggingface_hub.constants
import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

from fp8cli.compat.fsdp import is_shard, local_shard
from fp8cli.distributed import watchdog
from fp8cli.distributed.sharded import FsdpModel
from fp8cli.hf.weights.files import SafetensorsWriter
from fp8cli.training import loading, run
from fp8cli.training.evaluation import evaluator
from fp8cli.training.output import run_folder
from fp8cli.training.step import converted_model
from fp8cli.training.step.stepper import Stepper


def around(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(lambda: original(*arguments, **keywords), *arguments))


def report(rank, **facts):
    with Path(f"facts-{rank}.jsonl").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def take_facts(folder, rank=0):
    path = folder / f"facts-{rank}.jsonl"
    facts = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    return facts


def in_bfloat16(_rank=None):
    """As on a GPU."""
    loading.training_dtype = lambda _: torch.bfloat16


def answer_briefly(_rank):
    evaluator.MOST_NEW_TOKENS = 4


def logged_in_at(address, _rank):
    huggingface_hub.constants.ENDPOINT, huggingface_hub.constants.HF_HUB_OFFLINE = address, False
    os.environ["HF_TOKEN"] = "write"


def watch_steps(rank):
    """Reports each step's collectives, and what kind of parameters it had."""

    reductions, gathered = [], []
    all_reduce, all_gather = dist.all_reduce, DefaultAllGather.__call__

    def counted_reduce(tensor, op=dist.ReduceOp.SUM, *arguments, **keywords):
        reductions.extend([tensor] * (op == dist.ReduceOp.MAX))
        return all_reduce(tensor, op, *arguments, **keywords)

    def counted_gather(self, output_tensor, *arguments, **keywords):
        gathered.append(output_tensor.nbytes)
        return all_gather(self, output_tensor, *arguments, **keywords)

    def watched(take_step, stepper, *_):
        reductions.clear()
        gathered.clear()
        results = take_step()
        parameters = list(stepper.model.parameters())
        report(
            rank,
            world=dist.get_world_size(),
            gathered_bytes=sum(gathered),
            amax_reductions=len(reductions),
            all_sharded=all(map(is_shard, parameters)),
            least_held=min(local_shard(p).numel() for p in parameters),
            wrapper=type(getattr(stepper.parallel, "ddp", None)).__name__,
        )
        return results

    dist.all_reduce, DefaultAllGather.__call__ = counted_reduce, counted_gather
    around(Stepper, "step", watched)


def watch_steps_in_bfloat16(rank):
    in_bfloat16()
    watch_steps(rank)


def watch_proof_in_bfloat16(rank):
    """Reports whether this rank's first step ran any float8."""

    def watched(prove, _model, _plan, seen, *_):
        report(rank, reached=bool(seen))
        return prove()

    in_bfloat16()
    around(converted_model, "prove_float8_ran", watched)


def keep_state_in_bfloat16(rank):
    def keeping(finish, stepper):
        state = stepper.adamw.state
        held = [(local_shard(p), state[p]["exp_avg"], state[p]["exp_avg_sq"]) for p in stepper.adamw.parameters()]
        torch.save([tensor.detach() for tensors in held for tensor in tensors], f"state-{rank}.pt")
        finish()

    in_bfloat16()
    around(Stepper, "finish", keeping)


def at_step(number, action, on_rank, rank):
    def acting(take_step, stepper, *_):
        if (stepper.steps_taken + 1, rank) == (number, on_rank):
            ACTIONS[action](stepper)
        return take_step()

    around(Stepper, "step", acting)


def killed_beside_a_slow_disk(rank):
    """The first rank is still writing that the run failed when its watchdog ends it."""

    def slowly(sync, *_):
        if threading.current_thread() is threading.main_thread():
            time.sleep(1)
        sync()

    at_step(2, "kill", 1, rank)
    around(os, "fsync", slowly)
    around(watchdog.Watchdog, "_exit", lambda end, *_: (time.sleep(0.5), end()))


def _run_out_of_memory(_stepper):
    raise torch.OutOfMemoryError("CUDA out of memory")


def _spoil_a_shard(stepper):
    local_shard(stepper.model.model.layers[1].mlp.up_proj.weight).data[0, 0] = torch.nan


def _kill_once_saved(_stepper):
    while not Path("run/checkpoints/step-000001").exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


ACTIONS = {
    "kill": _kill_once_saved,
    "terminate": lambda _: os.kill(os.getpid(), signal.SIGTERM),
    "run out of memory": _run_out_of_memory,
    "spoil a shard": _spoil_a_shard,
    "convert nothing": lambda _: setattr(converted_model, "apply_plan", lambda *_: None),
}


def with_a_full_disk_for_the_model(_rank):
    """The first rank fails at its first tensor, while the others are still sending theirs."""

    def fill(write, writer, *_):
        if "checkpoints" not in writer.path.parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write()

    around(SafetensorsWriter, "write", fill)


def in_a_folder_of_its_own(rank):
    run_folder.SECONDS_TO_APPEAR = 0.5
    os.chdir(f"machine-{rank}")


def watch_memory(rank):
    """Reports by how much loading and saving raised the process's peak, mapped files included."""

    def kibibytes(name):
        return next(int(x.split()[1]) for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(name))

    def measured(call, *_):
        Path("/proc/self/clear_refs").write_text("5")
        before = kibibytes("VmRSS")
        result = call()
        report(rank, grown=1024 * (kibibytes("VmHWM") - before))
        return result

    for owner, name in (
        (run, "_load"),
        (FsdpModel, "place"),
        (run_folder.RunFolder, "finish"),
        (run_folder.ReadOnlyRunFolder, "finish"),
    ):
        around(owner, name, measured)


def over_gloo_on_one_gpu(_rank):
    """NCCL refuses two ranks on a GPU."""
    dist.init_process_group("cpu:gloo,cuda:gloo")
