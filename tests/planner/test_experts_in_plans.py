import pytest
import torch
import yaml
from torch.nn.utils import parametrize

import fp8cli
from fp8cli.hardware.archs import ARCHS
from tests.support import float8_names, meta_model, small_moe

QWEN3_30B = {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4, "head_dim": 128}


def experts_of(plan):
    return next(layer for layer in plan.layers if layer.kind == "experts")


def test_experts_count_in_coverage_by_their_active_flops():
    model = meta_model("qwen3_moe", **QWEN3_30B)
    attention, router, experts = 48 * 2048 * (2 * 4096 + 2 * 512), 48 * 2048 * 128, 48 * 8 * 3 * 2048 * 768
    head = 2048 * 151936
    total = attention + router + experts + head
    assert fp8cli.plan(model).coverage == pytest.approx((attention + experts + head * 2 / 3) / total, abs=1e-4)
    assert fp8cli.plan(model, include=["*.experts"]).coverage == pytest.approx(experts / total, abs=1e-4)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_nearly_all_of_a_real_models_blocks_convert(model_type):
    """These defaults have the released models' widths. The head is in the total, and stays in bf16 here."""
    model = meta_model(model_type, num_hidden_layers=8, vocab_size=16, pad_token_id=0, bos_token_id=0, eos_token_id=0)
    plan = fp8cli.plan(model, arch="h100", layers="all", head="bf16")
    assert plan.coverage > 0.98
    assert [gemm.scaling for gemm in experts_of(plan).products] == ["rowwise", "rowwise", "tensorwise"]
    assert experts_of(plan).reason.endswith("; fused")


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss", "jamba", "granitemoe", "jetmoe"]
)
def test_routers_stay_in_bf16_and_experts_are_listed(model_type):
    model = meta_model(model_type, num_hidden_layers=4)
    layers = fp8cli.plan(model).layers
    assert any(layer.kind == "experts" for layer in layers)
    routers = [layer for layer in layers if layer.name.endswith((".gate", ".router", ".router.layer"))]
    assert routers and all(layer.action == "skip" and "router" in layer.reason for layer in routers)


@pytest.mark.parametrize(
    ("arch", "scaling", "is_grouped"),
    [("sm89", "rowwise", False), ("sm100", "mxfp8", True), ("sm120", "rowwise", False), ("gfx942", "rowwise", True)],
)
def test_experts_are_scaled_as_the_archs_grouped_gemm_needs(arch, scaling, is_grouped):
    experts = experts_of(fp8cli.plan(small_moe(), arch=arch, recipe="tensorwise", layers="all"))
    assert f"every matmul is {scaling}" in experts.reason
    assert ("one matmul for each expert" not in experts.reason) == is_grouped


@pytest.mark.parametrize("arch", [name for name, arch in ARCHS.items() if arch.dtypes])
def test_a_plan_promises_a_grouped_gemm_only_where_every_build_of_torch_has_one(arch):
    reason = experts_of(fp8cli.plan(small_moe(num_hidden_layers=1), arch=arch, layers="all")).reason
    depends_on_build = arch in ("sm100", "sm103", "gfx942", "gfx950")
    assert ("grouped only if torch is built with MSLK" in reason) == (depends_on_build and arch != "gfx950")
    assert ("one matmul for each expert, unless torch has MSLK and a grouped GEMM for OCP" in reason) == (
        arch == "gfx950"
    )
    assert (f"as {arch} cannot group them" in reason) == (not depends_on_build and arch != "sm90")


def test_the_plan_names_the_other_gemms_that_are_not_grouped():
    many = meta_model("mixtral", num_hidden_layers=1, num_local_experts=1024)
    assert (
        "a grouped GEMM takes at most 1023"
        in experts_of(fp8cli.plan(many, arch="sm90", layers="all", fuse=False)).reason
    )
    for arch in ("sm90", "gfx950"):
        plan = fp8cli.plan(small_moe(), arch=arch, recipe="rowwise-hp-wgrad", layers="all")
        assert ("bf16 GEMMs one expert at a time" in experts_of(plan).reason) == (arch == "gfx950")


def test_a_saved_plan_for_gfx950_opens_and_gets_todays_reason(tmp_path):
    model, path = small_moe(), tmp_path / "plan.yaml"
    fresh = fp8cli.plan(model, arch="gfx950", layers="all")
    content = fresh.to_dict()
    for layer in content["layers"]:
        layer["reason"] = layer["reason"].partition("; one matmul for each expert, unless")[0]
    assert content != fresh.to_dict()
    path.write_text(yaml.safe_dump(content))
    assert fp8cli.convert(model, path).layers == fresh.layers


def test_auto_takes_experts_that_get_enough_tokens():
    model = meta_model("mixtral", num_hidden_layers=2)
    assert experts_of(fp8cli.plan(model, arch="h100", tokens=16384)).action == "convert"
    assert "slower in float8: predicted" in experts_of(fp8cli.plan(model, arch="h100", tokens=256)).reason


def test_the_inner_size_must_fit_too():
    model = small_moe(intermediate_size=24)
    assert "inner size 24 is not a multiple of 16; padded to 32" in experts_of(fp8cli.plan(model)).reason
    assert experts_of(fp8cli.plan(model, misfit="skip")).action == "skip"


def test_experts_that_cannot_convert_say_why():
    def reason(model):
        fp8cli.convert(model)
        assert not any(name.endswith(("experts", "experts.base_layer")) for name in float8_names(model))
        return experts_of(fp8cli.plan(model)).reason

    def changed(change):
        model = small_moe(num_hidden_layers=1)
        change(model.model.layers[0].mlp.experts)
        return model

    def subclassed(experts):
        experts.__class__ = type("OwnExperts", (type(experts),), {"forward": lambda self, x, *_: x * self.down_proj})

    parametrized = changed(lambda x: parametrize.register_parametrization(x, "down_proj", torch.nn.Identity()))
    assert "an adapter is added into its weights" in reason(parametrized)
    assert "OwnExperts does not use transformers' registry" in reason(changed(subclassed))
    assert "does not know (has_wings)" in reason(changed(lambda x: setattr(x, "has_wings", True)))
    assert "split over GPUs" in reason(changed(lambda x: setattr(x, "_is_expert_parallel", True)))
    assert "forward has been replaced" in reason(changed(lambda x: setattr(x, "forward", x.forward)))


def test_a_saved_plan_keeps_experts_as_it_has_them(tmp_path):
    model, path = small_moe(), tmp_path / "plan.yaml"

    def edited(**changes):
        content = fp8cli.plan(model).to_dict()
        next(layer for layer in content["layers"] if layer["kind"] == "experts").update(changes)
        path.write_text(yaml.safe_dump(content))
        return fp8cli.convert(model, path)

    edited(action="skip", reason="stacked expert weights have no float8 path yet", products=None)  # an older release's
    assert [name for name in float8_names(model) if "experts" in name] == ["model.layers.1.mlp.experts"]
    assert experts_of(edited(products=None)).products == experts_of(fp8cli.plan(model)).products
    with pytest.raises(fp8cli.Fp8Error, match="must be alike: rowwise, with both dtypes float8_e4m3fn"):
        edited(products={"forward": {"scaling": "tensorwise", "dtypes": ["float8_e4m3fn"] * 2}})
