import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import fp8cli
from fp8cli.fusion.block import FusedBlock
from fp8cli.model.linear_subclasses import computes_linear
from tests.support import ScaledMmCalls, float8_names, logits_and_gradients, read_run, save_folder, small_model, sqnr

IS_DOUBLED = False


def falcon(bias=True, **changes):
    model = small_model("falcon", head_dim=..., bias=bias, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)  # or a lost bias would not show
    return model


def subclass(forward=None, **members):
    return type("Own", (nn.Linear,), members | ({"forward": forward} if forward else {}))


class Delegating(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden)


class Forgiving(nn.Linear):
    def forward(self, x):
        try:
            return 2 * F.linear(x, self.weight, self.bias)
        except:  # noqa: E722
            return F.linear(x, self.weight, self.bias)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class UnderDoubling(Doubling):
    def forward(self, x):
        return super().forward(x)


def plain(self, x):
    return F.linear(x, self.weight, self.bias)


SAME = {
    "no forward": subclass(),
    "super": Delegating,
    "F.linear": subclass(plain),
    "matmul": subclass(lambda s, x: x.matmul(s.weight.t()) if s.bias is None else s.bias + torch.matmul(x, s.weight.T)),
}
DIFFERENT = {
    "scaled": Doubling,
    "scaled by a base": UnderDoubling,
    "no bias": subclass(lambda s, x: x @ s.weight.T),
    "not transposed": subclass(lambda s, x: F.linear(x, s.weight.T, s.bias)),
    "residual": subclass(lambda s, x: F.linear(x, s.weight, s.bias) + x),
    "mode": subclass(lambda s, x: F.linear(x, s.weight, s.bias) if s.training else x),
    "setting": subclass(lambda s, x: x if getattr(s, "is_off", False) else F.linear(x, s.weight, s.bias)),
    "global": subclass(lambda s, x: x + x if IS_DOUBLED else F.linear(x, s.weight, s.bias)),
    "grad mode": subclass(lambda s, x: F.linear(x, s.weight, s.bias) if torch.is_grad_enabled() else x),
    "shape": subclass(lambda s, x: x if x.shape[0] > 4096 else F.linear(x, s.weight, s.bias)),
    "values": subclass(lambda s, x: x if x == 0 else F.linear(x, s.weight, s.bias)),
    "argument": subclass(lambda s, x, *, skip=False: x if skip else F.linear(x, s.weight, s.bias)),
    "dtype": subclass(lambda s, x: F.linear(x, s.weight, s.bias).float()),
    "except": Forgiving,
    "decorated": subclass(torch.no_grad()(plain)),
    "call": subclass(__call__=lambda s, x: 2 * s.forward(x)),
    "parametrized": type(parametrize.register_parametrization(nn.Linear(2, 2), "weight", nn.Tanh())),
}


def test_only_a_subclass_that_computes_a_linear_is_known():
    assert [name for name, cls in (SAME | DIFFERENT).items() if computes_linear(cls)] == list(SAME)


def test_a_subclass_takes_its_input_under_its_own_name():
    layer, x = Delegating(32, 48), torch.randn(5, 32)
    exact = layer(hidden=x)
    fp8cli.convert(layer)
    assert 20 < sqnr(layer(hidden=x), exact) < 40


@pytest.mark.parametrize("fuse", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("changes", [{}, {"new_decoder_architecture": True, "num_kv_heads": 2}], ids=["7b", "40b"])
def test_falcon_runs_in_float8(device, changes, fuse):
    model = falcon(**changes).to(device)
    if fuse and not hasattr(inspect.getmodule(model), "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip("in this transformers, Falcon has attention code of its own, which cannot be traced")
    exact = logits_and_gradients(model)
    plan = fp8cli.convert(model, layers="all", head="bf16", fuse=fuse)
    with ScaledMmCalls() as record:
        actual = logits_and_gradients(model)
    assert len(plan.float8_layers) == 8
    assert len(record.calls) == 3 * 8
    assert sum(isinstance(x, FusedBlock) and x.ran_fused for x in model.modules()) == plan.prediction.fused_blocks
    assert plan.prediction.fused_blocks == 2 * fuse
    assert min(sqnr(actual[name], exact[name]) for name in exact) > 15


@pytest.mark.parametrize(("bias", "converted"), [(False, 8), (True, 0)])
def test_an_exact_forward_pass_keeps_every_bit(bias, converted):
    model = falcon(bias=bias).bfloat16()
    exact = logits_and_gradients(model)["logits"]
    plan = fp8cli.convert(model, forward="bf16")
    assert sum(layer.kind == "linear" for layer in plan.float8_layers) == converted
    assert torch.equal(logits_and_gradients(model)["logits"], exact)


def test_conversion_keeps_the_layer_and_revert_restores_its_class():
    model, calls = falcon(), []
    layer = model.transformer.h[0].mlp.dense_h_to_4h
    cls, parameters, exact = type(layer), model.state_dict(keep_vars=True), logits_and_gradients(model)["logits"]
    with layer.register_forward_hook(lambda *_: calls.append(1)):
        fp8cli.convert(model)
        converted = logits_and_gradients(model)["logits"]
    assert calls == [1] and isinstance(layer, cls) and isinstance(layer, fp8cli.Float8Layer)
    assert [(key, id(x)) for key, x in model.state_dict(keep_vars=True).items()] == [
        (key, id(x)) for key, x in parameters.items()
    ]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert torch.equal(logits_and_gradients(other)["logits"], converted)
        fp8cli.revert(other)
        assert type(other.transformer.h[0].mlp.dense_h_to_4h) is cls and not float8_names(other)
        assert torch.equal(logits_and_gradients(other)["logits"], exact)


def test_falcon_trains_adapters_on_a_float8_base(fp8, data, tmp_path):
    command = ["train", save_folder(falcon(), tmp_path / "model"), "--data", data, "--steps", 1, "--lora", 4]
    said = fp8(*command, "-o", "stored", "--lora-base", "fp8")
    fp8(*command, "-o", "exact", "--recipe", "bf16")
    assert "9 layers in float8" in said.output
    (stored,), (exact,) = (read_run(tmp_path / name)[1] for name in ("stored", "exact"))
    assert stored["loss"] == pytest.approx(exact["loss"], rel=0.01)
    assert stored["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.1)
