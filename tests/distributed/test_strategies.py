import json
import sys

import pytest
import torch
import transformers

from tests.distributed import on_ranks
from tests.distributed.comparing import assert_same_course, assert_same_weights, tensors_in
from tests.distributed.on_ranks import take_facts
from tests.launching import launch
from tests.support import read_run, save_folder, small_model, small_moe, write_records

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("strategy", "size", "machines"), [("ddp", 2, 1), ("fsdp", 2, 1), ("fsdp", 3, 1), ("hsdp", 4, 2)]
)
@pytest.mark.parametrize(("recipe", "tolerance"), [("auto", 1e-2), ("bf16", 1e-5)])
def test_the_data_and_the_loss_do_not_depend_on_the_ranks(
    fp8, ranks, train, chats, tmp_path, strategy, size, machines, recipe, tolerance
):
    command = [*train, "--recipe", recipe, "--eval-data", chats]
    fp8(*command, "-o", "one")
    result = ranks(size, *command, "--strategy", strategy, "-o", "run", machines=machines, prepare=on_ranks.watch_steps)
    assert_same_course(tmp_path / "run", tmp_path / "one", tolerance)
    (record, metrics), (alone, _) = read_run(tmp_path / "run"), read_run(tmp_path / "one")
    assert record["data"]["rows"] % 6 % size, "some rank must have been left without a row"
    assert metrics[-1]["loss"] < 0.9 * metrics[0]["loss"]
    assert record["initial_eval_loss"] == pytest.approx(alone["initial_eval_loss"], rel=1e-6)
    assert record["eval_loss"] == pytest.approx(alone["eval_loss"], rel=tolerance)
    shards = {"ddp": 1, "fsdp": size, "hsdp": 2}[strategy]
    facts = {"world_size": size, "strategy": strategy, "shards": shards, "fp8_layers": alone["fp8_layers"]}
    assert record.items() >= facts.items()
    seen = take_facts(tmp_path, size - 1)[0]
    assert (seen["world"], seen["all_sharded"]) == (size, strategy != "ddp")
    assert (seen["wrapper"] == "DistributedDataParallel") == (strategy == "ddp")
    assert result.said.count("Trained with") == 1 and not any(result.others)
    if recipe == "bf16":
        assert_same_weights(tmp_path / "run", tmp_path / "one")


def test_converted_weights_are_gathered_in_half_the_bytes_after_one_reduction(ranks, train, chat_folder, tmp_path):
    seen = {}
    for flag in ("--float8-all-gather", "--no-float8-all-gather"):
        ranks(
            2,
            *train,
            "--steps",
            1,
            "--strategy",
            "fsdp",
            flag,
            "-o",
            flag[2:],
            prepare=on_ranks.watch_steps_in_bfloat16,
        )
        (seen[flag],) = take_facts(tmp_path)
    sizes = {key: tensor.numel() for key, tensor in tensors_in(chat_folder).items()}
    converted = sum(size for key, size in sizes.items() if key.endswith("_proj.weight"))
    norms = sum(size for key, size in sizes.items() if "layernorm" in key)
    # In each of three passes, blocks are gathered twice and the rest once.
    padding = 2 * 64  # a row of the embedding and of the head, as 257 is odd
    others = 3 * 2 * (sum(sizes.values()) + padding - converted + norms)
    on, off = (facts["gathered_bytes"] - others for facts in seen.values())
    assert (on, off) == (3 * 2 * converted, 3 * 2 * converted * 2)
    assert [facts["amax_reductions"] for facts in seen.values()] == [1, 0]
    assert [read_run(tmp_path / flag[2:])[0]["fp8_gathered_layers"] for flag in seen] == [14, 0]


@pytest.mark.parametrize(
    ("kind", "flags", "gathered", "tolerance"),
    [
        ("uneven", [], 14, 0),
        ("uneven", ["--recipe", "rowwise", "--cpu-offload"], 14, 0),
        ("gpt2", ["--recipe", "rowwise"], 8, 0),
        ("llama", ["--fuse"], 14, 0),
        ("llama", ["--fuse", "--lora", 2], 14, 0),
        ("llama", ["--recipe", "tensorwise", "--recompute-mlp", "--head", "fp8", "--arch", "gfx942"], 15, 0),
        # One gather cannot serve a repeated forward pass and a backward pass that is scaled otherwise.
        ("llama", ["--fuse", "--activation-checkpointing"], 14, 2e-3),
    ],
)
def test_float8_all_gather_changes_no_result(ranks, llama_folder, data, tmp_path, kind, flags, gathered, tolerance):
    changes = {"head_dim": ..., "num_key_value_heads": ...} if kind == "gpt2" else {}
    folder = llama_folder if kind == "uneven" else save_folder(small_model(kind, **changes), tmp_path / "model")
    command = ["train", folder, "--data", data, "--batch-size", 1, "--steps", 4, "--lr", 3e-3, "--strategy", "fsdp"]
    for name, flag in (("on", "--float8-all-gather"), ("off", "--no-float8-all-gather")):
        ranks(3, *command, *flags, flag, "--eval-data", data, "-o", name, prepare=on_ranks.watch_steps)
    (on, _), (off, _) = read_run(tmp_path / "on"), read_run(tmp_path / "off")
    assert (on["fp8_gathered_layers"], on["fused_blocks"]) == (gathered, 2 * (kind == "llama"))
    assert_same_course(tmp_path / "on", tmp_path / "off", tolerance)
    assert on["eval_loss"] == pytest.approx(off["eval_loss"], rel=tolerance, abs=0)
    if "--lora" in flags:
        steps = take_facts(tmp_path, 2)[:4]
        assert steps[0]["least_held"] == 0, "two rows of an adapter leave the third shard empty"
        assert [facts["amax_reductions"] for facts in steps] == [1, 0, 0, 0], "the base is frozen"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--recipe", "blockwise"], "and 13 more: blockwise scales are made from the gathered weight"),
        (["--head", "fp8"], "Not so for lm_head: the weight is tied"),
    ],
)
def test_a_layer_that_cannot_be_gathered_in_float8_says_so(fp8, ranks, llama_folder, data, tmp_path, flags, message):
    command = ["train", llama_folder, "--data", data, "--batch-size", 1, "--global-batch-size", 2, "--steps", 2, *flags]
    fp8(*command, "-o", "one")
    assert message in ranks(2, *command, "--strategy", "fsdp", "-o", "run").said
    assert_same_course(tmp_path / "run", tmp_path / "one", 1e-2)


@pytest.mark.parametrize(("strategy", "size"), [("ddp", 3), ("hsdp", 4)])
def test_replicas_stay_bit_identical_under_stochastic_rounding(ranks, train, chat_folder, tmp_path, strategy, size):
    machines = 2 if strategy == "hsdp" else 1
    ranks(size, *train, "--strategy", strategy, "-o", "run", machines=machines, prepare=on_ranks.keep_state_in_bfloat16)
    first, second = (torch.load(tmp_path / f"state-{rank}.pt") for rank in (0, 2))
    assert {tensor.dtype for tensor in first} == {torch.bfloat16} and all(tensor.any() for tensor in first)
    assert all(map(torch.equal, first, second))


def test_a_shard_is_rounded_as_the_whole_tensor_is(ranks, train, tmp_path):
    """With two ranks and no clipping, both strategies add up the same gradients."""
    command = [*train, "--global-batch-size", 2, "--clip", 0]
    for strategy in ("ddp", "fsdp"):
        ranks(2, *command, "--strategy", strategy, "-o", strategy, prepare=on_ranks.in_bfloat16)
    whole, sharded = tensors_in(tmp_path / "ddp"), tensors_in(tmp_path / "fsdp")
    assert len(whole) == 21 and all(torch.equal(tensor, sharded[key]) for key, tensor in whole.items())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_compiled_blocks_train_on_several_ranks(fp8, ranks, llama_folder, data, tmp_path, strategy):
    command = ["train", llama_folder, "--data", data, "--batch-size", 1, "--global-batch-size", 4, "--steps", 3]
    fp8(*command, "--lr", 3e-3, "-o", "one")
    ranks(2, *command, "--lr", 3e-3, "--strategy", strategy, "--compile", "-o", "run")
    assert_same_course(tmp_path / "run", tmp_path / "one", 1e-2)
    assert read_run(tmp_path / "run")[0]["fp8_layers"] == 15


def other_model(kind):
    sizes = {"vocab_size": 257, "pad_token_id": 256}
    if kind == "t5":
        config = transformers.T5Config(
            d_model=32, d_ff=48, d_kv=8, num_heads=4, num_layers=2, decoder_start_token_id=256, **sizes
        )
        return transformers.T5ForConditionalGeneration(config)
    if kind == "bert":
        config = transformers.BertConfig(
            hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=2, **sizes
        )
        return transformers.BertForSequenceClassification(config)
    if kind == "mixtral":
        return small_moe(output_router_logits=True, router_aux_loss_coef=0.5)
    return small_model(kind)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("t5", []), ("bert", []), ("bert", ["--lora", 2]), ("llama", ["--task", "classification"]), ("mixtral", [])],
)
def test_other_models_are_loaded_trained_and_saved_alike_when_sharded(fp8, ranks, tmp_path, kind, flags):
    """Shared embeddings; a head that is loaded, copied or new; and experts, whose files have another layout."""
    folder = save_folder(other_model(kind), tmp_path / "model", pad_token="<eos>")
    rows = [{"text": f"Day {day}.", "label": day % 2} for day in range(7)]
    if kind in ("t5", "mixtral"):
        rows = [{"prompt": row["text"], "completion": "Rain" * (1 + row["label"])} for row in rows]
    data = write_records(tmp_path / "rows.jsonl", rows)
    command = ["train", folder, "--data", data, "--eval-data", data, "--seq-len", 24, "--recipe", "bf16", *flags]
    command += ["--batch-size", 1, "--global-batch-size", 3, "--lr", 1e-3]
    fp8(*command, "-o", "one")
    ranks(3, *command, "--strategy", "fsdp", "-o", "run")
    assert_same_course(tmp_path / "run", tmp_path / "one", 1e-4)
    assert_same_weights(tmp_path / "run", tmp_path / "one")
    (record, _), (alone, _) = read_run(tmp_path / "run"), read_run(tmp_path / "one")
    for name in ("model_fingerprint", "packing", "fused_loss", "eval_accuracy"):
        assert record.get(name) == alone.get(name)
    ours, theirs = (tmp_path / name / f"{'adapter_' * ('--lora' in flags)}config.json" for name in ("run", "one"))
    assert {k: sorted(v) if isinstance(v, list) else v for k, v in json.loads(ours.read_text()).items()} == {
        k: sorted(v) if isinstance(v, list) else v for k, v in json.loads(theirs.read_text()).items()
    }


def test_float8_experts_train_alike_when_sharded(fp8, ranks, data, tmp_path):
    """Four experts over three ranks leave the last none."""
    folder = save_folder(other_model("mixtral"), tmp_path / "model")
    command = ["train", folder, "--data", data, "--steps", 3, "--batch-size", 1, "--global-batch-size", 3, "--lr", 1e-3]
    fp8(*command, "-o", "one")
    assert "it is stacked experts" in ranks(3, *command, "--strategy", "fsdp", "-o", "run").said
    assert_same_course(tmp_path / "run", tmp_path / "one", 1e-2)
    assert read_run(tmp_path / "run")[0]["fp8_layers"] == 11


def test_parameters_of_another_dtype_stay_whole_and_are_trained(ranks, data, tmp_path):
    """Ernie keeps its routers in float32."""
    model = small_model("ernie4_5_moe", moe_num_experts=4, moe_k=2, moe_intermediate_size=32, pad_token_id=256)
    command = ["train", save_folder(model, tmp_path / "model"), "--data", data, "--batch-size", 1, "--steps", 3]
    command += ["--lr", 3e-3, "--clip", 0, "--recipe", "bf16"]
    for strategy in ("ddp", "fsdp"):
        result = ranks(2, *command, "--strategy", strategy, "-o", strategy, prepare=on_ranks.in_bfloat16)
    assert "parameters are not sharded, for their shape or dtype" in result.said
    assert_same_course(tmp_path / "fsdp", tmp_path / "ddp", 1e-5)
    first, whole, sharded = (tensors_in(tmp_path / name) for name in ("model", "ddp", "fsdp"))
    router = "model.layers.1.mlp.gate.weight"
    assert sharded[router].dtype == torch.float32 and not torch.equal(sharded[router], first[router])
    assert torch.equal(sharded[router], whole[router])


def test_a_sharded_run_saves_a_folder_that_needs_no_package_of_ours(fp8, ranks, llama_folder, data, tmp_path):
    command = ["--data", data, "--steps", 2, "--batch-size", 1, "--strategy", "fsdp", "--eval-data", data]
    ranks(3, "train", llama_folder, *command, "--cpu-offload", "-o", "run")
    script = (
        "import sys, torch, transformers; sys.modules['fp8cli'] = None\n"
        "model, report = transformers.AutoModelForCausalLM.from_pretrained('run', output_loading_info=True)\n"
        "assert not any(report.values()) and model.lm_head.weight is model.model.embed_tokens.weight\n"
        "assert {type(p) for p in model.parameters()} == {torch.nn.Parameter}"
    )
    launch(tmp_path, sys.executable, "-c", script)
    assert tensors_in(tmp_path / "run").keys() == tensors_in(llama_folder).keys()
    # Its export is an FP8 checkpoint, which is dequantized on its way into the shards.
    fp8("export", "run", "-o", "served", "--format", "fp8-dynamic")
    fp8("train", "served", "--data", data, "--steps", 2, "--batch-size", 1, "--grad-accum", 2, "-o", "one")
    ranks(2, "train", "served", *command, "-o", "again")
    assert_same_course(tmp_path / "again", tmp_path / "one", 1e-2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_holds_the_whole_model_as_it_loads_or_saves(ranks, data, tmp_path):
    model = small_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=16)
    whole = sum(parameter.nbytes for parameter in model.parameters())
    command = ["train", save_folder(model, tmp_path / "model"), "--data", data, "--seq-len", 8, "--batch-size", 1]
    ranks(
        4, *command, "--steps", 1, "--recipe", "bf16", "--strategy", "fsdp", "-o", "run", prepare=on_ranks.watch_memory
    )
    for rank in range(4):
        loading, sharding, saving = (facts["grown"] / whole for facts in take_facts(tmp_path, rank))
        assert 0.2 < loading < 0.75 and sharding < 0.4 and saving < 0.5
