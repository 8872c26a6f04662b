"""Times the steps of a script that compare.py has started, which warms up beside others and is timed alone."""

import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch

WARM_UP_STEPS, SETTLING_STEPS, PROFILED_STEPS = 3, 2, 3
HAS_GPU = torch.cuda.is_available()
FOLDER = Path(os.environ["BENCHMARK_FOLDER"])
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
ALL_STEPS = WARM_UP_STEPS + SETTLING_STEPS + SETTINGS["steps"] + PROFILED_STEPS + 1


class _Moment:
    """A point in the GPU's queue. Waiting for the GPU would keep a script from preparing its next batch meanwhile."""

    def __init__(self) -> None:
        self.time, self.event = time.perf_counter(), torch.cuda.Event(enable_timing=True) if HAS_GPU else None
        if self.event:
            self.event.record()

    def milliseconds_since(self, start: "_Moment") -> float:
        return start.event.elapsed_time(self.event) if start.event else 1000 * (self.time - start.time)


class Clock:
    def __init__(self) -> None:
        self.step_ends: list[_Moment] = []
        activity = torch.profiler.ProfilerActivity.CUDA if HAS_GPU else torch.profiler.ProfilerActivity.CPU
        self.profiler = torch.profiler.profile(activities=[activity])

    def step_ended(self) -> None:
        """Call this after each step. After the last, it writes result.json and ends the process."""
        self.step_ends.append(_Moment())
        timed = self.step_ends[WARM_UP_STEPS + SETTLING_STEPS - 1 :]
        if len(self.step_ends) == WARM_UP_STEPS:
            _wait_for_turn()
        elif len(timed) == SETTINGS["steps"] + 1:
            _wait_for_gpu()
            self.profiler.start()
        elif len(timed) == SETTINGS["steps"] + 1 + PROFILED_STEPS:
            _wait_for_gpu()
            self.profiler.stop()
            self._write([end.milliseconds_since(start) for start, end in itertools.pairwise(timed[:-PROFILED_STEPS])])
            sys.exit(0)

    def _write(self, times: list[float]) -> None:
        result = {
            "device": torch.cuda.get_device_name() if HAS_GPU else "CPU",
            "ms": statistics.median(times),
            "ms_range": [min(times), max(times)],
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if HAS_GPU else 0.0,
            "kernels": {x.key: x.device_time_total / 1e3 / PROFILED_STEPS for x in self.profiler.key_averages()},
        }
        (FOLDER / "result.json").write_text(json.dumps(result))


def _wait_for_gpu() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()


def _wait_for_turn() -> None:
    _wait_for_gpu()
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    (FOLDER / "ready").touch()
    while not (FOLDER / "go").exists():
        time.sleep(0.1)
