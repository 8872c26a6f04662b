"""Examines this machine, and gets as far as it can if torch or transformers is broken."""

import contextlib
import os
import platform
import re
import subprocess
from typing import TYPE_CHECKING, Any

from fp8cli import __version__
from fp8cli.doctor.problems import Machine, Problem, known_problems
from fp8cli.errors import first_line
from fp8cli.patching.discovery import version_of
from fp8cli.plans.recipes import RECIPES, auto_order, make_recipe, recipes_of

if TYPE_CHECKING:
    from fp8cli.hardware.target import Target

SCHEMA = 1
PACKAGES = (
    *("torch", "triton", "transformers", "accelerate", "huggingface_hub", "safetensors", "peft", "datasets"),
    *("torchao", "torchtune", "torchtitan", "torchvision", "trl", "lightning"),
)


def examine(arch: str, emulate: bool) -> dict[str, Any]:
    versions = {"fp8cli": __version__, "python": platform.python_version()}
    versions |= {name: version for name in PACKAGES if (version := version_of(name))}
    report: dict[str, Any] = {
        "schema": SCHEMA,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "versions": versions,
        "driver": _nvidia_driver(),
        "gpus": [],
        "arch": None,
        "emulated": None,
        "recipes": [],
        "auto": None,
        "grouped": None,
    }
    problems, gpu = [], None
    try:
        import fp8cli.float8.probe  # noqa: F401
    except Exception as error:
        cause = f"torch or transformers cannot be imported ({type(error).__name__}: {first_line(error)})."
        problems.append(Problem(cause, "Fix any other problem here, or install fp8cli into a new environment."))
    else:
        import torch

        from fp8cli.hardware.target import resolve_target

        target = resolve_target(arch, emulate=emulate, float8=False, runs_here=False)
        versions |= {name: x for name, x in (("cuda", torch.version.cuda), ("rocm", torch.version.hip)) if x}
        report |= _describe(target)
        gpu = target.gpu
    arch_name, has_float8 = (gpu.arch.name, bool(gpu.arch.dtypes)) if gpu else (None, False)
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    machine = Machine(versions, platform.system(), arch_name, has_float8, report["driver"], hides_gpus)
    return report | {"problems": [problem._asdict() for problem in (*problems, *known_problems(machine))]}


def _describe(target: "Target") -> dict[str, Any]:
    import torch

    from fp8cli.float8.probe import Probe, probe, probe_experts
    from fp8cli.hardware.target import gpu_at

    gpus = []
    if target.gpu and target.gpu.device_type != "cpu":
        devices = torch.get_device_module(target.gpu.device_type)
        for index in range(devices.device_count()):
            gpu = gpu_at(torch.device(target.gpu.device_type, index))
            memory = devices.get_device_properties(index).total_memory
            gpus.append({"name": gpu.name, "arch": gpu.arch.name, "memory_gib": round(memory / 2**30)})
    absent = Probe("absent", f"{target.arch.name} does not have it")
    probes = {
        name: probe(make_recipe(name, target.arch).layer, target) if name in recipes_of(target.arch) else absent
        for name in RECIPES
    }
    experts = make_recipe("rowwise", target.arch).experts
    grouped = probe_experts(experts, target, is_grouped=True) if target.arch.grouped_scaling else absent
    return {
        "gpus": gpus,
        "grouped": grouped._asdict(),
        "arch": target.arch.name,
        "emulated": target.emulated,
        "recipes": [{"recipe": name, **result._asdict()} for name, result in probes.items()],
        "auto": next((name for name in auto_order(target.arch) if probes[name].status != "fails"), "bf16"),
    }


def _nvidia_driver() -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
        return match[0] if (match := re.match(r"[\d.]+", answer)) else None
    return None
