import json
import os
import subprocess

import pytest

from fp8cli.doctor.problems import Machine, known_problems
from fp8cli.float8 import scaled_mm
from fp8cli.plans.recipes import RECIPES
from tests.launching import FP8

SOUND = {"torch": "2.13.0+cu130", "cuda": "13.0", "triton": "3.7.1"}


def statuses(fp8, *flags):
    report = json.loads(fp8("doctor", "--json", *flags).stdout)
    return report, {row["recipe"]: row["status"] for row in report["recipes"]}


def test_a_cpu_says_that_its_probes_are_emulated_and_shows_nothing_private(fp8, tmp_path):
    text = fp8("doctor").stdout
    assert "on sm90, emulated; auto takes rowwise-forward" in text and "\n          torch 2." in text
    assert text.isascii() and "/" not in text
    report, found = statuses(fp8, "--arch", "mi355x")
    assert found == dict.fromkeys(RECIPES, "passes") | {"blockwise": "absent"}
    assert (report["schema"], report["arch"], report["auto"], report["gpus"]) == (1, "gfx950", "tensorwise", [])
    assert (report["grouped"]["status"], statuses(fp8, "--arch", "l4")[0]["grouped"]["status"]) == ("passes", "absent")


def test_a_failing_probe_is_shown_with_its_cause(fp8, pretend_gpu, monkeypatch):
    pretend_gpu("Card X", "sm90")
    monkeypatch.setattr(scaled_mm, "emulated_block_scaled_mm", None)
    assert "blockwise         fails: 'NoneType' object is not callable" in fp8("doctor").stdout


def test_a_gpu_without_float8_is_a_problem_and_no_error(fp8, pretend_gpu):
    pretend_gpu("NVIDIA A100", "sm80")
    report, found = statuses(fp8)
    assert set(found.values()) == {"absent"} and report["auto"] == "bf16"
    assert "sm80 has no float8" in report["problems"][0]["problem"]


def test_it_reports_on_an_environment_that_is_broken(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    for name, version in (("torchtune", "0.6.1"), ("torchao", "0.18.0"), ("transformers", "4.57.1")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    text = subprocess.check_output(
        [*FP8, "doctor"], env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True, timeout=120
    )
    assert "cannot be imported (OSError: libcudnn.so.9" in text
    assert "torchtune 0.6.1 cannot be imported with torchao 0.18.0.\n    Fix   pip install torchao==0.15.0" in text
    assert "transformers 4.57.1 is too old for fp8.\n    Fix   pip install 'transformers>=5.17'" in text


@pytest.mark.parametrize(
    ("arch", "versions", "fixes"),
    [
        ("sm90", {"torchtune": "0.6.1", "torchao": "0.15.0+cu130", "peft": "0.22.0"}, []),
        ("sm90", {"torchtune": "0.6.1", "torchao": "0.16.0.dev20260101"}, ["torchao==0.15.0"]),
        ("sm90", {"torchtune": "0.0.0", "torchao": "0.15.0"}, ["torchao>=0.18", "torchvision"]),
        ("sm90", {"peft": "0.21.0", "torchao": "0.15.0"}, ["peft>=0.22"]),
        ("sm90", {"cuda": "12.8"}, ["CUDA 12.9"]),
        ("sm90", {"triton": None, "torchao": "not a version"}, ["Reinstall torch"]),
        ("sm89", {"torch": "2.11.0"}, ["torch>=2.12"]),
        ("gfx942", {"cuda": None, "rocm": "6.4.43482-0f2d60242"}, []),
        ("gfx1201", {"cuda": None, "rocm": "6.4.43482-0f2d60242"}, ["ROCm 7.0"]),
        ("gfx950", {"cuda": None, "rocm": "7.0.51831"}, []),
        (None, {}, ["Update the driver"]),
        (None, {"cuda": None}, ["CUDA 12.9"]),
    ],
)
def test_known_combinations(arch, versions, fixes):
    installed = {name: version for name, version in (SOUND | versions).items() if version}
    problems = known_problems(Machine(installed, "Linux", arch, has_float8=True, driver="550.54"))
    assert len(problems) == len(fixes) and all(fix in found.fix for fix, found in zip(fixes, problems, strict=True))


@pytest.mark.gpu
def test_every_recipe_of_this_gpu_passes(fp8):
    report, found = statuses(fp8)
    assert report["gpus"] and not report["emulated"] and set(found.values()) <= {"passes", "absent"}
    assert found["tensorwise"] == found["rowwise"] == "passes"
