"""Detects this machine's GPU, and turns --arch and --emulate into a target."""

import functools
from dataclasses import dataclass

import torch

from fp8cli.errors import Fp8Error
from fp8cli.hardware.archs import CARDS, Arch, Card, arch_named, card_of_device, look_up

EMULATED_BY_DEFAULT = "sm90"


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: Arch
    device_type: str = "cuda"
    memory_gib: float | None = None


@dataclass(frozen=True)
class Target:
    """The arch and card that a plan is for, and whether this machine emulates them."""

    arch: Arch
    card: Card
    gpu: Gpu | None  # this machine's GPU, which may be of another arch
    emulated: bool

    @property
    def device(self) -> torch.device:
        return torch.device(self.gpu.device_type if self.gpu else "cpu")


@functools.cache
def gpu_at(device: torch.device) -> Gpu:
    if device.type == "xpu":
        return Gpu(torch.xpu.get_device_name(device), arch_named("xpu"), "xpu")
    properties = torch.cuda.get_device_properties(device)
    # Check for ROCm first: it reports a capability too, and gfx1100's 11.0 would pass for a new NVIDIA card.
    name = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm{properties.major}{properties.minor}"
    return Gpu(properties.name, arch_named(name), memory_gib=properties.total_memory / 2**30)


def detect_gpu() -> Gpu | None:
    """Return the current GPU, or None. Apple's GPU has no scaled-mm, so a Mac counts as a CPU."""
    if torch.cuda.is_available():
        return gpu_at(torch.device("cuda", torch.cuda.current_device()))
    if torch.xpu.is_available():
        return gpu_at(torch.device("xpu", torch.xpu.current_device()))
    return None


def count_gpus() -> int:
    """Count the visible GPUs without initializing any."""
    return torch.cuda.device_count() or torch.xpu.device_count()


def target_here(arch: str, emulated: bool) -> Target:
    """Return the target for applying a plan of `arch` on this machine."""
    return Target(arch_named(arch), CARDS[arch_named(arch).card], detect_gpu(), emulated)


def resolve_target(name: str, *, emulate: bool = False, float8: bool = True, runs_here: bool = True) -> Target:
    """Return the target for --arch `name`. `float8` is off for the bf16 recipe, `runs_here` if a plan is only shown."""
    gpu = detect_gpu()
    if name != "auto":
        arch, card = look_up(name)
    elif gpu is None or (emulate and gpu.arch.dtypes is None):
        arch, card = look_up(EMULATED_BY_DEFAULT)
    else:
        arch, card = gpu.arch, card_of_device(gpu.arch, gpu.name)

    if float8 and arch.dtypes is None:
        which = f"This GPU ({gpu.name}, {arch.name})" if gpu and name == "auto" else f"{name} ({arch.name})"
        raise Fp8Error(
            f"{which} has no float8 matmul that fp8 knows of. Use --recipe bf16 to train without float8, "
            "--arch h100 --emulate to try its numerics (slowly), or a GPU that has it: sm89, gfx942 or newer."
        )
    is_other_arch = gpu is not None and gpu.arch != arch
    if gpu and is_other_arch and runs_here and not emulate:
        raise Fp8Error(
            f"The plan is for {arch.name}, but this GPU is {gpu.name} ({gpu.arch.name}). "
            f"Use --arch auto, or add --emulate to try {arch.name}'s numerics (slowly)."
        )
    if gpu and name == gpu.arch.name:
        card = card_of_device(arch, gpu.name)
    return Target(arch, card, gpu, emulated=gpu is None or is_other_arch or emulate)


def host_memory() -> int:
    """Return this machine's memory, in bytes."""
    import psutil

    return psutil.virtual_memory().total
