from pathlib import Path

import pytest
import torch
import yaml

import fp8cli
from tests.support import ScaledMmCalls, forward_backward, small_model, sqnr

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


@pytest.fixture
def edited(tmp_path):
    """Return a function that saves a plan, and edits it as a user would."""

    def save(change, model=None, **options):
        path = tmp_path / "plan.yaml"
        fp8cli.plan(model or small_model(), **options).save(path)
        content = yaml.safe_load(path.read_text())
        change(content)
        path.write_text(yaml.safe_dump(content))
        return path

    return save


def skip_first(plan):
    plan["layers"][0]["action"] = "skip"


def test_a_plan_survives_saving(tmp_path):
    model = small_model(intermediate_size=250)
    plan = fp8cli.plan(model, arch="mi300x", layers="all", exclude=["*.o_proj"], head="fp8")
    plan.save(tmp_path / "plan.yaml")
    assert fp8cli.convert(model, tmp_path / "plan.yaml") == fp8cli.convert(model, plan) == plan


def test_a_plan_of_schema_1_opens():
    """The file is as it was first written: never regenerate it."""
    model = small_model(intermediate_size=250, num_hidden_layers=1)
    plan = fp8cli.convert(model, Path(__file__).with_name("plan-schema-1.yaml"))
    assert [layer.action for layer in plan.layers] == ["convert"] * 3 + ["skip"] + ["pad"] * 4
    assert (plan.arch, plan.options.exclude, plan.layers[-1].products.forward) == ("gfx942", ("*.o_proj",), None)


def test_layers_can_be_turned_off_and_on(edited):
    def change(plan):
        skip_first(plan)
        plan["layers"][3]["action"] = "convert"

    model = small_model()
    plan = fp8cli.convert(model, edited(change, exclude="*.o_proj"))
    attention = model.model.layers[0].self_attn
    assert not hasattr(attention.q_proj, "float8") and hasattr(attention.o_proj, "float8")
    assert plan.coverage == fp8cli.plan(model, exclude=["*.0.*.q_proj", "*.1.*.o_proj"]).coverage


@pytest.mark.parametrize("chosen", range(1, 8))
def test_each_gemm_can_be_chosen_alone(edited, chosen):
    dtypes = {"forward": [E4M3, E4M3], "grad_input": [E4M3, E4M3], "grad_weight": [E5M2, E4M3]}
    dtypes = {name: pair for bit, (name, pair) in enumerate(dtypes.items()) if chosen >> bit & 1}
    gemms = {name: {"scaling": "tensorwise", "dtypes": pair} for name, pair in dtypes.items()}
    layer, x, dy = torch.nn.Linear(40, 24), torch.randn(15, 40), torch.randn(15, 24)
    exact = forward_backward(layer, x, dy)
    fp8cli.convert(layer, edited(lambda plan: plan["layers"][0].update(products=gemms), layer))
    with ScaledMmCalls() as spy:
        actual = forward_backward(layer, x, dy)
    assert [[str(operand.dtype)[6:] for operand in call] for call in spy.calls] == list(dtypes.values())
    for name, ours, theirs in zip(("forward", "grad_input", "grad_weight"), actual, exact, strict=False):
        assert 21 < sqnr(ours, theirs) < 35 if name in dtypes else sqnr(ours, theirs) > 100


@pytest.mark.parametrize(
    ("flags", "afresh"),
    [
        ({"arch": "sm90"}, False),
        ({"recipe": "rowwise-forward"}, False),
        ({"head": "fp8"}, True),
        ({"arch": "mi300x"}, True),
    ],
)
def test_a_conflicting_flag_plans_afresh_and_says_so(edited, caplog, flags, afresh):
    plan = fp8cli.plan(small_model(), plan=edited(skip_first, layers="all", exclude="*.o_proj"), **flags)
    assert (plan.layers[0].action == "convert") == ("Planning afresh" in caplog.text) == afresh
    assert plan.layers[3].action == "skip"  # the options that no flag contradicts still hold


def test_an_auto_plan_is_made_again_for_the_gpu_at_hand(edited, pretend_gpu, caplog):
    path = edited(skip_first, layers="all")
    pretend_gpu("AMD Instinct MI300X", "gfx942")
    plan = fp8cli.convert(small_model(), path)
    assert (plan.arch, plan.emulated, plan.dtypes["forward"]) == ("gfx942", False, "float8_e4m3fnuz")
    assert "Planning afresh" in caplog.text


def test_a_named_plan_for_another_gpu_is_refused(edited, pretend_gpu):
    path = edited(skip_first, arch="h100", layers="all")
    pretend_gpu("AMD Instinct MI300X", "gfx942")
    with pytest.raises(fp8cli.Fp8Error, match="plan is for sm90"):
        fp8cli.convert(small_model(), path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.update(schema=2), "Upgrade"),
        (lambda plan: plan.update(layer=[]), "Did you mean 'layers'"),
        (lambda plan: plan.update(layers=3), "must be a list"),
        (lambda plan: plan.update(recipe="bf16"), "recipe is bf16"),
        (lambda plan: plan.pop("arch"), "'arch' is missing"),
        (lambda plan: plan["options"].update(head="maybe"), "--head cannot be"),
        (lambda plan: plan["layers"].pop(), "lm_head has no entry"),
        (lambda plan: plan["layers"].append(dict(plan["layers"][0])), "listed twice"),
        (lambda plan: plan["layers"][-1].update(name="head"), "no layer 'head'"),
        (lambda plan: plan["layers"][-1].update(in_features=128), "is 64 -> 257, not 128 -> 257"),
        (lambda plan: plan["layers"][-1].update(action="skp"), "Did you mean 'skip'"),
        (lambda plan: plan["layers"][-1]["products"]["grad_input"].update(dtypes=[E5M2, E5M2]), "cannot multiply"),
        (lambda plan: plan["layers"][-1]["products"]["grad_input"].update(scaling="rowise"), "Did you mean 'rowwise'"),
        (lambda plan: plan["layers"][-1]["products"]["grad_input"].update(scaling="mxfp8"), "sm90 has no mxfp8"),
        (lambda plan: plan["layers"][-1]["products"]["grad_input"].update(scaling="blockwise"), "only float8_e4m3fn"),
        (lambda plan: plan.update(recipe="mxfp8"), "cannot run the mxfp8 recipe. It can run: tensorwise"),
    ],
)
def test_a_wrong_plan_is_refused_whole(edited, change, message):
    model = small_model()
    with pytest.raises(fp8cli.Fp8Error, match=f"plan.yaml.*{message}"):
        fp8cli.convert(model, edited(change))
    assert "Float8" not in repr(model)


def test_a_plan_cannot_force_a_layer_that_cannot_be_converted(edited):
    model = small_model("mamba")
    with pytest.raises(fp8cli.Fp8Error, match="cannot be converted"):
        fp8cli.convert(model, edited(lambda plan: plan["layers"][2].update(action="convert"), model))


def test_yaml_builds_no_objects(tmp_path):
    (tmp_path / "plan.yaml").write_text(f"schema: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    with pytest.raises(fp8cli.Fp8Error, match="line 1"):
        fp8cli.convert(small_model(), tmp_path / "plan.yaml")
    assert not (tmp_path / "made").exists()
