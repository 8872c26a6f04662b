"""Which recipe runs: by the table, and by the probe. The faults are put into the GEMMs that the probe calls."""

import copy
from typing import get_args, get_type_hints

import pytest
import torch
from torch import nn

import fp8cli
from fp8cli import Fp8Error
from fp8cli.float8 import scaled_mm
from fp8cli.float8.observers import observe_float8
from fp8cli.hardware import target
from fp8cli.hardware.archs import arch_named
from fp8cli.planner.planner import make_plan, resolve_request
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.recipes import RECIPES
from tests.support import LLAMA_8B, ScaledMmCalls, meta_model, small_model

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def scalings(layer):
    return [gemm and gemm.scaling for gemm in layer.products]


@pytest.fixture
def faulty_gpu(pretend_gpu, monkeypatch):
    """A GPU whose tensorwise or rowwise GEMM raises where `refuses(a, scale_a)` holds."""

    def pretend(refuses, arch="sm90"):
        def gemm(a, b, scale_a, *rest, original=scaled_mm.emulated_scaled_mm):
            if refuses(a, scale_a):
                raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
            return original(a, b, scale_a, *rest)

        pretend_gpu("Card X", arch)
        monkeypatch.setattr(scaled_mm, "emulated_scaled_mm", gemm)

    return pretend


def test_the_option_takes_every_recipe():
    assert get_args(get_type_hints(PlanOptions)["recipe"]) == ("auto", *RECIPES, "bf16")


@pytest.mark.parametrize(
    ("recipe", "layer", "head", "gradient"),
    [
        ("auto", ["rowwise", "tensorwise", "tensorwise"], ["tensorwise"] * 3, E5M2),
        ("rowwise", ["rowwise"] * 3, ["rowwise", "tensorwise", "tensorwise"], E4M3),
        ("rowwise-hp-wgrad", ["rowwise", "rowwise", None], ["rowwise", "tensorwise", None], E4M3),
        ("blockwise", ["blockwise"] * 3, ["blockwise", "tensorwise", "tensorwise"], E4M3),
        ("delayed", ["delayed"] * 3, ["delayed", "tensorwise", "tensorwise"], E5M2),
    ],
)
def test_a_recipe_is_a_preset_that_survives_saving(tmp_path, recipe, layer, head, gradient):
    plan = fp8cli.plan(small_model(), recipe=recipe, head="fp8")
    assert (scalings(plan.layers[0]), scalings(plan.layers[-1]), plan.dtypes["gradient"]) == (layer, head, gradient)
    plan.save(tmp_path / "plan.yaml")
    assert fp8cli.convert(small_model(), tmp_path / "plan.yaml") == plan


@pytest.mark.parametrize(
    ("arch", "recipe", "last"),
    [("h100", "mxfp8", "blockwise"), ("b200", "blockwise", "mxfp8"), ("mi300x", "mxfp8", "rowwise-hp-wgrad")],
)
def test_an_arch_refuses_a_recipe_that_it_lacks_and_names_its_own(arch, recipe, last):
    with pytest.raises(fp8cli.Fp8Error, match=rf"cannot run the {recipe} recipe. It can run: tensorwise, .*{last}\.$"):
        fp8cli.plan(small_model(), arch=arch, recipe=recipe)


@pytest.mark.parametrize(
    ("arch", "recipe", "reason"),
    [
        ("h100", "blockwise", "in_features 576 and out_features 1552 are not multiples of 128; padded to 640 and 1664"),
        ("b200", "mxfp8", "out_features 1552 is not a multiple of 32; padded to 1568"),
        ("mi355x", "mxfp8", "in_features 576 and out_features 1552 are not multiples of 128; padded to 640 and 1664"),
        ("mi355x", "rowwise", "fits"),
    ],
)
def test_what_fits_depends_on_the_recipe(arch, recipe, reason):
    def planned(misfit):
        return fp8cli.plan(nn.Linear(576, 1552), arch=arch, recipe=recipe, layers="all", misfit=misfit).layers[0]

    assert planned("pad").reason == reason
    assert planned("skip").fits == (planned("skip").action == "convert") == (reason == "fits")


@pytest.mark.slow
def test_finer_backward_gemms_are_predicted_slower():
    model, names = meta_model(**LLAMA_8B), ("rowwise-forward", "rowwise", "blockwise", "rowwise-hp-wgrad", "bf16")
    speeds = [fp8cli.plan(model, arch="h100", recipe=name).predicted_speedup for name in names]
    assert speeds == sorted(set(speeds), reverse=True)


def test_a_named_recipe_that_fails_is_an_error_and_auto_falls_back(faulty_gpu, caplog):
    faulty_gpu(lambda _, scale: scale.numel() > 1)
    message = r"rowwise recipe fails on Card X: CUBLAS_STATUS_NOT_SUPPORTED.*\(tensorwise, delayed, blockwise, bf16\)"
    with pytest.raises(fp8cli.Fp8Error, match=message):
        fp8cli.convert(small_model(), recipe="rowwise", layers="all")
    assert fp8cli.convert(small_model(), layers="all").recipe == "tensorwise"
    assert "rowwise-forward recipe fails on Card X" in caplog.text and "Using tensorwise instead" in caplog.text


def test_where_e5m2_fails_not_even_the_head_uses_it(faulty_gpu):
    faulty_gpu(lambda a, _: a.dtype == torch.float8_e5m2fnuz, "gfx942")
    model = small_model()
    assert fp8cli.convert(model, layers="all").recipe == "rowwise"
    ids = torch.arange(9)[None]
    model(ids, labels=ids).loss.backward()
    assert model.lm_head.weight.grad.any()


def test_where_nothing_passes_auto_says_so_and_stays_in_bf16(faulty_gpu, caplog):
    faulty_gpu(lambda *_: True, "sm89")
    plan = fp8cli.convert(small_model())
    assert (plan.recipe, plan.float8_layers) == ("bf16", ()) and "every layer stays in bf16" in caplog.text
    with pytest.raises(fp8cli.Fp8Error, match="So do the others"):
        fp8cli.convert(small_model(), layers="all")


def test_wrong_numbers_with_no_error_fail_too(pretend_gpu, monkeypatch):
    """As the older scaled-mm does: 128x128 scales read with a stride that is not padded to four."""

    def misread(arch, *, original=scaled_mm.emulated_block_scaled_mm, **arguments):
        scale, blocks = arguments["scale_b"].t(), arguments["mat_b"].shape[0] // 128
        if arguments["scale_recipe_b"] != arguments["scale_recipe_a"]:
            arguments["scale_b"] = scale.clone().copy_(scale.as_strided(scale.shape, (blocks, 1))).t()
        return original(arch, **arguments)

    pretend_gpu("Card X", "sm90")
    monkeypatch.setattr(scaled_mm, "emulated_block_scaled_mm", misread)
    with pytest.raises(fp8cli.Fp8Error, match=r"blockwise recipe fails on Card X: its \w+ matmul gives wrong numbers"):
        fp8cli.plan(small_model(), recipe="blockwise")


def test_a_saved_plan_is_probed_too(faulty_gpu, pretend_gpu, caplog):
    pretend_gpu("Card X", "sm90")
    named, auto = (fp8cli.plan(small_model(), recipe=recipe, layers="all") for recipe in ("rowwise", "auto"))
    faulty_gpu(lambda _, scale: scale.numel() > 1)
    with pytest.raises(fp8cli.Fp8Error, match=r"the matmuls of model\.layers.* fail on Card X"):
        fp8cli.convert(small_model(), named)
    assert fp8cli.convert(small_model(), auto).recipe == "tensorwise" and "Planning afresh" in caplog.text
    with pytest.raises(Fp8Error, match=r"the matmuls of \S+ fail on"):
        make_plan(small_model(), resolve_request({"plan": auto}, "train", is_resumed=True))


def test_a_gpu_newer_than_the_table_is_tried(pretend_gpu):
    pretend_gpu("Card X", "sm150")
    model = small_model()
    plan = fp8cli.convert(model, layers="all")
    assert (plan.arch, plan.recipe) == ("sm150", "tensorwise") and fp8cli.convert(copy.deepcopy(model), plan) == plan


def test_a_device_that_runs_nothing_is_no_verdict_on_float8(monkeypatch, caplog):
    monkeypatch.setattr(target, "detect_gpu", lambda: target.Gpu("Card X", arch_named("sm90"), "xpu"))
    assert fp8cli.plan(small_model(), layers="all").recipe == "rowwise-forward"
    assert "could not be tried on this GPU" in caplog.text


def test_the_probe_leaves_no_trace_in_its_callers_world(pretend_gpu):
    pretend_gpu("Card X", "sm90")
    model, state = small_model(), torch.get_rng_state()
    with observe_float8() as seen, ScaledMmCalls() as spy, torch.inference_mode(), torch.device("meta"):
        assert fp8cli.plan(model, recipe="delayed").recipe == "delayed"
    assert not seen and not spy.calls and torch.equal(torch.get_rng_state(), state)
