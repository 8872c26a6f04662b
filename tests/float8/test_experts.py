import copy
import math
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import MixtralConfig
from transformers.integrations.moe import use_experts_implementation

import fp8cli
from fp8cli.float8 import probe
from fp8cli.float8.experts import grouped_mm
from fp8cli.float8.experts.layer import take_over
from fp8cli.float8.experts.operands import grouped_operands
from fp8cli.float8.experts.projection import project
from fp8cli.float8.experts.routing import route
from fp8cli.float8.experts.weights import store_in_float8
from fp8cli.float8.linear import float8_linear
from fp8cli.float8.operands import cast_operands
from fp8cli.float8.spec import make_spec
from fp8cli.hardware.archs import ARCHS
from fp8cli.kernels.layouts import unswizzled
from fp8cli.kernels.moe import gemm
from fp8cli.kernels.moe.grouped import BAND, arranged
from fp8cli.model.activations import Gate, describe_gate
from fp8cli.model.experts import weights_of
from fp8cli.plans.recipes import make_recipe
from tests.support import MOE, ScaledMmCalls, float8_names, small_moe, sqnr

EXPERTS = 5  # no token chooses the last but one


def experts_class(**flags):
    """Written as a model's own would be. Its forward is the reference."""

    class Experts(nn.Module):
        def __init__(self, config, width, inner):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, nn.SiLU()
            self.first = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"
            outputs = inner * (1 + flags.get("has_gate", True))
            for name, shape in ((self.first, (outputs, width)), ("down_proj", (width, inner))):
                # Experts differ in size, so that none can pass with another's scales.
                weight = torch.randn(EXPERTS, *shape) * shape[1] ** -0.5 * 1.5 ** torch.arange(EXPERTS)[:, None, None]
                setattr(self, name, nn.Parameter(weight.mT.contiguous() if flags.get("is_transposed") else weight))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, shape[0])))

        def _apply_gate(self, gate_up):
            gate, up = gate_up.chunk(2, 1) if self.is_concatenated else (gate_up[:, ::2], gate_up[:, 1::2])
            return nn.functional.silu(gate) * up

        def _apply_post_expert_norm(self, out, expert_ids):
            return nn.functional.rms_norm(out, out.shape[-1:]) * (1 + expert_ids[:, None])

        def linear(self, x, name, expert):
            weight = getattr(self, name)[expert]
            out = x @ (weight if self.is_transposed else weight.t())
            return out + getattr(self, f"{name}_bias")[expert] if self.has_bias else out

        def forward(self, x, choices, weights):
            out = torch.zeros_like(x)
            for expert in range(EXPERTS):
                token, rank = torch.where(choices == expert)
                hidden = self.linear(x[token], self.first, expert)
                y = self.linear(self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden), "down_proj", expert)
                if flags.get("has_post_expert_norm"):
                    y = self._apply_post_expert_norm(y, torch.full_like(token, expert))
                out = out.index_add(0, token, y * weights[token, rank, None])
            return out

    return use_experts_implementation(Experts, **{x: flags[x] for x in flags if x != "has_post_expert_norm"})


def make_experts(device="cpu", width=64, inner=48, **flags):
    module = experts_class(**flags)(MixtralConfig(experts_implementation="eager"), width, inner)
    module.has_post_expert_norm = flags.get("has_post_expert_norm", False)  # older releases take no such flag
    return module.to(device)


def routed(tokens, device="cpu", width=64, dtype=torch.float32):
    scores = torch.rand(tokens, EXPERTS) + torch.tensor([0.5, 0, 0, -9, 0])
    weights, choices = scores.topk(2)
    x, dy = (torch.randn(tokens, width).to(device, dtype) for _ in range(2))
    return x, choices.to(device), weights.to(device), dy


def results(module, x, choices, weights, dy):
    x, weights = (tensor.detach().requires_grad_() for tensor in (x, weights))
    y = module(x, choices, weights)
    return [y, *torch.autograd.grad(y, [x, weights, *(p for p in module.parameters() if p.requires_grad)], dy)]


def converted(module, **options):
    module = copy.deepcopy(module)
    assert fp8cli.convert(module, layers="all", **options).float8_layers
    return module


def assert_close(actual, exact, decibels=20):
    """Each result has been through up to three float8 GEMMs."""
    for ours, theirs in zip(actual, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert sqnr(ours, theirs) > decibels


def spec_for(arch):
    return make_spec(arch, True, make_recipe("rowwise", ARCHS[arch]).experts)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 2, 127, 128, 129, 300]), min_size=1, max_size=6), st.integers(1, 3))
def test_routing_gives_each_choice_a_row_of_its_expert(counts, each):
    choices = torch.repeat_interleave(torch.tensor(counts))
    choices = choices[torch.randperm(len(choices))][: len(choices) // each * each].view(-1, each)
    ends, owners, tokens, slots = route(choices, len(counts))
    sizes = ends.diff(prepend=torch.zeros(1))
    assert (sizes >= BAND).all() and not (sizes % BAND).any() and ends[-1] <= len(tokens) == BAND * len(owners)
    assert torch.equal(torch.bucketize(slots, ends, right=True), choices)
    assert torch.equal(owners[slots // BAND].long(), choices)
    assert torch.equal(tokens[slots].long(), torch.arange(len(choices))[:, None].expand_as(choices))
    assert len(slots.unique()) == choices.numel() == (tokens >= 0).sum()


def test_each_expert_is_a_rowwise_layer():
    x, choices, _, _ = routed(300)
    spec, groups, stack = spec_for("sm90"), route(choices, EXPERTS), make_experts().gate_up_proj
    dy = torch.randn(len(groups.tokens), stack.shape[1])
    y = project(x.requires_grad_(), stack, groups, spec, gathers=True)
    actual = torch.autograd.grad(y, [x, stack], dy)
    for expert in range(EXPERTS):
        chosen = choices == expert
        rows, own = groups.slots[chosen], float8_linear(x[chosen.any(1)], stack[expert], None, spec)
        assert sqnr(y[rows], own) > 60 if len(rows) else not actual[1][expert].any()
        own.backward(dy[rows])
    assert_close(actual, [x.grad, stack.grad], 60)


EVERY_LAYOUT = pytest.mark.parametrize(
    "flags",
    [
        {},
        {"is_transposed": True, "has_bias": True, "is_concatenated": False},
        {"has_gate": False, "is_transposed": True},
        {"has_post_expert_norm": True, "has_bias": True},
    ],
    ids=lambda flags: "+".join(flags),
)


@EVERY_LAYOUT
def test_stored_experts_decode_with_only_their_weights_rounded(device, flags):
    module, (x, choices, weights, _) = make_experts(device, 50, 139, **flags), routed(9, device, 50)
    for weight in weights_of(module):
        weight.data = weight.sign() / 8  # Float8 holds these exactly.
    choices[0, 0] = EXPERTS  # no expert
    exact = module(x, choices, weights)
    store_in_float8(module, "sm90", x.device)
    take_over(module, spec_for("sm90")._replace(decodes_in_bf16=True))
    with torch.no_grad():
        assert sqnr(module(x, choices, weights), exact) > (45 if device == "cuda" else 90)


@EVERY_LAYOUT
@pytest.mark.parametrize(("width", "inner"), [(64, 48), (50, 139)])
@pytest.mark.parametrize("fuse", [None, False])
def test_every_layout_and_size_is_close_to_exact(device, flags, width, inner, fuse):
    module, inputs = make_experts(device, width, inner, **flags), routed(201, device, width)
    actual = results(converted(module, fuse=fuse), *inputs)
    assert_close(actual, results(module, *inputs))
    assert all(not gradient[EXPERTS - 2].any() for gradient in actual[3:])


@pytest.mark.parametrize("arch", ["sm89", "sm100", "gfx942", "gfx1201"])
def test_other_archs(device, arch):
    module, inputs = make_experts(device, 160, 72, is_transposed=arch == "sm100"), routed(300, device, 160)
    with ScaledMmCalls() as watched:
        actual = results(converted(module, arch=arch, emulate=True), *inputs)
    assert_close(actual, results(module, *inputs))
    assert {str(x.dtype) for call in watched.calls for x in call} <= {f"torch.{ARCHS[arch].dtypes[0]}"}


@pytest.mark.parametrize("in_bf16", ["forward", "grad_input", "grad_weight"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_gemm_can_stay_in_bf16(device, in_bf16, is_transposed):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    module = make_experts(device, is_transposed=is_transposed).to(dtype)
    inputs, plan = routed(150, device, dtype=dtype), fp8cli.plan(module, layers="all")
    (layer,) = plan.layers
    plan = replace(plan, layers=(replace(layer, products=layer.products._replace(**{in_bf16: None})),))
    exact = results(copy.deepcopy(module).float(), *(x.float() if x.is_floating_point() else x for x in inputs))
    actual = [x.float() for x in results(converted(module, plan=plan), *inputs)]
    assert_close(actual, exact)
    assert (sqnr(actual[0], exact[0]) > 35) == (in_bf16 == "forward")


@pytest.mark.parametrize("tokens", [0, 1])
def test_hardly_any_tokens(device, tokens):
    module, inputs = make_experts(device, has_bias=True), routed(tokens, device)
    actual, exact = results(converted(module), *inputs), results(module, *inputs)
    del actual[2], exact[2]  # two numbers
    assert_close(actual, exact, 17)


def test_a_choice_beyond_the_last_expert_is_none():
    module, inputs = make_experts(has_bias=True), routed(99)
    inputs[1][::2, 1] = EXPERTS
    assert_close(results(converted(module), *inputs), results(module, *inputs))


def test_frozen_experts_have_two_gemms(monkeypatch):
    module, inputs = make_experts().requires_grad_(False), routed(40)
    with ScaledMmCalls() as watched:
        actual = results(converted(module, fuse=False), *inputs)
    assert len(watched.calls) == 2 * 2 * EXPERTS
    assert_close(actual, results(module, *inputs))
    monkeypatch.delattr(gemm, "weights_gemm")
    inputs = routed(201)
    assert_close(results(converted(module), *inputs), results(module, *inputs))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fused_experts_hold_their_weights_casts_only_in_the_room_of_their_gradients(device, is_transposed):
    module, inputs = converted(make_experts(device, is_transposed=is_transposed)), routed(40, device)

    def run():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            values = results(module, *inputs)
        return values, sum(x.numel() for x in saved if x.dtype == torch.float8_e4m3fn)

    held, size = run()
    assert size == sum(p.numel() for p in module.parameters())
    module.accumulates_gradients = True
    recast, size = run()
    assert size == 0 and all(map(torch.equal, held, recast))
    module.requires_grad_(False).accumulates_gradients = False
    assert run()[1] == 0


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_what_is_not_finite_stays_visible_and_with_its_token(device, bad):
    inputs = routed(40, device)
    inputs[0][7, 3] = bad
    y, *_, grad_up, _ = results(converted(make_experts(device), fuse=False), *inputs)
    assert y.isnan().any(1).tolist() == [token == 7 for token in range(40)]
    assert grad_up.isnan().flatten(1).any(1).tolist() == [expert in inputs[1][7] for expert in range(EXPERTS)]
    y, *_, grad_up, _ = results(
        converted(make_experts(device)), *inputs
    )  # Fused, all weights' gradients share a scale.
    assert y.isnan().any(1).tolist() == [token == 7 for token in range(40)] and grad_up.isnan().all()


def test_float32_weights_under_autocast(device):
    module, inputs = make_experts(device, has_bias=True), routed(100, device)
    with torch.autocast(device, torch.bfloat16):
        actual = results(converted(module), *inputs)
    assert_close(actual, results(module, *inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "inner"), [(50, 40), (64, 48)], ids=["unfused", "fused"])
def test_compiled_it_has_one_graph_for_any_number_of_tokens(device, width, inner):
    module = converted(make_experts(device, width, inner, is_transposed=True, has_bias=True))
    compiled = torch.compile(
        module, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for tokens, stance in ((150, "default"), (333, "fail_on_recompile")):
        inputs = routed(tokens, device, width)
        with torch.compiler.set_stance(stance):
            actual = results(compiled, *inputs)
        assert_close(actual, results(module, *inputs), 35)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_the_operands_are_those_that_torchs_grouped_gemm_takes(arch):
    """On the meta device torch applies its rules. The compiler must be told the same shapes."""
    x, choices, _, _ = routed(300, width=160)
    spec, groups, stack = spec_for(arch), route(choices, EXPERTS), torch.randn(EXPERTS, 96, 160)
    format = spec.forward[0]
    (x8, x8_t), (w8, w8_t), (dy8, dy8_t) = (
        grouped_operands(tensor, groups, spec, format, format, gathers=tensor is x)
        for tensor in (x, stack, torch.randn(len(groups.tokens), 96))
    )
    for a, b, shape in ((x8, w8, dy8[0].shape), (dy8, w8_t, x8[0].shape), (dy8_t, x8_t, stack.shape)):
        arguments = (tensor.to("meta") for tensor in grouped_mm.grouped_arguments(a, b, groups.ends))
        assert torch._scaled_grouped_mm(*arguments, out_dtype=torch.bfloat16).shape == shape
    for tensor in (x, stack):
        arguments = (tensor, list(groups), None, tensor is x, *format, True, True, arch, True)
        torch.library.opcheck(torch.ops.fp8cli.grouped_cast.default, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize(
    ("operands_of", "arch", "message"),
    [
        ("sm90", "sm120", "sm120 has no grouped float8 GEMM"),
        ("sm90", "gfx1201", "gfx1201 has no grouped float8 GEMM"),
        ("sm90", "sm100", "is mxfp8, not rowwise"),
        ("sm100", "gfx950", "is rowwise, not mxfp8"),
        ("gfx942", "gfx950", "takes only float8_e4m3fn\\."),
        ("gfx950", "gfx942", "takes only float8_e4m3fnuz"),
    ],
)
def test_emulation_refuses_a_grouped_gemm_that_the_arch_lacks(operands_of, arch, message):
    x, choices, _, _ = routed(40, width=128)
    spec, groups = spec_for(operands_of)._replace(is_grouped=True), route(choices, EXPERTS)
    (a, _), (b, _) = (
        grouped_operands(tensor, groups, spec, spec.forward[0], None, gathers=tensor is x)
        for tensor in (x, torch.randn(EXPERTS, 32, 128))
    )
    assert grouped_mm.grouped_gemm(a, b, groups, spec, [32], torch.float32).any()
    with pytest.raises(fp8cli.Fp8Error, match=message):
        grouped_mm.grouped_gemm(a, b, groups, spec._replace(arch=arch), [32], torch.float32)


def test_mx_scales_lie_as_torchao_lays_them_out():
    reference = pytest.importorskip("torchao.prototype.moe_training.kernels.mxfp8.quant")
    x, choices, _, _ = routed(300, width=160)
    x *= 2.0 ** torch.randint(-20, 20, (300, 1)) * 2.0 ** torch.randint(-20, 20, (160,))
    spec, groups = spec_for("sm100"), route(choices, EXPERTS)
    format = spec.forward[0]
    _, (_, plain), _ = cast_operands(arranged(x, groups, True), spec, None, format)
    _, (_, actual) = grouped_operands(x, groups, spec, None, format, gathers=True)
    expected, _ = reference.torch_to_blocked_2d_K_groups(unswizzled(plain), groups.ends // 32)
    used = len(plain) * groups.ends[-1] // 32
    assert torch.equal(actual.flatten()[:used], expected.flatten()[:used])
    assert not torch.equal(actual, plain)


@pytest.mark.parametrize("model_type", MOE)
def test_a_real_models_gradients_are_close_to_exact(device, model_type):
    """Every token gets every expert here: where rounding changes a router's choice, no gradient can be close."""
    exact = small_moe(model_type, num_experts_per_tok=4, initializer_range=0.05).to(device)
    model, ids = copy.deepcopy(exact), torch.randint(256, (4, 48), device=device)
    plan = fp8cli.convert(model, layers="all", fuse=False)
    assert all(layer.action == "convert" for layer in plan.layers if layer.kind == "experts")
    losses = [each(ids, labels=ids).loss for each in (model, exact)]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=2e-3)
    sum(losses).backward()
    for (name, ours), theirs in zip(model.named_parameters(), exact.parameters(), strict=True):
        if ".mlp." in name:
            assert 13 < sqnr(ours.grad, theirs.grad) < 40, name


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_routing_and_the_routers_loss_are_the_unconverted_models(device, model_type):
    exact = small_moe(model_type, output_router_logits=True).to(device)
    model, ids = converted(exact, include=["*.experts"]), torch.randint(256, (16, 12), device=device)
    ours, theirs = model(ids, labels=ids), exact(ids, labels=ids)
    assert torch.equal(ours.router_logits[0], theirs.router_logits[0])  # No float8 comes before the first router.
    assert ours.aux_loss.item() == pytest.approx(theirs.aux_loss.item(), rel=2e-3)
    # One token that changes its experts would swamp the gradient's error, so keep the samples that have none.
    choices = [x.router_logits[1].topk(exact.config.num_experts_per_tok).indices.sort().values for x in (ours, theirs)]
    ids = ids[(choices[0] == choices[1]).view(len(ids), -1).all(1)]

    def router_gradient(model):
        router = next(p for p in model.model.layers[0].mlp.parameters() if p.shape == (4, model.config.hidden_size))
        return torch.autograd.grad(model(ids, labels=ids).aux_loss, router)[0]

    assert len(ids) >= 8 and sqnr(router_gradient(model), router_gradient(exact)) > 40


def test_only_a_gate_that_the_kernels_have_is_recognised():
    models = (small_moe(), small_moe(hidden_act="gelu"), small_moe("gpt_oss"), small_moe(hidden_act="relu"))
    gates = [Gate(), Gate("gelu"), Gate("silu", True, 1.0, 1.702, 7.0), None]
    assert [describe_gate(model.model.layers[0].mlp.experts) for model in models] == gates
    clamped = make_experts()
    clamped._apply_gate = lambda x: type(clamped)._apply_gate(clamped, x.clamp(max=100))
    assert describe_gate(make_experts()) == Gate() and describe_gate(clamped) is None


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("gelu_python", "gelu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_fast", "gelu_tanh"),
    ],
)
def test_a_gelu_is_recognised_however_its_formula_rounds(activation, function):
    assert describe_gate(small_moe(hidden_act=activation).model.layers[0].mlp.experts) == Gate(function)


def test_a_pickle_of_an_earlier_release_finds_the_class():
    experts = converted(small_moe().model.layers[0].mlp.experts)
    earlier = b"cfp8cli.float8.experts.layer\n_new_experts\n(c%s\nMixtralExperts\ntR."
    assert type(pickle.loads(earlier % experts.plain_class.__module__.encode())) is type(experts)


def test_conversion_is_by_layer_and_leaves_no_trace(tmp_path):
    model, ids = small_moe().eval(), torch.randint(256, (2, 9))
    before, parameters, exact = model.config._experts_implementation, list(model.parameters()), model(ids).logits
    for _ in range(2):
        fp8cli.convert(model, include=["*.1.mlp.experts"])
    assert float8_names(model) == ["model.layers.1.mlp.experts"]
    assert model.config._experts_implementation == before and "fp8cli" not in model.config.to_json_string()
    assert all(x is y for x, y in zip(model.parameters(), parameters, strict=True))
    rounded = model(ids).logits
    assert 25 < sqnr(rounded, exact) < 90
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(ids).logits, rounded)
        fp8cli.revert(clone)
        assert clone.model.layers[1].mlp.experts.config is clone.config and torch.equal(clone(ids).logits, exact)
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (2, 11)


def test_a_gpu_whose_grouped_gemm_fails_takes_the_experts_one_by_one(pretend_gpu, monkeypatch, caplog):
    pretend_gpu("NVIDIA H100", "sm90")
    real, fused = probe.project, probe.fused_experts

    def failing(x, stack, groups, spec, **how):
        if spec.is_grouped or failing.always:
            raise RuntimeError("not built")
        return real(x, stack, groups, spec, **how)

    monkeypatch.setattr(
        probe, "fused_experts", lambda x, *args, **how: fused(x, *args, **how) * (1 + args[-1].is_grouped)
    )
    assert converted(make_experts()).float8.grad_weight[0].granularity == "row" and "fused experts fail" in caplog.text
    probe._probe.cache_clear()
    monkeypatch.setattr(probe, "project", failing)
    failing.always = False
    assert not converted(make_experts()).float8.is_grouped and "one by one" in caplog.text
    assert "the grouped GEMM fails in this build" in fp8cli.plan(make_experts(), layers="all").layers[0].reason
    failing.always = True
    probe._probe.cache_clear()
    assert "fail on this GPU: not built" in fp8cli.plan(make_experts(), layers="all").layers[0].reason


@pytest.mark.gpu
def test_the_host_never_waits_and_one_by_one_gives_the_same():
    plain, inputs = make_experts("cuda", 256, 384, has_bias=True), routed(1000, "cuda", 256)
    module, fused = converted(plain, fuse=False), converted(plain)
    if not module.float8.is_grouped:
        pytest.skip("this GPU has no grouped GEMM")
    torch.cuda.set_sync_debug_mode("error")
    try:
        grouped, _ = results(module, *inputs), results(fused, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    module.float8 = module.float8._replace(is_grouped=False)
    assert_close(grouped, results(module, *inputs), 33)
