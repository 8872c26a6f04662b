import json

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM

import fp8cli
from tests.support import LLAMA_8B, meta_model, small_model


def by_name(plan):
    return {layer["name"]: layer for layer in plan.to_dict()["layers"]}


def linear(*sizes):
    return nn.Sequential(nn.Linear(*sizes, device="meta"))


def test_the_json_of_a_padded_layer():
    plan = json.loads(json.dumps(fp8cli.plan(linear(712, 896), arch="mi300x", layers="all").to_dict()))
    e4m3, e5m2 = "float8_e4m3fnuz", "float8_e5m2fnuz"
    assert {key: plan[key] for key in ("schema", "arch", "recipe", "dtypes", "coverage")} == {
        "schema": 1,
        "arch": "gfx942",
        "recipe": "tensorwise",
        "dtypes": {"forward": e4m3, "gradient": e5m2},
        "coverage": 1.0,
    }
    assert plan["layers"] == [
        {
            "name": "0",
            "kind": "linear",
            "in_features": 712,
            "out_features": 896,
            "fits": False,
            "action": "pad",
            "reason": "in_features 712 is not a multiple of 16; padded to 720",
            "products": {
                "forward": {"scaling": "tensorwise", "dtypes": [e4m3, e4m3]},
                "grad_input": {"scaling": "tensorwise", "dtypes": [e5m2, e4m3]},
                "grad_weight": {"scaling": "tensorwise", "dtypes": [e5m2, e4m3]},
            },
        }
    ]


def test_misfits():
    model = linear(32, 24)
    with pytest.raises(fp8cli.Fp8Error, match=r"out_features 24 is not a multiple of 16.*--misfit pad"):
        fp8cli.plan(model, misfit="error")
    assert [fp8cli.plan(model, misfit=misfit).layers[0].action for misfit in ("auto", "pad", "skip")] == [
        "pad",
        "pad",
        "skip",
    ]


def test_auto_pads_only_where_it_still_pays():
    def action(size, **options):
        model = nn.Sequential(*linear(size, size), *linear(8192, 8192))
        return fp8cli.plan(model, arch="h100", tokens=65536, **options).layers[0].action

    smallest = next(size for size in range(256, 8192, 16) if action(size) == "convert")
    assert (action(smallest + 15), action(smallest + 15, misfit="pad"), action(8190)) == ("skip", "pad", "pad")


def test_all_48_conv1d_layers_of_gpt2_convert():
    layers = fp8cli.plan(meta_model("gpt2")).layers
    assert [(layer.kind, layer.action) for layer in layers] == [("conv1d", "convert")] * 48 + [("head", "pad")]
    assert (layers[0].in_features, layers[0].out_features) == (768, 2304)


@pytest.mark.parametrize(("head", "in_float8"), [("auto", 2), ("backward", 2), ("fp8", 3), ("bf16", 0)])
def test_the_head_and_its_share_of_coverage(head, in_float8):
    plan = fp8cli.plan(meta_model(**LLAMA_8B), arch="h100", head=head)
    assert [bool(p) for p in by_name(plan)["lm_head"]["products"].values()] == [in_float8 > 2, *[in_float8 > 0] * 2]
    blocks, head_weights = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 4096 * 128256
    expected = (blocks + head_weights * in_float8 / 3) / (blocks + head_weights)
    assert plan.coverage == pytest.approx(expected, abs=1e-4)


def test_without_a_head_the_option_does_nothing():
    assert fp8cli.plan(linear(32, 32), head="bf16").layers == fp8cli.plan(linear(32, 32)).layers


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.read, self.plain = Doubling(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.attention = nn.MultiheadAttention(32, 2)

    def forward(self, x):
        x = self.project(self.own(x.to(self.plain.weight.dtype)))
        return self.attention(x, x, x)[0]

    def project(self, x):
        return x @ self.read.weight.t()


def test_layers_whose_forward_is_unknown_or_bypassed_behave_as_before():
    model, x = Reading(), torch.randn(5, 32)
    before = model(x)
    layers = by_name(fp8cli.convert(model))
    assert torch.equal(model(x), before)
    assert {name for name, layer in layers.items() if layer["action"] != "skip"} == {"plain"}
    assert "Doubling is not a class whose forward is known" in layers["own"]["reason"]
    for name in ("read", "attention.out_proj"):
        assert "reads its .weight" in layers[name]["reason"]


def test_a_parent_without_source_is_still_understood():
    scope = {"nn": nn}
    exec("class Typed(nn.Module):\n  def forward(self, x): return x @ self.read.weight", scope)
    model = scope["Typed"]()
    model.read, model.other = nn.Linear(16, 16), nn.Linear(16, 16)
    assert [layer.action for layer in fp8cli.plan(model).layers] == ["skip", "convert"]


def test_wrapped_and_quantized_layers_are_skipped():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    model[0].forward = model[0].forward
    model[1].weight = nn.Parameter(torch.zeros(128, 1, dtype=torch.uint8), requires_grad=False)
    nn.utils.parametrizations.weight_norm(model[2])
    layers = fp8cli.plan(model).layers
    assert [layer.action for layer in layers] == ["skip"] * 3
    assert "replaced" in layers[0].reason and "quantized" in layers[1].reason


def test_mamba_reports_the_projections_that_it_bypasses():
    layers = by_name(fp8cli.plan(small_model("mamba")))
    assert "MambaMixer reads its .weight" in layers["backbone.layers.0.mixer.dt_proj"]["reason"]
    assert layers["backbone.layers.0.mixer.in_proj"]["action"] == "convert"


def test_looking_at_a_weights_dtype_is_no_bypass():
    with torch.device("meta"):
        t5 = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5"))
    assert {layer.action for layer in fp8cli.plan(t5).layers} == {"convert"}
    encoder = by_name(fp8cli.plan(nn.TransformerEncoderLayer(32, 2, 64)))
    assert encoder["linear1"]["action"] == encoder["linear2"]["action"] == "convert"


class Mixer(nn.Module):
    """As Gemma 3n's: it has no forward, and its parent calls its methods."""

    def __init__(self):
        super().__init__()
        self.read, self.called = nn.Linear(16, 16), nn.Linear(16, 16)

    def mix(self, x):
        return self.called(x) @ self.read.weight.clamp(-1, 1)

    def reset(self):
        self.called.weight.zero_()


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixers = nn.ModuleList([Mixer()])

    def forward(self, x):
        return self.mixers[0].mix(x)


def test_a_weight_that_another_method_than_forward_reads_is_left():
    layers = by_name(fp8cli.plan(Mixing()))
    assert layers["mixers.0.read"]["reason"] == "Mixer reads its .weight in place of calling it"
    assert layers["mixers.0.called"]["action"] == "convert"


def test_include_and_exclude():
    def names(**options):
        return [layer.name for layer in fp8cli.plan(small_model(), **options).float8_layers]

    mlps = [f"model.layers.{i}.mlp.{name}_proj" for i in range(2) for name in ("gate", "up", "down")]
    assert names(include="*.mlp.*") == mlps
    assert names(include=["*.mlp.*", "lm_head"], exclude=["model.layers.0"]) == [*mlps[3:], "lm_head"]
    with pytest.raises(ValueError, match=r"--exclude 'q_proj' matches no linear layer.*'\*q_proj\*'"):
        names(exclude="q_proj")


@pytest.mark.parametrize("sizes", [(16384, 128), (128, 16384), (256, 256)])
def test_narrow_layers_are_skipped_as_slower_with_the_figure(sizes):
    model = nn.Sequential(*linear(*sizes), *linear(8192, 8192))
    narrow, wide = fp8cli.plan(model, arch="h100").layers
    assert (narrow.action, wide.action) == ("skip", "convert")
    assert narrow.reason.startswith("slower in float8: predicted 0.")
    assert fp8cli.plan(model, arch="h100", layers="all").layers[0].action == "convert"


def test_a_cpu_takes_every_layer_unless_a_card_is_named_and_a_gpu_those_that_pay(pretend_gpu):
    model = small_model()
    assert len(fp8cli.plan(model).float8_layers) == 15
    assert not fp8cli.plan(model, arch="h100").float8_layers
    pretend_gpu("NVIDIA H200", "sm90")
    plan = fp8cli.plan(model)
    assert (plan.float8_layers, plan.coverage, plan.predicted_speedup, plan.emulated) == ((), 0, 1, False)


def test_when_nothing_pays_auto_says_so_and_a_named_recipe_fails(caplog):
    assert not fp8cli.convert(small_model(), arch="h100").float8_layers
    assert "will not pay" in caplog.text
    with pytest.raises(fp8cli.Fp8Error, match="--layers all"):
        fp8cli.convert(small_model(), arch="h100", recipe="tensorwise")


def test_a_step_that_waits_for_the_host_pays_only_with_more_tokens():
    model = meta_model("gpt2")
    plan = fp8cli.plan(model, arch="h100", tokens=8192)
    assert not plan.float8_layers
    assert any(layer.reason.startswith("the whole step would not gain") for layer in plan.layers)
    assert fp8cli.plan(model, arch="h100", tokens=65536).float8_layers


def test_a_card_whose_float8_is_no_faster_never_pays():
    assert not fp8cli.plan(meta_model(**LLAMA_8B), arch="arc-b580").float8_layers


@pytest.mark.slow
def test_predictions_follow_the_workload():
    model = meta_model(**LLAMA_8B)

    def predicted(**options):
        return fp8cli.plan(model, arch="h100", **options).prediction

    default = predicted()
    assert 1.2 < default.speedup < 1.7
    assert default.memory_gib > 8 * model.num_parameters() / 2**30  # weights, gradients and two moments
    assert predicted(tokens=2048).speedup < default.speedup
    eager = predicted(compile=False, fuse=False)
    assert eager.speedup < eager.float8_gain < predicted(fuse=False).speedup < default.speedup
    assert (default.fused_blocks, eager.fused_blocks) == (32, 0)
    assert predicted(compile=False).speedup == pytest.approx(default.speedup, rel=0.01)  # fused blocks need no compiler
    assert predicted(recompute_mlp=True).memory_gib < default.memory_gib
    saved = default.memory_gib - predicted(optimizer="adamw-8bit").memory_gib
    assert saved == pytest.approx(2 * model.num_parameters() / 2**30, rel=0.03)
    assert predicted(lora=16, tokens=16, lora_base="fp8").memory_gib < 0.66 * 2 * model.num_parameters() / 2**30
    assert predicted(activation_checkpointing=True).memory_gib < default.memory_gib
    frozen = predicted(lora=16, tokens=16).bf16_memory_gib  # little more than the weights
    assert frozen == pytest.approx(2 * model.num_parameters() / 2**30, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "h1000"}, "Did you mean 'h100'"),
        ({"recipe": "columnwise"}, "Choose from: auto, tensorwise, .*, bf16"),
        ({"layer": "all"}, "Did you mean 'layers'"),
        ({"tokens": 0}, "--tokens must be at least 1"),
        ({"compile": "no"}, "true or false"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(fp8cli.Fp8Error, match=message):
        fp8cli.plan(linear(16, 16), **options)
