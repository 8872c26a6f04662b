"""Tests the tables of archs and cards, GPU detection, and how --arch and --emulate give a target."""

from types import SimpleNamespace

import pytest
import torch

from fp8cli import Fp8Error
from fp8cli.hardware.archs import ARCHS, CARDS, FNUZ, OCP, look_up
from fp8cli.hardware.target import gpu_at, resolve_target


@pytest.mark.parametrize(
    ("name", "arch", "dtypes"),
    [
        ("A100", "sm80", None),
        ("rtx3090", "sm86", None),
        ("RTX 4090", "sm89", OCP),
        ("gh200", "sm90", OCP),
        ("b200", "sm100", OCP),
        ("b300", "sm103", OCP),
        ("sm_120", "sm120", OCP),
        ("gb10", "sm121", OCP),
        ("mi250x", "gfx90a", None),
        ("gfx1100", "gfx1100", None),
        ("mi300x", "gfx942", FNUZ),
        ("mi355x", "gfx950", OCP),
        ("r9700", "gfx1201", OCP),
        ("arc-b580", "xpu", OCP),
        ("mps", "mps", None),
    ],
)
def test_look_up_accepts_card_and_arch_names(name, arch, dtypes):
    found, _ = look_up(name)
    assert (found.name, found.dtypes) == (arch, dtypes)


def test_cards_and_archs_agree_on_float8_support():
    for card in CARDS.values():
        assert (card.float8_tflops is None) == (ARCHS[card.arch].dtypes is None)
    for arch in ARCHS.values():
        assert ARCHS[CARDS[arch.card].arch].dtypes == arch.dtypes


@pytest.mark.parametrize(
    ("hip", "properties", "arch"),
    [
        (None, {"major": 9, "minor": 0}, "sm90"),
        (None, {"major": 12, "minor": 0}, "sm120"),
        ("7.0", {"major": 9, "minor": 4, "gcnArchName": "gfx942:sramecc+:xnack-"}, "gfx942"),
        ("7.0", {"major": 11, "minor": 0, "gcnArchName": "gfx1100"}, "gfx1100"),  # not NVIDIA's sm110
    ],
)
def test_gpu_at_reads_the_arch_from_cuda_or_rocm(monkeypatch, hip, properties, arch):
    monkeypatch.setattr(torch.version, "hip", hip)
    device = SimpleNamespace(name="GPU", total_memory=24 * 2**30, **properties)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: device)
    gpu = gpu_at.__wrapped__(torch.device("cuda", 0))
    assert (gpu.arch.name, gpu.memory_gib) == (arch, 24)


@pytest.mark.parametrize(
    ("device_name", "card"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA H100 PCIe", "h100-pcie"), ("NVIDIA H200", "h200")],
)
def test_auto_finds_the_card(pretend_gpu, device_name, card):
    pretend_gpu(device_name, "sm90")
    target = resolve_target("auto")
    assert (target.card.name, target.emulated) == (card, False)


def test_a_cpu_emulates_sm90():
    target = resolve_target("auto")
    assert (target.arch.name, target.emulated, target.device.type) == ("sm90", True, "cpu")


def test_a_gpu_without_float8_names_the_choices(pretend_gpu):
    pretend_gpu("NVIDIA A100", "sm80")
    with pytest.raises(Fp8Error, match=r"A100.*no float8.*--recipe bf16.*--emulate"):
        resolve_target("auto")
    assert not resolve_target("auto", float8=False).emulated
    emulating = resolve_target("auto", emulate=True)
    assert (emulating.arch.name, emulating.emulated) == ("sm90", True)


def test_an_arch_other_than_the_gpus_needs_emulate(pretend_gpu):
    pretend_gpu("NVIDIA H200", "sm90")
    with pytest.raises(Fp8Error, match=r"gfx942.*H200.*--emulate"):
        resolve_target("mi300x")
    assert resolve_target("mi300x", emulate=True).emulated
    assert resolve_target("mi300x", runs_here=False).emulated
    assert not resolve_target("h100").emulated
