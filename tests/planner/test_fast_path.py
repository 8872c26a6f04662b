"""What a plan says of packing and the CUDA graph."""

import pytest

import fp8cli
from tests.support import GEMMA_4, HYBRID, MOE, SMALL, meta_model

DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("model_type", "settings", "why_no_graph", "why_no_packing"),
    [
        ("gemma4_text", GEMMA_4, None, None),
        ("qwen3_5_text", HYBRID, None, None),
        ("mixtral", MOE["mixtral"], None, None),
        ("llama", DYNAMIC_ROPE, "its rotary embedding reads", None),
        ("gpt_oss", MOE["gpt_oss"], None, None),
        ("llama", {"attn_implementation": "eager"}, "builds its own attention mask", "its attention is eager"),
        ("doge", {"keep_window_size": 16}, "builds its own attention mask", "past 16 tokens"),
        ("stablelm", {}, "builds its own attention mask", "does not tell its attention where samples start"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "builds its own", "numbers its own positions"),
        ("mamba", {"num_attention_heads": None}, None, "variable-length attention kernel"),
    ],
)
def test_the_plan_says_why_a_model_is_not_graphed_or_packed(model_type, settings, why_no_graph, why_no_packing):
    prediction = fp8cli.plan(meta_model(model_type, **SMALL | settings), layers="all").prediction
    for feature, reason in ((prediction.cuda_graph, why_no_graph), (prediction.packing, why_no_packing)):
        assert feature.is_used == (reason is None) and (reason or "") in (feature.remark or "")


def test_eager_attention_is_charged_for_its_scores(monkeypatch):
    """On an H200, these four layers peaked at 40.9 GiB with their own attention and unfused experts."""
    monkeypatch.setattr("fp8cli.attention.support.has_sinks", lambda _: False)
    model = meta_model("gpt_oss", num_hidden_layers=4, num_local_experts=32)
    assert fp8cli.plan(model, arch="h200", tokens=4096, fuse=False).prediction.memory_gib == pytest.approx(
        40.9, rel=0.1
    )
