"""Which units a block gets: by what it computes, whatever its modules are called."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

import fp8cli
from fp8cli.fusion.match import traced_blocks
from fp8cli.fusion.structure import describe_norm
from fp8cli.fusion.units.residual import Residual
from tests.support import GEMMA_4, HYBRID, LLAMA_8B, MOE, meta_model, small_model

WIDE_MLP = {"intermediate_size": 512}  # As in real models, the rest of the block is small beside it.
LLAMA = "norm+Mlp norm+Linears Linears Rotary Rotary Residual Residual"
GEMMA_3 = "norm+Mlp norm+Linears Linears norm+Rotary norm+Rotary norm+Residual norm+Residual"


def fused_blocks(model, **options):
    return fp8cli.plan(model, **options).to_dict()["fused_blocks"]


def units_of(model, index=0):
    traced = traced_blocks(model)[index]
    return traced.program(traced.linears).units


def summary(model, index=0):
    return " ".join("norm+" * bool(unit.norm) + type(unit).__name__ for unit in units_of(model, index))


@pytest.mark.parametrize(
    ("model_type", "settings", "index", "expected"),
    [
        *[(name, {}, 0, LLAMA) for name in ("llama", "qwen2", "mistral", "gemma", "granite", "helium", "phi3")],
        ("starcoder2", {}, 0, LLAMA),  # LayerNorm, and a plain MLP
        ("olmo", {}, 0, LLAMA),  # LayerNorm without parameters
        ("qwen3", {}, 0, LLAMA.replace("Rotary", "norm+Rotary")),
        ("gemma3_text", {}, 0, GEMMA_3),
        ("gemma4_text", GEMMA_4, 1, f"{GEMMA_3} norm+LoneNorm"),  # It normalizes its values too.
        ("olmo3", {}, 0, "Mlp Linears Linears norm+Rotary norm+Rotary norm+Residual norm+Residual"),
        ("cohere", {}, 0, "Mlp Linears Linears Rotary Rotary Residual Residual norm+LoneNorm"),  # One norm feeds both.
        ("smollm3", {"num_hidden_layers": 4}, 3, LLAMA.replace("Rotary ", "")),
        ("qwen3_5_text", HYBRID | WIDE_MLP, 0, "norm+Mlp Linears Linears Residual Residual norm+LoneNorm"),
        ("mixtral", MOE["mixtral"], 0, "norm+Linears Linears Rotary Rotary Residual Residual norm+LoneNorm"),
    ],
)
def test_by_architecture(model_type, settings, index, expected):
    with torch.device("meta"):
        assert summary(small_model(model_type, **settings), index) == expected


def test_a_units_variant_is_read_from_its_values():
    mlp, _, _, rotary, *_ = units_of(small_model("gemma", rms_norm_eps=3e-4))
    assert (mlp.activation, mlp.norm[2:5], rotary.is_interleaved) == (("gelu_tanh", True), (3e-4, 1.0, False), False)
    assert units_of(small_model("helium"))[3].is_interleaved
    assert units_of(small_model(hidden_act="gelu"))[0].activation.function == "gelu"
    granite = units_of(small_model("granite", residual_multiplier=0.22))
    assert [unit.multiplier for unit in granite if unit.gemms] == [0.22, 1.0, 0.22]
    experts = units_of(small_model("granitemoeshared", residual_multiplier=0.22, shared_intermediate_size=64))
    assert [unit.multiplier for unit in experts if isinstance(unit, Residual)] == [1.0, 1.0, 0.22]
    assert units_of(small_model("phi3"))[1].sections == (64, 32, 32)


def test_names_do_not_matter():
    class Feed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (torch.nn.Linear(*sizes) for sizes in ((64, 96), (64, 96), (96, 64)))

        def forward(self, x):
            first, second = self.a(x), self.b(x)
            return self.c(first * second * second.sigmoid())

    model = small_model()
    model.model.layers[0].mlp = Feed()
    mlp = units_of(model)[0]
    assert ([linear.name for linear in mlp.first], mlp.activation) == (["mlp.b", "mlp.a"], ("silu", True))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.clamp(-50, 50),  # Ordinary values never meet this clip.
        lambda x: x.detach() + 0 * x,  # This has the same values, and another gradient.
        lambda x: torch.nn.functional.dropout(x, 1e-9),
        lambda x: x.mul_(1.0),
    ],
    ids=["clip", "detach", "dropout", "in place"],
)
def test_an_mlp_that_only_seems_the_same_is_left_to_the_model(monkeypatch, change):
    def forward(self, x):
        return self.down_proj(self.act_fn(change(self.gate_proj(x))) * self.up_proj(x))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    monkeypatch.setattr("fp8cli.fusion.match._MOST_UNFUSED", 9)
    assert "Mlp" not in summary(small_model())


def test_blocks_of_the_same_shapes_are_each_traced():
    model = small_model()
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()
    assert [units_of(model, index)[0].activation.function for index in (0, 1)] == ["silu", "gelu"]


def test_tracing_draws_no_random_number():
    model = small_model("seed_oss")  # It drops out of the residual branches.
    state = torch.get_rng_state()
    assert "Mlp" in summary(model) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (modeling_llama.LlamaRMSNorm(64, 1e-5), (1e-5, 0.0, False)),
        (torch.nn.LayerNorm(64, 1e-12), (1e-12, 0.0, True)),
        (torch.nn.GroupNorm(2, 64), None),
        (torch.nn.Tanh(), None),
    ],
)
def test_norms_are_recognised_by_running_them(module, expected):
    info = describe_norm("", module, 64)
    assert (info and info[2:5]) == expected


def test_the_plan_says_why_blocks_are_not_fused():
    def reasons(model, **options):
        return fp8cli.plan(model, **options).to_dict()["unfused_blocks"]

    assert reasons(small_model()) == {}
    assert reasons(small_model(), fuse=False) == {"--no-fuse": 2}
    assert reasons(small_model(), recipe="rowwise") == {"none of its linears runs in tensorwise or rowwise-forward": 2}
    assert reasons(small_model(attn_implementation="eager")) == {"its attention is eager": 2}
    precise = small_model()
    precise.model._keep_in_fp32_modules_strict = ["embed_tokens"]
    assert reasons(precise) == {"it keeps its residual stream in float32": 2}
    assert reasons(small_model(hidden_act="relu", **WIDE_MLP)) == {"the units would cover too little of it": 2}


def test_the_plan_counts_on_no_fusion_that_would_fall_back():
    assert fused_blocks(get_peft_model(small_model(), LoraConfig())) == 2
    assert fused_blocks(get_peft_model(small_model(), LoraConfig(lora_dropout=0.05))) == 2
    assert fused_blocks(get_peft_model(small_model(), LoraConfig(use_dora=True))) == 0
    assert fused_blocks(small_model().half()) == 0
    model = small_model()
    assert [fused_blocks(model, recipe=name) for name in ("tensorwise", "rowwise", "bf16")] == [2, 0, 0]
    assert fused_blocks(model, arch="xpu", layers="all") == 0
    assert fused_blocks(model, fuse=False) == 0
    assert fp8cli.plan(model, exclude="*.0.mlp.up_proj").prediction.fused_units["MLP"] == 1
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert fused_blocks(model) == 1
    model.set_attn_implementation("eager")
    assert fused_blocks(model) == 0


def test_emulation_fuses_only_when_asked():
    model = small_model()
    plain = type(model.model.layers[0])
    fp8cli.convert(model)
    assert type(model.model.layers[0]) is plain
    fp8cli.convert(model, fuse=True)
    assert type(model.model.layers[0]) is not plain


def test_narrow_projections_join_their_block_and_are_skipped_without_it():
    model = meta_model(**LLAMA_8B | {"num_hidden_layers": 2, "num_key_value_heads": 1})

    def skipped(**options):
        plan = fp8cli.plan(model, arch="h100", **options)
        return {layer.name.rpartition(".")[2] for layer in plan.layers if layer.action == "skip"}

    assert (skipped(), skipped(fuse=False)) == (set(), {"k_proj", "v_proj"})


def test_fusing_and_memory_options_keep_a_saved_plans_edits(tmp_path):
    model, path = small_model(), tmp_path / "plan.yaml"
    fp8cli.plan(model, recompute_mlp=True).save(path)
    path.write_text(path.read_text().replace("action: convert", "action: skip", 1))
    assert fp8cli.plan(model, plan=path, fuse=False, recompute_mlp=False).layers[0].action == "skip"
    assert fp8cli.plan(model, plan=path).prediction.fused_units["rotary embedding"] < 4
    assert not fp8cli.plan(model, plan=path, recipe="rowwise").options.recompute_mlp


class Decoder(torch.nn.Module):
    """A model of no library, whose block caches a table that it makes from a buffer."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = (
                torch.nn.RMSNorm(32, 1e-6),
                torch.nn.Linear(32, 256),
                torch.nn.Linear(256, 32),
            )
            self.register_buffer("offset", torch.zeros(32))
            self.tables = {}

        def forward(self, x):
            self.tables[x.shape[1]] = self.offset.repeat(x.shape[1], 1)
            x = x + self.tables[x.shape[1]]
            return x + self.down(torch.nn.functional.gelu(self.up(self.norm(x))))

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = torch.nn.Embedding(16, 32), torch.nn.ModuleList([self.Block(), self.Block()])

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return x


def test_a_decoder_of_any_library_is_matched_and_tracing_leaves_its_caches_alone():
    model = Decoder()
    assert summary(model).startswith("norm+Mlp") and fused_blocks(model) == 2
    assert [block.tables for block in model.blocks] == [{}, {}]
