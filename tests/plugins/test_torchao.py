import copy
import re
import sys

import pytest
import torch
from torch import nn
from torchao import float8
from torchao.float8 import Float8LinearConfig

import fp8cli
from tests.launching import (
    SCRIPTS,
    TORCHRUN,
    assert_trained_in_float8,
    environment_python,
    fp8_run,
    launch,
    read_evidence,
)
from tests.plugins.scripts.evidence import GpuRules
from tests.support import float8_names, forward_backward, sqnr

RECIPES = {
    "tensorwise": Float8LinearConfig(),
    "rowwise": Float8LinearConfig.from_recipe_name("rowwise"),
    "rowwise_with_gw_hp": Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"),
    "custom": Float8LinearConfig(round_scales_to_power_of_2=True),
}


def mlp(*sizes):
    sizes = sizes or (64, 250, 64)
    return nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))


@pytest.mark.slow
def test_the_readme_loop_fails_alone_and_trains_under_fp8_run(tmp_path, device):
    command = [sys.executable, SCRIPTS / "torchao_loop.py", "tensorwise", device]
    assert "divisible by 16" in launch(tmp_path, *command, code=1).stderr
    report = fp8_run(tmp_path, "--", *command).stderr
    assert_trained_in_float8(read_evidence(tmp_path))
    assert "0 converted, 2 padded, 1 skipped; float8 matmuls ran in 2 of 2 layers" in report
    assert re.search("skipped +3 +left out by the script's filter", report)


@pytest.mark.slow
def test_rowwise_in_the_older_torchao_that_torchtune_needs(tmp_path):
    report = fp8_run(tmp_path, "--", environment_python("torchtune"), SCRIPTS / "torchao_loop.py", "rowwise", "cpu")
    facts = read_evidence(tmp_path)
    assert_trained_in_float8(facts)
    assert facts["products"][0]["rowwise"] and "torchao's rowwise on the CPU" in report.stderr


@pytest.mark.slow
def test_float8_all_gather_is_kept_on_two_processes(tmp_path):
    report = fp8_run(tmp_path, "--", *TORCHRUN, SCRIPTS / "torchao_sharded.py").stderr
    for rank in (0, 1):
        facts = read_evidence(tmp_path, rank)
        assert_trained_in_float8(facts, world=2)
        assert facts["shard"] == "WeightWithDynamicFloat8CastTensor"
        assert re.search(f"rank {rank} of 2: .*torchao's tensorwise.* 2 padded, 0 skipped; float8 matmuls ran", report)


@pytest.mark.slow
def test_torchtitans_converter_pads(tmp_path):
    command = [environment_python("torchtitan"), SCRIPTS / "torchtitan_model.py"]
    report = fp8_run(tmp_path, "--exclude", "*.wo", "--", *command).stderr
    facts = read_evidence(tmp_path)
    assert {"shape": [15, 256, 256], "rowwise": True} in facts["products"]
    assert [250, 16, 256] in [gemm["shape"] for gemm in facts["products"]]
    assert facts["changed"] == facts["trainable"] != []
    classes = [facts["classes"][name] for name in ("layers.0.feed_forward.w1", "layers.0.attention.wo", "lm_head")]
    assert classes == ["Float8Linear", "Linear", "Linear"]
    assert "21 converted, 3 padded, 7 skipped; float8 matmuls ran" in report


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(15, 64, 250), (1, 250, 64), (16, 32, 1), (7, 1, 17)])
def test_any_shape_in_the_scripts_recipe(patch, device, recipe, tokens, inputs, outputs):
    patches = patch()
    exact = mlp(inputs, outputs).to(device, torch.bfloat16)
    model = float8.convert_to_float8_training(copy.deepcopy(exact), config=RECIPES[recipe])
    x, dy = (torch.randn(tokens, size, device=device, dtype=torch.bfloat16) for size in (inputs, outputs))
    with GpuRules() as rules:
        results = forward_backward(model, x, dy)
    for actual, expected in zip(results, forward_backward(exact, x, dy), strict=True):
        assert actual.shape == expected.shape and sqnr(actual, expected) > 20
    assert len(rules.gemms) == (2 if recipe == "rowwise_with_gw_hp" else 3)
    assert rules.gemms[0]["rowwise"] == (recipe.startswith("rowwise") and tokens > 1)
    assert f"{recipe} on " in patches.report()
    patches.check()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_no_tokens(patch, device, recipe):
    patch()
    model = float8.convert_to_float8_training(mlp().to(device), config=RECIPES[recipe])
    y, _, *gradients = forward_backward(model, torch.empty(2, 0, 64, device=device))
    assert y.shape == (2, 0, 64)
    assert not any(gradient.any() for gradient in gradients)


def test_padding_changes_nothing_where_torchao_needs_none(patch, device):
    model, x = mlp(64, 96, 32).to(device, torch.bfloat16), torch.randn(16, 64, device=device, dtype=torch.bfloat16)
    alone = forward_backward(float8.convert_to_float8_training(copy.deepcopy(model), config=RECIPES["rowwise"]), x)
    patch()
    patched = forward_backward(float8.convert_to_float8_training(model, config=RECIPES["rowwise"]), x)
    assert all(map(torch.equal, alone, patched))


@pytest.mark.slow
def test_torchaos_gemms_are_seen_in_a_compiled_graph_but_not_while_it_is_traced(patch, device):
    patches, exact = patch(), mlp().to(device, torch.bfloat16)
    model = float8.convert_to_float8_training(copy.deepcopy(exact), config=RECIPES["rowwise"])
    copy.deepcopy(model).to("meta")(torch.empty(15, 64, device="meta", dtype=torch.bfloat16))
    with pytest.raises(fp8cli.Fp8Error, match="No float8 matmul was seen to run"):
        patches.check()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (15, 33, 48):
        x = torch.randn(tokens, 64, device=device, dtype=torch.bfloat16)
        assert min(map(sqnr, forward_backward(compiled, x), forward_backward(exact, x))) > 20
    patches.check()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_flags_narrow_the_scripts_filter(patch, recipe):
    patch(exclude=["1"], misfit="skip")
    model = mlp(64, 64, 64, 64, 250)
    float8.convert_to_float8_training(model, config=RECIPES[recipe], module_filter_fn=lambda _, name: name != "0")
    assert [type(layer).__name__ for layer in model] == ["Linear", "Linear", "Float8Linear", "Linear"]


def test_a_second_call_adds_to_the_first(patch):
    patches, model = patch(), mlp(64, 64, 64, 64)
    for wanted in "02":
        float8.convert_to_float8_training(model, module_filter_fn=lambda _, name, wanted=wanted: name == wanted)
    model(torch.randn(3, 64))
    assert float8_names(model) == ["0", "2"]
    assert patches.report().count("rank 0") == 1 and "ran in 2 of 2 layers" in patches.report()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_bare_layer(patch, recipe):
    patches = patch()
    float8.convert_to_float8_training(nn.Linear(32, 24), config=RECIPES[recipe])(torch.randn(3, 32))
    patches.check()


def test_a_subclass_is_converted_unless_it_has_its_own_forward(patch):
    class Initialized(nn.Linear):
        pass

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patch()
    model = float8.convert_to_float8_training(nn.Sequential(Initialized(32, 32), Doubled(32, 32)))
    assert [type(layer).__name__ for layer in model] == ["Float8Linear", "Doubled"]


def test_torchaos_emulation_is_not_taken_for_float8(patch):
    patches = patch()
    config = Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True)
    float8.convert_to_float8_training(mlp(), config=config)(torch.randn(3, 64))
    assert "emulate=True" in patches.report()
    with pytest.raises(fp8cli.Fp8Error, match="No float8 matmul was seen to run"):
        patches.check()
