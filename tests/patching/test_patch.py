"""`fp8cli.patch`, and through it the contract with plugins."""

import copy
import importlib
import os
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fp8cli
from tests.launching import install_plugin, launch
from tests.support import LLAMA_8B, float8_names, meta_model, small_model, sqnr

pytestmark = pytest.mark.usefixtures("site")


def prepare(model, **hints):
    return importlib.import_module("toy").prepare(model, **hints)


def calls():
    return sys.modules["toy_plugin"].calls


def mlp():
    return nn.Sequential(nn.Linear(64, 250), nn.Linear(250, 64))


@pytest.mark.parametrize("imported_first", [False, True])
def test_patches_apply_once_and_are_undone(patch, monkeypatch, imported_first):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if imported_first:
        importlib.import_module("toy")
    environment = dict(os.environ)
    patch()
    patches = patch()
    assert ("toy" in sys.modules) == imported_first
    toy = importlib.import_module("toy")
    held, trainer = toy.prepare, toy.engine.Trainer

    def call_all():
        results = toy.prepare(None), held(None), trainer().fit(1), trainer.make(2), trainer().double(3)
        assert results == (None, None, 1, (trainer, 2), 6)
        assert toy.engine.Base().fit(4) == 4

    call_all()
    assert calls() == ["prepare", "prepare", "fit", "make", "double"]
    folder = os.environ["FP8CLI_RUN"]
    patches.undo()
    patches.undo()
    call_all()
    assert len(calls()) == 5
    assert toy.prepare is toy.engine.prepare is held.__wrapped__ and "fit" not in vars(trainer)
    assert dict(os.environ) == environment and not os.path.exists(folder)  # noqa: PTH110


def test_undoing_keeps_what_the_script_added_to_the_path(patch, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "first")
    patches = patch()
    os.environ["PYTHONPATH"] += os.pathsep + "second"
    patches.undo()
    assert os.environ["PYTHONPATH"].split(os.pathsep) == ["first", "second"]


def test_a_plugins_own_layer_class_converts_and_reverts(patch):
    class ScaledLinear(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Float8ScaledLinear(fp8cli.Float8Layer, ScaledLinear):
        plain_class = ScaledLinear

        def forward(self, x):
            return 2 * self.float8_product(x)

    patches, model, x = patch(), nn.Sequential(ScaledLinear(64, 250)), torch.randn(15, 64)
    exact = model(x)
    prepare(model, classes=[Float8ScaledLinear])
    assert 25 < sqnr(model(x), exact) < 40
    assert "ran in 1 of 1 layers" in patches.report()
    fp8cli.revert(model)
    assert type(model[0]) is ScaledLinear and torch.equal(model(x), exact)


def test_a_module_imported_after_undoing_is_not_patched(patch):
    patch().undo()
    assert not hasattr(importlib.import_module("toy").prepare, "__wrapped__")


def test_a_block_that_ran_no_float8_warns_and_check_raises(patch, caplog):
    with patch() as patches:
        model = prepare(mlp())
    assert "No float8 matmul was seen to run. Layers were converted, but never called" in caplog.text
    with pytest.raises(fp8cli.Fp8Error, match="never called"):
        patches.check()
    assert float8_names(model) == ["0", "1"]


def test_a_layer_that_never_ran_is_named(patch):
    patches = patch()
    prepare(mlp())[0](torch.randn(3, 64))
    assert "ran in 1 of 2 layers" in patches.report() and "never ran  1 " in patches.report()
    patches.check()


def test_layers_are_still_recognized_after_their_weights_are_replaced(patch):
    patches = patch()
    with torch.device("meta"):
        model = prepare(mlp())
        model(torch.empty(3, 64))
    assert "ran in 0 of 2 layers" in patches.report()
    model.load_state_dict(mlp().state_dict(), assign=True)
    copy.deepcopy(model)(torch.randn(3, 64))
    assert "ran in 0 of 2 layers" in patches.report()
    model(torch.randn(3, 64))
    assert "ran in 2 of 2 layers" in patches.report()


@pytest.mark.slow
def test_a_script_reaches_the_workers_that_it_starts(tmp_path, site):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing, sys, fp8cli\n"
        "def work():\n"
        "    import torch, toy\n"
        "    toy.prepare(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)))(torch.ones(3, 8))\n"
        "if __name__ == '__main__':\n"
        "    patches = fp8cli.patch(exclude=['1'])\n"
        "    worker = multiprocessing.get_context('spawn').Process(target=work)\n"
        "    worker.start(); worker.join(); patches.check()\n"
        "    print(patches.report(), 'torch' in sys.modules)\n"
    )
    result = launch(tmp_path, sys.executable, script, path=site)
    assert "1 padded, 1 skipped; float8 matmuls ran in 1 of 1 layers" in result.stdout
    assert result.stdout.endswith("False\n") and "No float8" not in result.stderr


def test_a_script_that_ends_without_float8_is_told(tmp_path):
    assert (
        "No float8 matmul was seen to run"
        in launch(tmp_path, sys.executable, "-c", "import fp8cli; fp8cli.patch()").stderr
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "all"}, "Did you mean 'layers'"),
        ({"arch": "h1000"}, "Unknown --arch"),
        ({"plugins": "acelerate"}, "Did you mean 'accelerate'"),
        ({"plan": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_a_mistake_shows_at_once_and_keeps_the_earlier_patches(patch, options, message):
    patch()
    with pytest.raises(fp8cli.Fp8Error, match=message):
        patch(**options)
    assert float8_names(prepare(mlp()))


@pytest.mark.parametrize("saved", [False, True])
def test_a_plan_holds_through_a_frameworks_wrappers(patch, tmp_path, monkeypatch, saved):
    model = small_model()
    plan = fp8cli.plan(model, include=["model.layers.0.mlp.up_proj"])
    plan.save(tmp_path / "plan.yaml")
    patches = patch(plan="plan.yaml" if saved else plan)
    monkeypatch.chdir("/")
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    prepare(torch.compile(model, backend="eager"), layers="all")
    model(torch.arange(15)[None])
    assert float8_names(model) == ["model.layers.0._checkpoint_wrapped_module.mlp.up_proj"]
    assert "ran in 1 of 1 layers" in patches.report()


def test_the_users_options_win_over_a_plugins_defaults(patch):
    patch(misfit="pad")
    assert float8_names(prepare(mlp(), misfit="skip", exclude=["0"])) == ["1"]


def test_a_plugin_names_the_head_and_what_to_leave(patch):
    patch()
    model = nn.Sequential(mlp(), mlp())
    prepare(model, head=model[1][1], leave={model[0]: "a teacher"})
    assert float8_names(model) == ["1.0", "1.1"]
    assert model[1][0].float8.forward and not model[1][1].float8.forward


def test_a_head_under_an_adapter_is_still_the_head():
    model = get_peft_model(small_model(), LoraConfig(target_modules=["lm_head"]))
    (head,) = (layer for layer in fp8cli.plan(model).layers if layer.kind == "head")
    assert head.name.endswith("lm_head.base_layer") and head.products.forward is None


def test_globs_must_match_in_the_first_model_but_not_in_a_helper(patch):
    patches = patch(include=["*.mlp.*"])
    with pytest.raises(fp8cli.Fp8Error, match="matches no linear layer"):
        prepare(mlp())
    assert len(float8_names(prepare(small_model()))) == 6
    assert not float8_names(prepare(mlp()))
    assert "Sequential stays as it is. --include" in patches.report()


def test_misfit_error_holds_for_every_model(patch):
    patch(misfit="error")
    prepare(nn.Linear(32, 32))
    with pytest.raises(fp8cli.Fp8Error, match="250 is not a multiple of 16"):
        prepare(mlp())


def test_batches_far_smaller_than_planned_for_are_pointed_out(patch, pretend_gpu):
    pretend_gpu("NVIDIA H100", "sm90")
    patches = patch(compile=True, fuse=False)  # fusing would try a whole block at these widths
    layer = prepare(meta_model(**{**LLAMA_8B, "num_hidden_layers": 2})).model.layers[0].self_attn.o_proj
    layer.weight = nn.Parameter(torch.randn(32, 16))
    layer(torch.randn(15, 16)).sum().backward()
    assert "chosen for 8192 tokens a batch, but the largest had 15" in patches.report()
    assert "rowwise-forward on the CPU" in patches.report()
    layer(torch.randn(5000, 16)).sum().backward()
    assert "chosen for" not in patches.report()


def test_a_broken_plugin_is_named_and_the_others_work(patch, site, caplog):
    install_plugin(site, "faulty", "import a_package_that_is_missing")
    patch()
    assert "'faulty' (faulty_plugin 1.0) is broken" in caplog.text and "a_package_that_is_missing" in caplog.text
    assert float8_names(prepare(mlp()))


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("moved", ["function", "module"])
def test_a_moved_patch_point_is_an_error(patch, site, moved, imported_first):
    (site / "toy" / "__init__.py").write_text("import toy.engine" * (moved == "function"))
    (site / "toy" / "engine.py").write_text("")
    if moved == "module":
        (site / "toy" / "engine.py").unlink()
    if imported_first:
        importlib.import_module("toy")
    with pytest.raises(fp8cli.Fp8Error, match=r"'toy' patches toy\.engine\.prepare, which toy does not have"):
        patch()
        importlib.import_module("toy")
    assert ("FP8CLI_RUN" in os.environ) != imported_first
