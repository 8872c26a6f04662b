"""What a single GPU can run: each strategy over NCCL with one rank, and over gloo with several."""

import pytest
import torch
import torch.distributed as dist

from fp8cli.compat.fsdp import local_shard
from fp8cli.training.step.stepper import Stepper
from tests.distributed.comparing import assert_same_course, assert_same_weights
from tests.distributed.on_ranks import over_gloo_on_one_gpu
from tests.support import read_run, save_folder, small_model


@pytest.fixture
def seen(monkeypatch):
    """What the last step ran on."""
    facts, step = {}, Stepper.step

    def watched(stepper, *arguments):
        results = step(stepper, *arguments)
        held = [local_shard(p) for p in stepper.model.parameters()]
        held += [state["exp_avg"] for state in stepper.adamw.state.values()]
        facts["places"] = {(x.device.type, x.is_pinned()) for x in held}
        facts["backend"] = dist.is_initialized() and dist.get_backend()
        return results

    monkeypatch.setattr(Stepper, "step", watched)
    return facts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "strategy", "flags", "gathered"),
    [
        ("llama", ["ddp"], [], 0),
        ("llama", ["fsdp"], [], 14),
        ("llama", ["fsdp", "--no-float8-all-gather"], ["--optimizer", "adamw-8bit"], 0),
        ("llama", ["fsdp", "--cpu-offload"], [], 14),
        ("llama", ["fsdp", "--cpu-offload"], ["--optimizer", "adamw-8bit", "--activation-checkpointing"], 14),
        ("llama", ["hsdp"], ["--lora", 8], 14),
        ("llama", ["fsdp"], ["--recipe", "rowwise", "--no-fuse"], 14),
        ("mixtral", ["fsdp"], ["--activation-checkpointing"], 8),
        ("mixtral", ["ddp"], [], 0),
        ("gpt2", ["ddp"], [], 0),
        ("gpt2", ["fsdp", "--cpu-offload"], [], 8),
    ],
)
def test_compiled_steps_over_nccl(fp8, seen, data, tmp_path, kind, strategy, flags, gathered):
    sizes = {"hidden_size": 256, "max_position_embeddings": 128, "tie_word_embeddings": True}
    if kind == "gpt2":
        sizes |= {"head_dim": ..., "num_key_value_heads": ..., "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    else:
        sizes |= {"head_dim": 64, "intermediate_size": 512}
    if kind == "mixtral":  # every token gets both, so that no rounding can change a choice
        sizes["num_local_experts"] = 2
    folder = save_folder(small_model(kind, **sizes), tmp_path / "model")
    command = ["train", folder, "--data", data, "--eval-data", data, "--batch-size", 2, "--grad-accum", 2]
    command += ["--steps", 6, "--lr", 3e-4, "--layers", "all", "--compile", "--processes", 1, *flags]
    fp8(*command, "-o", "alone")
    fp8(*command, "--strategy", *strategy, "--save-every", 3, "-o", "run")
    (record, metrics), (alone, _) = read_run(tmp_path / "run"), read_run(tmp_path / "alone")
    assert seen == {"backend": "nccl", "places": {("cpu", True) if "--cpu-offload" in strategy else ("cuda", False)}}
    assert (record["strategy"], record["fp8_gathered_layers"]) == (strategy[0], gathered)
    assert (record["fp8_layers"], record["fused_blocks"]) == (alone["fp8_layers"], alone["fused_blocks"])
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    assert_same_course(tmp_path / "run", tmp_path / "alone", 1e-2)
    assert record["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-2)
    assert_same_weights(tmp_path / "run", tmp_path / "alone", 2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [["ddp"], ["fsdp"], ["fsdp", "--cpu-offload"]], ids=" ".join)
def test_three_ranks_on_one_gpu(fp8, ranks, data, tmp_path, flags):
    folder = save_folder(small_model(hidden_size=256, head_dim=64, intermediate_size=512), tmp_path / "model")
    command = ["train", folder, "--data", data, "--batch-size", 1, "--global-batch-size", 6, "--steps", 4, "--lr", 3e-4]
    command += ["--layers", "all"]
    fp8(*command, "--processes", 1, "-o", "alone")
    command += ["--strategy", *flags, "--save-every", 2]
    ranks(3, *command, "-o", "run", prepare=over_gloo_on_one_gpu, on_gpu=True)
    record, _ = read_run(tmp_path / "run")
    assert (record["emulated"], record["fp8_gathered_layers"]) == (False, 14 * ("fsdp" in flags))
    assert_same_course(tmp_path / "run", tmp_path / "alone", 1e-2)
    assert_same_weights(tmp_path / "run", tmp_path / "alone", 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", ["--compile", "--no-compile"])
def test_a_sharded_block_saves_no_copy_of_its_weights(fp8, data, tmp_path, monkeypatch, device, compiled):
    """By the end of the forward pass, those would add up to the whole model."""
    folder = save_folder(small_model(intermediate_size=320, num_hidden_layers=1), tmp_path / "model")
    saved, step = set(), Stepper.step

    def note(tensor):
        saved.update([tensor.dtype.itemsize] * (tensor.numel() == 320 * 64))
        return tensor

    def watched(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return step(*arguments)

    monkeypatch.setattr(Stepper, "step", watched)
    command = ["train", folder, "--data", data, "--seq-len", 16, "--batch-size", 1, "--steps", 1, "--layers", "all"]
    fp8(*command, "--include", "*down_proj", "--no-fuse", compiled, "--strategy", "fsdp", "--processes", 1, "-o", "run")
    assert saved == {4 if device == "cpu" else 2}
