"""Combinations that are known to fail, each with its fix. Imports no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version


class Problem(NamedTuple):
    problem: str
    fix: str


@dataclass(frozen=True)
class Machine:
    versions: Mapping[str, str]  # of what is installed, with `cuda` or `rocm` for the build of torch
    system: str
    arch: str | None = None  # the GPU's
    has_float8: bool = False
    driver: str | None = None  # NVIDIA's, whether or not torch can use it
    hides_gpus: bool = False

    def has(self, name: str, versions: str = "") -> bool:
        if name not in self.versions:
            return False
        try:
            release = Version(self.versions[name].partition("-")[0]).base_version
        except InvalidVersion:
            return not versions
        return SpecifierSet(versions).contains(release)


def known_problems(machine: Machine) -> list[Problem]:
    return [*_requirements(machine), *_frameworks(machine), *_gpu(machine)]


def _requirements(machine: Machine) -> Iterator[Problem]:
    """Yield our requirements that are no longer met. pip lets a later install replace them."""
    try:
        needed = [Requirement(line) for line in metadata.requires("fp8cli") or ()]
    except metadata.PackageNotFoundError:
        yield Problem("fp8cli is not installed, so its plugins cannot be found.", "Install it with pip.")
        return
    for need in needed:
        is_optional = need.marker is not None
        if is_optional and need.name != "peft":
            continue
        if need.specifier and machine.has(need.name) and not machine.has(need.name, str(need.specifier)):
            found = f"{need.name} {machine.versions[need.name]}"
            yield Problem(f"{found} is too old for fp8.", f"pip install '{need.name}{need.specifier}'")


def _frameworks(machine: Machine) -> Iterator[Problem]:
    torchao = f"torchao {machine.versions['torchao']}" if machine.has("torchao") else "no torchao"
    if machine.has("torchtune", "==0.0.0"):  # what its main branch calls itself
        if not machine.has("torchao", ">=0.18"):
            yield Problem(f"torchtune's main branch cannot be imported with {torchao}.", "pip install 'torchao>=0.18'")
        if not machine.has("torchvision"):
            yield Problem("torchtune's main branch cannot be imported without torchvision.", "pip install torchvision")
    elif machine.has("torchtune", "<=0.6.1") and not machine.has("torchao", "<0.16"):
        torchtune = f"torchtune {machine.versions['torchtune']}"
        yield Problem(f"{torchtune} cannot be imported with {torchao}.", "pip install torchao==0.15.0")
    if machine.has("peft", ">=0.21,<0.22") and machine.has("torchao", "<0.16"):
        peft = f"peft {machine.versions['peft']}"
        yield Problem(f"{peft} refuses to add adapters beside {torchao}.", "pip install 'peft>=0.22'")


def _gpu(machine: Machine) -> Iterator[Problem]:
    arch, newer_build = machine.arch, "Install a build of torch for {} or later, from pytorch.org."
    if arch is None:
        if machine.driver and machine.has("torch") and not machine.hides_gpus:
            if machine.has("cuda"):
                problem = f"torch, built for CUDA {machine.versions['cuda']}, finds no GPU on driver {machine.driver}."
                yield Problem(problem, "Update the driver, or install a build of torch for an older CUDA.")
            else:
                problem = "This machine has an NVIDIA GPU, but torch is a CPU build, so float8 is only emulated."
                yield Problem(problem, newer_build.format("CUDA 12.9"))
        return
    if not machine.has_float8:
        yield Problem(f"{arch} has no float8 matmul.", "Use --recipe bf16, or a GPU from sm89 or gfx942 on.")
        return
    if not machine.has("triton"):
        yield Problem(
            "Triton is missing, so nothing compiles and float8 is slower than bf16.",
            "Reinstall torch, which brings it on Linux.",
        )
    if arch == "sm90" and machine.has("cuda", "<12.9"):
        yield Problem("Before CUDA 12.9, blockwise does not run and rowwise is slow.", newer_build.format("CUDA 12.9"))
    if arch == "sm89" and machine.has("torch", "<2.12"):
        problem = "On sm89 before torch 2.12, the rowwise matmul ignores the current stream, and has hung."
        yield Problem(problem, "pip install 'torch>=2.12', or use --recipe tensorwise.")
    if machine.system == "Windows" and arch not in ("sm90", "xpu"):
        yield Problem("On Windows, torch is built without the rowwise matmul.", "Use WSL, or --recipe tensorwise.")
    if arch != "gfx942" and machine.has("rocm", "<6.5"):
        yield Problem(f"Before ROCm 6.5, torch refuses the float8 types of {arch}.", newer_build.format("ROCm 7.0"))
    elif arch == "gfx950" and machine.has("rocm", "<7"):
        yield Problem("Before ROCm 7.0, mxfp8 does not run.", newer_build.format("ROCm 7.0"))
