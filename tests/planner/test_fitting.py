"""What `--max-memory` chooses."""

import json
from itertools import pairwise

import pytest

import fp8cli
from fp8cli.errors import UsageError
from fp8cli.plans.savings import Savings
from tests.support import LLAMA_8B, meta_model, small_model


@pytest.fixture(scope="module")
def llama():
    return meta_model(**LLAMA_8B | {"num_hidden_layers": 8})


def predicted(model, limit, **options):
    return fp8cli.plan(model, arch="h100", max_memory=limit, **options).prediction


def test_a_lower_limit_is_kept_and_is_never_faster(llama):
    steps = [predicted(llama, limit, lora=16, tokens=32768) for limit in (80, 38, 32, 24, 16, 12, 10)]
    assert all(x.fit.shortfall is None and x.memory_gib <= x.fit.limit_gib for x in steps)
    assert all(more.speedup >= less.speedup and more.memory_gib >= less.memory_gib for more, less in pairwise(steps))
    assert (steps[0].fit.savings, steps[0].caches_casts, steps[0].fit.is_chosen) == (Savings(), True, False)
    assert 0 < steps[2].fit.savings.recomputed_mlps < 8 and not steps[2].fit.savings.checkpointed_blocks
    assert steps[-1].fit.savings.offloads_activations and steps[-1].fit.savings.mlp_tile
    assert steps[-1].footprint.host_gib >= 2 and steps[-1].cuda_graph.remark


def test_only_as_many_moments_go_to_the_host_as_must(llama):
    roomy, tight = (predicted(llama, limit, tokens=2048) for limit in (19, 13))
    assert 0 < roomy.fit.savings.host_moments < tight.fit.savings.host_moments <= 1


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"lora": 16, "limit": 5.5}, "It would fit with --lora-base fp8"), ({"limit": 5}, "add --lora RANK")],
)
def test_what_changes_the_numerics_is_named_and_not_taken(llama, options, remedy):
    prediction = predicted(llama, tokens=2048, **options)
    assert remedy in prediction.fit.shortfall and prediction.fit.least_gib > options["limit"]
    assert predicted(llama, **options | {"limit": prediction.fit.least_gib * 1.001}, tokens=2048).fit.shortfall is None


def test_8_bit_moments_are_named_where_the_host_has_no_room_for_whole_ones(llama, pretend_gpu, monkeypatch):
    pretend_gpu("NVIDIA H100", "sm90")
    monkeypatch.setattr("fp8cli.planner.cost.host_memory", lambda: 5 * 2**30)
    prediction = predicted(llama, 14, tokens=2048)
    assert "It would fit with --optimizer adamw-8bit" in prediction.fit.shortfall and prediction.footprint.host_gib <= 4
    assert predicted(llama, 14, tokens=2048, optimizer="adamw-8bit").fit.shortfall is None


def test_a_flag_is_kept_and_spare_memory_is_spent_only_under_a_limit(llama):
    assert predicted(llama, 80, lora=16, activation_checkpointing=True).fit.savings[:2] == (8, True)
    assert predicted(llama, 80, lora=16, recompute_mlp=True).fit.savings.recomputed_mlps == 8


def test_inspect_takes_the_cards_memory_by_default_and_hands_the_limit_on(fp8, tmp_path, llama):
    llama.config.save_pretrained(tmp_path / "model")
    flags = ("inspect", "model", "--arch", "h100", "--lora", 16)
    memory = json.loads(fp8(*flags, "--tokens", 2**16 + 2**15, "--json").stdout)["memory"]
    assert memory["fits"] and memory["recomputed_mlps"] and memory["limit_gib"] == 78.5
    memory = json.loads(fp8(*flags, "--activation-checkpointing", "--json").stdout)["memory"]
    assert memory["checkpointed_blocks"] == 8 and not (memory["keeps_attention"] or memory["caches_casts"])
    shown = fp8(*flags, "--max-memory", 13).stdout
    assert "For 13 GiB: the MLP recomputed in" in shown and "--max-memory 13" in shown


def test_a_loop_that_is_not_ours_refuses_a_limit():
    with pytest.raises(UsageError, match="needs the training loop of fp8 train"):
        fp8cli.convert(small_model(), max_memory=10)
