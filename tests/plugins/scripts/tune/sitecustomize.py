"""Lets torchtune's distributed recipes run on a CPU, and logs each scaled-mm. fp8 run must not hide this file."""

import os
from pathlib import Path

import wrapt


def without_memory_statistics(training):
    for name in ("get_memory_stats", "log_memory_stats", "cleanup_before_training"):
        setattr(training, name, lambda *args, **kwargs: None)


def over_gloo_and_logged(torch):
    start, barrier, scaled_mm = torch.distributed.init_process_group, torch.distributed.barrier, torch._scaled_mm

    def logged(a, b, *args, **kwargs):
        with Path(f"products-{os.environ.get('RANK', '0')}.txt").open("a") as file:
            file.write(f"{a.shape[0]} {a.shape[1]} {b.shape[1]}\n")
        return scaled_mm(a, b, *args, **kwargs)

    torch.distributed.init_process_group = lambda *args, **kwargs: start("gloo")
    torch.distributed.barrier = lambda device_ids=None, **kwargs: barrier(**kwargs)
    torch._scaled_mm = logged


if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    wrapt.register_post_import_hook(without_memory_statistics, "torchtune.training")
    wrapt.register_post_import_hook(over_gloo_and_logged, "torch")
