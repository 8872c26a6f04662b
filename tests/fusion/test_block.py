import copy
import functools
import math
import pickle
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint

import fp8cli
from fp8cli.conversion.apply import apply_plan
from fp8cli.float8 import scaled_mm
from fp8cli.float8.observers import observe_float8
from fp8cli.fusion import block as fused_block
from fp8cli.fusion import gathering, numeric_check, projection
from fp8cli.kernels.cast import stacked
from fp8cli.kernels.fused import activation
from fp8cli.kernels.lora import adapted_gate
from tests.support import GEMMA_4, HYBRID, ScaledMmCalls, float8_names, small_model, small_moe, sqnr

# Between them, these have every variant of every unit, except the residual add's multiplier.
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "query_pre_attn_scalar": 24},
    "gemma4_text": GEMMA_4,
    "granite": {"residual_multiplier": 0.22, "logits_scaling": 4.0, "attention_multiplier": 0.2, "mlp_bias": True},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo3": {},
    "glm4": {},
    "starcoder2": {},
    "phi": {"hidden_act": "gelu"},
    "qwen3_5_text": HYBRID,
}
# Each is a kernel's tile and a half wide.
WIDTHS = {"hidden_size": 96, "intermediate_size": 208, "head_dim": 24, "initializer_range": 0.05}


def build(model_type="llama", device="cpu", dtype=None, **changes):
    model = small_model(model_type, **WIDTHS | changes)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide a misplaced one
            parameter.data += torch.randn_like(parameter) / 4
        if model_type == "gemma4_text" and name.endswith("q_norm.weight"):  # Gemma 4 learns its attention's scale here.
            parameter.data /= 5
    return model.to(device, dtype or (torch.bfloat16 if device == "cuda" else torch.float32))


def fuse(model, **options):
    return fp8cli.convert(model, fuse=True, layers="all", head="bf16", **options)


def ran_fused(model):
    """Since the last time it was asked."""
    blocks = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
    return [vars(block).pop("ran_fused", False) for block in blocks]


def results(model, tokens=(3, 37), seed=1, **inputs):
    ids = torch.randint(257, tokens, generator=torch.Generator().manual_seed(seed)).to(model.device)
    model.zero_grad()
    output = model(input_ids=ids, labels=ids, **inputs)
    output.loss.backward()
    return {"logits": output.logits} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def without_rounding(monkeypatch):
    """Let float32 stand in for float8 in the units, so that no fault can hide in its noise."""

    def gemm(a, b, formats, spec, rows, dtype, bias, fast):
        return torch.nn.functional.linear(a[0] * a[1], b[0] * b[1], bias)

    for module in (stacked, adapted_gate):
        monkeypatch.setattr(module, "quantized", lambda x, *_: (x.float(), torch.ones(())))
    for module in (stacked, activation):
        monkeypatch.setattr(module, "cast_reference", lambda x, *_: (x, x.t(), torch.ones(())))
    monkeypatch.setattr(projection, "scaled_gemm", gemm)


def tile_mlps(model, tokens):
    for block in model.modules():
        if isinstance(block, fused_block.FusedBlock):
            block.float8_fusion = block.float8_fusion._replace(recomputes_mlp=True, mlp_tile=tokens)


def assert_as_accurate_as_plain_float8(model, run=results, **options):
    exact = run(model)
    fp8cli.convert(model, fuse=False, layers="all", head="bf16", **options)
    plain = run(model)
    fuse(model, **options)
    fused = run(model)
    assert ran_fused(model) == [True, True]
    ratios = {name: (sqnr(fused[name], exact[name]), sqnr(plain[name], exact[name])) for name in exact}
    assert {name: pair for name, pair in ratios.items() if not pair[0] > max(pair[1] - 4, 8)} == {}
    assert sum(ours - theirs for ours, theirs in ratios.values()) / len(ratios) > -0.75
    assert [name for name in exact if fused[name].dtype != exact[name].dtype] == []


@pytest.mark.parametrize(
    ("model_type", "recipe"),
    [*((name, "tensorwise") for name in list(FAMILIES)[:4]), *((name, "rowwise-forward") for name in FAMILIES)],
)
def test_fused_blocks_are_as_accurate_as_plain_float8(device, model_type, recipe):
    def run(model):
        """One batch measures the error of a norm's 24 weights only to about 1.3 dB, so a GPU has time for four."""
        batches = [results(model, seed=seed) for seed in range(1, 5 if device == "cuda" else 2)]
        return {name: torch.stack([batch[name] for batch in batches]) for name in batches[0]}

    assert_as_accurate_as_plain_float8(build(model_type, device, **FAMILIES[model_type]), run, recipe=recipe)


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize("has_adapters", [False, True])
def test_without_rounding_every_gradient_is_the_blocks_own(monkeypatch, model_type, has_adapters):
    model = build(model_type, **FAMILIES[model_type] or {"attention_bias": True, "mlp_bias": True})
    if has_adapters:
        targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "qkv_proj", "in_proj_z", "c_fc", "fc1"]
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, target_modules=targets, init_lora_weights=False))
    exact = results(model)
    gates = {"exclude": "*.in_proj_[ab]"} if model_type == "qwen3_5_text" else {}  # They are in no unit.
    fuse(model, recompute_mlp=model_type in ("qwen3", "starcoder2"), **gates)
    without_rounding(monkeypatch)
    fused = results(model)
    assert ran_fused(model) == [True, True]
    assert {name: ratio for name in exact if (ratio := sqnr(fused[name], exact[name])) < 90} == {}


@pytest.mark.parametrize(("rank", "tile"), [(32, None), (32, 48), (33, None), (33, 48)])
def test_adapters_have_pefts_gradients_on_both_sides_of_the_ranks_that_the_gate_takes(monkeypatch, rank, tile):
    model = get_peft_model(build(), LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False))
    exact, calls, activate = results(model), [], adapted_gate.activate
    fuse(model)
    if tile:
        tile_mlps(model, tile)
    without_rounding(monkeypatch)
    monkeypatch.setattr(adapted_gate, "activate", lambda *args: calls.append(1) or activate(*args))
    fused = results(model)
    assert {name: ratio for name in exact if (ratio := sqnr(fused[name], exact[name])) < 90} == {}
    assert len(calls) == (rank == 32) * 2 * (3 if tile else 1)  # The backward pass never repeats it.


def test_repeating_a_scale_for_each_row_changes_no_gradient(device, monkeypatch):
    model = build(device=device, dtype=torch.bfloat16)
    fuse(model)
    if model.model.layers[0].float8_fusion.spec.arch != "sm90":
        pytest.skip("this is for Hopper")
    expected, shapes, gemm = results(model), set(), projection.scaled_gemm
    monkeypatch.setattr(scaled_mm, "_ROW_SCALES_FROM", 0)
    monkeypatch.setattr(scaled_mm, "rowwise_runs_in_cublas", lambda: True)
    monkeypatch.setattr(projection, "scaled_gemm", lambda a, *args: shapes.add(a[1].ndim) or gemm(a, *args))
    actual = results(model)
    assert shapes == {2} and min(sqnr(actual[name], expected[name]) for name in expected) > 25


@pytest.mark.parametrize("model_type", ["llama", "olmo3", "starcoder2"])
def test_a_tiled_mlp_has_the_gradients_of_a_whole_one(monkeypatch, model_type):
    model = build(model_type)
    exact = results(model)
    fuse(model)
    tile_mlps(model, 48)
    without_rounding(monkeypatch)
    tiled = results(model)
    assert {name: ratio for name in exact if (ratio := sqnr(tiled[name], exact[name])) < 90} == {}


@pytest.mark.parametrize("mode", ["whole", "tiled", "checkpointed"])
def test_adapters_with_dropout_are_pefts_own_under_the_same_masks(monkeypatch, mode):
    settings = LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    model, masks = get_peft_model(build(), settings).train(), {}
    exact, draw = copy.deepcopy(model), gathering._adapters

    def recording(wrappers, *args):
        adapters = draw(wrappers, *args)
        for wrapper, (_, mask) in zip(wrappers, adapters["lora_masks"] or (), strict=False):
            masks.setdefault(wrapper, mask)
        return adapters

    monkeypatch.setattr(gathering, "_adapters", recording)
    fuse(model)
    if mode == "tiled":
        tile_mlps(model, 48)
    for block in model.get_decoder().layers if mode == "checkpointed" else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    without_rounding(monkeypatch)
    fused = results(model)
    assert ran_fused(model) == [True, True] and len({int(mask.seed) for mask in masks.values()}) == 14
    for ours, theirs in zip(model.modules(), exact.modules(), strict=True):
        if mask := masks.get(ours):
            theirs.lora_dropout["default"].forward = lambda x, mask=mask: mask.applied(x.flatten(0, 1)).view_as(x)
    expected = results(exact)
    assert {name: ratio for name in expected if (ratio := sqnr(fused[name], expected[name])) < 90} == {}
    assert torch.equal(results(model.eval())["logits"], results(model)["logits"])


def test_a_checkpointed_block_does_not_run_a_recomputed_mlp_a_third_time():
    def gemms(recompute_mlp):
        model = build()
        fuse(model, recipe="tensorwise", recompute_mlp=recompute_mlp)
        for block in model.model.layers:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        with ScaledMmCalls() as calls:
            results(model)
        return len(calls.calls)

    assert gemms(recompute_mlp=True) == gemms(recompute_mlp=False) - 2  # Each block's down GEMM runs only once.


def test_a_multiplier_that_no_gemm_can_take_stays_with_the_residual_add():
    """The multiplier is on the sum of the experts and a shared MLP."""
    model = build("granitemoeshared", residual_multiplier=0.22, shared_intermediate_size=208, num_local_experts=2)
    assert_as_accurate_as_plain_float8(model, exclude="*.block_sparse_moe.*")


def test_float32_weights_and_adapters_under_autocast(device):
    def run(model):
        with torch.autocast(device, torch.bfloat16):
            return results(model)

    assert_as_accurate_as_plain_float8(build("qwen3", device, torch.float32), run)
    adapters = LoraConfig(r=64, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    assert_as_accurate_as_plain_float8(get_peft_model(build("qwen2", device, torch.bfloat16), adapters), run)


def test_padded_rows_and_positions_of_their_own(device):
    mask = (torch.arange(37) >= torch.tensor([[0], [1], [1]])).long().to(device)
    positions = (torch.arange(37) * torch.tensor([[1], [3], [7]])).to(device)
    assert_as_accurate_as_plain_float8(
        build(device=device), lambda model: results(model, attention_mask=mask, position_ids=positions)
    )


def test_linears_that_share_an_input_share_their_gemms_and_every_layer_is_seen():
    model = build()
    fuse(model, recipe="tensorwise")
    with ScaledMmCalls() as calls, observe_float8() as seen:
        results(model)
    assert len(calls.calls) == 2 * (4 * 3 + 1)  # The value has a forward GEMM of its own.
    assert seen == {model.get_submodule(name).weight.data_ptr() for name in float8_names(model)}


def test_frozen_weights_get_no_gemm_and_no_gradient():
    model = build()
    fuse(model, recipe="tensorwise")
    whole = results(model)
    for block in model.model.layers:
        for module in (block.self_attn, block.mlp.up_proj, block.input_layernorm):
            module.requires_grad_(False)
    with ScaledMmCalls() as calls:
        partial = results(model)
    assert len(calls.calls) == 2 * (4 * 2 + 1 + 2)
    assert_equal(partial, {name: whole[name] for name in partial})
    assert model.model.layers[0].mlp.up_proj.weight.grad is None


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "mlp"])
@pytest.mark.parametrize("model_type", ["qwen3", "olmo3"])
def test_recomputation_changes_no_bit(device, model_type, way):
    model = build(model_type, device).train()
    fuse(model)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = results(model)
        fuse(model, recompute_mlp=way == "mlp")
        if way != "mlp":
            model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
        calls = []
        model.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
        assert_equal(results(model), expected)
    assert calls and ran_fused(model) == [True, True]


def saved_by_a_block(model_type, **options):
    model, storages = build(model_type, dtype=torch.bfloat16), {}
    fp8cli.convert(model, **options)
    block, x = model.model.layers[0], torch.randn(1, 512, 96, dtype=torch.bfloat16, requires_grad=True)
    angles = tuple(torch.rand(2, 1, 512, 24, dtype=torch.bfloat16).unbind())

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(x, position_embeddings=angles)
    return [x for x in storages.values() if not isinstance(x, torch.nn.Parameter)]


def test_what_a_block_saves():
    def saved_bytes(**options):
        return sum(x.untyped_storage().nbytes() for x in saved_by_a_block("llama", **options))

    fused, gate_and_up = saved_bytes(fuse=True), 512 * 2 * 208 * 2
    assert fused < 0.5 * saved_bytes(fuse=False)
    row_statistics, amaxes = 2 * 512 * 4, 4 * 16
    assert fused - saved_bytes(recompute_mlp=True) == gate_and_up + row_statistics + amaxes


@pytest.mark.parametrize(("model_type", "copies"), [("llama", 0), ("olmo3", 2)])
def test_only_a_residual_stream_without_a_norm_is_saved_in_float8(model_type, copies):
    assert [x.shape for x in saved_by_a_block(model_type, fuse=True) if x.itemsize == 1] == [(96, 512)] * copies


def test_generating_with_a_cache(device):
    model, ids = build(device=device).eval(), torch.randint(256, (2, 9), device=device)
    fuse(model, recipe="rowwise-forward")
    with torch.inference_mode():
        whole = model(ids, use_cache=False).logits[:, -1]
        cache = model(ids[:, :-1], use_cache=True).past_key_values
        assert cache.get_seq_length() == 8
        assert sqnr(model(ids[:, -1:], past_key_values=cache).logits[:, -1], whole) > 22
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (2, 12)
    assert ran_fused(model) == [True, True]


def test_fusing_keeps_the_model_and_reverts():
    model = build()
    parameters, keys, classes = list(model.parameters()), list(model.state_dict()), list(map(type, model.modules()))
    exact = results(model)
    fuse(model)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True)) and list(model.state_dict()) == keys
    assert isinstance(model.model.layers[0], classes[4]) and type(model.model.layers[0]).__name__ == "LlamaDecoderLayer"
    expected = results(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        ran_fused(other)
        assert_equal(results(other), expected)
        assert ran_fused(other) == [True, True]
    model.model.layers[1].forward = model.model.layers[1].forward  # as wrappers hold it
    fp8cli.revert(model)
    assert list(map(type, model.modules())) == classes
    assert_equal(results(model), exact)


def test_the_next_pass_sees_a_changed_weight():
    model = build()
    fuse(model)
    before = results(model)["logits"]
    model.model.layers[0].mlp.up_proj.weight.data.neg_()
    assert sqnr(results(model)["logits"], before) < 10


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.gate_proj", "post_attention_layernorm"])
def test_what_is_not_finite_stays_visible(device, name, bad):
    model = build(device=device)
    fuse(model)
    model.model.layers[1].get_submodule(name).weight.data.view(-1)[5] = bad
    assert not results(model)["model.layers.0.mlp.up_proj.weight"].isfinite().any()


def test_zeros_give_zeros(device):
    model = build(device=device)
    fuse(model)
    model.model.embed_tokens.weight.data.zero_()
    actual = results(model)
    assert not actual["logits"].any() and all(tensor.isfinite().all() for tensor in actual.values())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_blocks_stay_fused_while_transformers_collects_their_outputs(device, checkpointed):
    # Each token takes all four experts, so that rounding cannot send it to others.
    exact = small_moe(output_router_logits=True, num_experts_per_tok=4, initializer_range=0.1).to(device)
    model, ids = copy.deepcopy(exact), torch.randint(256, (2, 24), device=device)
    model(ids)  # This installs the hooks, as a trainer's first evaluation does.
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert fuse(model).prediction.fused_blocks == 2
    actual, expected = (x(ids, output_hidden_states=True, use_cache=False) for x in (model, exact))
    assert ran_fused(model) == [True, True]
    for name in ("router_logits", "hidden_states"):
        assert sqnr(torch.stack(actual[name]), torch.stack(expected[name])) > 18
    for output in (actual, expected):
        output.router_logits[1].square().sum().backward()
    assert sqnr(*(x.model.layers[0].self_attn.v_proj.weight.grad for x in (model, exact))) > 12


def test_a_block_that_differs_from_the_planned_one_is_not_left_unfused_quietly(caplog):
    model = build()
    plan = fuse(copy.deepcopy(model))
    add_hook(model)
    assert fuse(model).prediction.fused_blocks == 1 and "slower than predicted" not in caplog.text
    apply_plan(model, plan)
    assert "are not fused, and so are slower than predicted: its Float8Linear has a hook" in caplog.text


def add_hook(model):
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _module, _inputs, output: 2 * output)


def replace_forward(model):
    model.model.layers[0].input_layernorm.forward = lambda x: x


def replace_module(model):
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()


def revert_a_layer(model):
    fp8cli.revert(model.model.layers[0].self_attn.k_proj)


def load_earlier_settings(model):
    """The file is a block's `float8_fusion`, from the last release that fused whole Llama blocks."""
    earlier = pickle.loads(Path(__file__).with_name("llama-block-fusion.pickle").read_bytes())
    vars(model.model.layers[0])["float8_fusion"] = earlier


def add_adapters(**settings):
    def add(model):
        torch.manual_seed(0)
        get_peft_model(model, LoraConfig(target_modules=r".*\.0\..*q_proj", **settings)).train()

    return add


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_hook, "its Float8Linear has a hook"),
        (replace_forward, "the forward of its LlamaRMSNorm has been replaced"),
        (replace_module, "its modules have been replaced"),
        (revert_a_layer, "do not all run in the same float8"),
        (load_earlier_settings, "an earlier release fused it"),
        (add_adapters(lora_dropout=1.0), "dropout is unusual"),
        (add_adapters(use_dora=True), "not one plain LoRA"),
    ],
)
def test_a_block_that_was_changed_afterwards_runs_as_written_and_says_so(caplog, change, reason):
    fused_block._say_once.cache_clear()
    outputs = []
    for fuses in (False, True):
        model = build()
        fp8cli.convert(model, fuse=fuses)
        change(model)
        model.model.layers[0].register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
        results(model)
    assert ran_fused(model) == [False, True] and torch.equal(*outputs)
    assert reason in caplog.text


@pytest.mark.parametrize(
    "later",
    [
        lambda mlp, x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x) - 1) * mlp.up_proj(x)),
        lambda mlp, x: mlp.down_proj(mlp.act_fn(gate := mlp.gate_proj(x)) * mlp.up_proj(x)) + gate[..., :96],
    ],
    ids=["another formula", "another reader"],
)
def test_a_forward_that_leaves_its_traced_path_still_gives_its_own_result(monkeypatch, caplog, later):
    fused_block._say_once.cache_clear()
    model = build()
    exact, before = copy.deepcopy(model), results(model)
    fuse(model)
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", later)
    expected, actual = results(exact), results(model)
    assert sqnr(before["logits"], expected["logits"]) < 8 and sqnr(actual["logits"], expected["logits"]) > 20
    assert min(sqnr(actual[name], expected[name]) for name in expected) > 12
    assert "does not run as it was traced" in caplog.text


@pytest.mark.slow
def test_a_compiler_gets_the_plain_layers_in_one_graph():
    model = build()
    fp8cli.convert(model, fuse=False)
    expected = results(model, use_cache=False)
    fp8cli.convert(model, fuse=True)
    for block in model.model.layers:
        block.compile(backend="eager", fullgraph=True)
    assert_equal(results(model, use_cache=False), expected)


def record_graph(graphs, graph, _inputs):
    graphs.append(graph)
    return graph


@pytest.mark.parametrize("whole_model", [False, True])
def test_a_compiler_that_may_break_its_graph_gets_the_fused_blocks(device, whole_model):
    model, graphs = build(device=device, num_hidden_layers=10), []
    fuse(model)
    expected = results(model, use_cache=False)
    ran_fused(model)
    backend = functools.partial(record_graph, graphs)
    for module in [model] if whole_model else model.model.layers:
        module.compile(backend=backend)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        actual = results(model, use_cache=False)
    assert ran_fused(model) == [True] * 10 and bool(graphs) == whole_model
    assert min(sqnr(actual[name], expected[name]) for name in expected) > (90 if device == "cpu" else 15)


def test_a_block_that_cannot_run_fused_is_still_compiled():
    model, graphs = build(), []
    fuse(model)
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda *_: None)
        block.compile(backend=functools.partial(record_graph, graphs))
    results(model, use_cache=False)
    assert ran_fused(model) == [False, False] and "autograd_function_apply" in "".join(graph.code for graph in graphs)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:flex_attention called without torch.compile")
def test_flex_attention_still_compiles_inside_a_fused_block():
    model = build(device="cuda", head_dim=32)
    fuse(model)
    expected = results(model, (2, 128), use_cache=False)
    model.set_attn_implementation("flex_attention")
    ran_fused(model)
    actual = results(model, (2, 128), use_cache=False)
    assert ran_fused(model) == [True, True] and min(sqnr(actual[name], expected[name]) for name in expected) > 12


def test_kernels_that_give_wrong_numbers_are_not_used(pretend_gpu, monkeypatch, caplog):
    pretend_gpu("NVIDIA H100", "sm90")
    monkeypatch.setattr(numeric_check, "_check", functools.cache(numeric_check._check.__wrapped__))
    model = build()
    fuse(model)
    results(model)
    assert ran_fused(model) == [True, True]

    right = stacked.cast_transposed
    monkeypatch.setattr(stacked, "cast_transposed", lambda parts, *rest: right(parts[::-1], *rest))
    numeric_check._check.cache_clear()
    fuse(model)
    results(model)
    assert ran_fused(model) == [False, False] and len(float8_names(model)) == 14
    assert (
        "are not fused, and so are slower than predicted: in its MLP, the gradient of input 0 is off by" in caplog.text
    )
