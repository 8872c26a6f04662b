"""What `--max-memory` chooses changes a run's memory and speed, and nothing else."""

import gc
import json

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from fp8cli.attention import keeping
from fp8cli.fusion.units import mlp_passes
from fp8cli.planner.fitting import Candidate
from fp8cli.planner.memory import GIB
from fp8cli.plans.savings import MemoryFit, Savings
from fp8cli.training.memory.host import HostSlot
from tests.support import MOE, read_run, small_model
from tests.training.stepping import batch, make_stepper, take_steps

EXACT = {
    "some MLPs": Savings(recomputed_mlps=2),
    "some blocks": Savings(checkpointed_blocks=2),
    "attention kept": Savings(3, keeps_attention=True),
    "offloaded": Savings(3, keeps_attention=True, offloads_activations=True, recomputed_mlps=3),
    "moments": Savings(host_moments=0.5),
}
TILED = Savings(3, True, True, 3, mlp_tile=192, loss_tile=128, host_moments=1.0)


def run(device, savings, model=None, steps=4, **settings):
    model = small_model(num_hidden_layers=3, **model or {}).to(torch.bfloat16 if device == "cuda" else torch.float32)
    stepper = make_stepper(model, savings=savings, fuse=True, **settings)
    return [(x.loss, x.grad_norm) for x in take_steps(stepper, [[batch(step)] for step in range(steps)])], stepper


def assert_same_course(actual, expected, loss=2e-3, norm=0.05):
    assert [x for x, _ in actual] == pytest.approx([x for x, _ in expected], rel=loss)
    assert [x for _, x in actual] == pytest.approx([x for _, x in expected], rel=norm)


@pytest.mark.parametrize("settings", [{}, {"lora": 4, "lora_base": "fp8"}], ids=["whole", "lora"])
def test_each_saving_gives_the_same_steps(device, settings):
    expected, _ = run(device, Savings(), **settings)
    for name, savings in EXACT.items():
        actual, _ = run(device, savings, **settings)
        assert actual == expected or device == "cuda", name  # A GPU's attention adds its gradients in any order.
        assert_same_course(actual, expected)
    tiled, stepper = run(device, TILED, **settings)
    assert tiled[0][0] == pytest.approx(expected[0][0], rel=1e-6)
    assert_same_course(tiled, expected)
    moments = [state["exp_avg"] for state in stepper.adamw.state.values()]
    assert {(x.device.type, x.is_pinned()) for x in moments} == {("cpu", device == "cuda")}


@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "gemma3_text", "sliding_window": 9},
        {"model_type": "gpt_oss", **MOE["gpt_oss"]},
        {"attention_dropout": 0.3},
    ],
    ids=lambda model: model.get("model_type", "dropout"),
)
def test_other_blocks_give_the_same_steps_under_all_savings_at_once(device, model):
    assert_same_course(run(device, TILED, model, steps=2)[0], run(device, Savings(), model, steps=2)[0])


@pytest.mark.parametrize(("savings", "calls"), [(Savings(3), 6), (Savings(3, keeps_attention=True), 3)])
def test_kept_attention_runs_once(device, savings, calls):
    _, stepper = run(device, savings, steps=1)
    seen = []

    class Counting(keeping.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(keeping.is_attention_op(func) and "backward" not in func.__name__)
            return func(*args, **kwargs or {})

    with Counting():
        take_steps(stepper, [[batch(0)]])
    assert sum(seen) == calls


def test_offloading_leaves_two_blocks_tensors_on_the_device_at_most(device, monkeypatch):
    _, stepper = run(device, EXACT["offloaded"], steps=1)
    slots, held, copy = (
        [slot for block in stepper.model.model.layers for slot in block.forward._slots],
        [],
        HostSlot._copy,
    )

    def counting(*args):
        held.append(sum(slot._on_device is not None for slot in slots))
        copy(*args)

    monkeypatch.setattr(HostSlot, "_copy", counting)
    take_steps(stepper, [[batch(0)]])
    each = len(slots) // 3
    assert each >= 2 and max(held) == 2 * each and not any(slot._on_device is not None for slot in slots)
    assert len(held) == (3 + 2) * each  # The last block's tensors never leave.


def test_a_tiled_run_evaluates_in_tiles_before_and_after_its_blocks_are_fused(monkeypatch):
    stepper, lengths, forward = make_stepper(small_model(), savings=TILED, fuse=True), [], LlamaMLP.forward
    whole = make_stepper(small_model(), fuse=True).evaluate([batch(0)])

    def recording(self, x):
        lengths.append(x.shape[1])
        return forward(self, x)

    monkeypatch.setattr(LlamaMLP, "forward", recording)
    assert stepper.evaluate([batch(0)]) == pytest.approx(whole) and lengths[-6:] == [192, 192, 128] * 2
    take_steps(stepper, [[batch(0)]])
    stepper.finish()
    assert stepper.evaluate([batch(0)])["loss"] < whole["loss"] and lengths[-6:] == [192, 192, 128] * 2


@pytest.mark.gpu
def test_checkpointed_steps_run_in_a_cuda_graph():
    graphed, stepper = run("cuda", Savings(2, True, recomputed_mlps=3, mlp_tile=192, loss_tile=128), compile=True)
    assert stepper.passes.cuda_graph.replays == 2
    assert_same_course(graphed, run("cuda", Savings())[0])


@pytest.mark.gpu
def test_a_run_is_held_to_its_limit():
    gc.collect()
    try:
        run("cuda", None, steps=1, max_memory=2.0)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2 * GIB, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
def test_train_says_what_it_chose_and_resumes_under_another_limit(fp8, fails, tmp_path, chat_folder, chats):
    command = ("train", chat_folder, "--data", chats, "--seq-len", 64, "--steps", 3, "--save-every", 2, "--fuse")
    assert "Nothing is predicted to fit in 0.0001 GiB" in fails(*command, "--max-memory", 1e-4, "-o", "never")
    assert not (tmp_path / "never").exists()
    fp8(*command, "-o", "plain")
    needed = json.loads(fp8("inspect", chat_folder, "--tokens", 256, "--max-memory", 1e-4, "--json").stdout)["memory"]
    said = fp8(*command, "--max-memory", 1.01 * needed["least_gib"], "-o", "run").stderr
    assert "the MLP recomputed in" in said and "moments on the host" in said
    losses = [[line["loss"] for line in read_run(tmp_path / name)[1]] for name in ("run", "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    (tmp_path / "run" / "run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    assert "nothing recomputed or offloaded" in fp8("train", "--resume", "-o", "run", "--max-memory", 1).stderr
    assert [line["loss"] for line in read_run(tmp_path / "run")[1]] == losses[0]


def choose(monkeypatch, savings):
    monkeypatch.setattr("fp8cli.planner.cost.fit", lambda *_: (MemoryFit(savings, 80), Candidate(savings, False, 1)))


@pytest.mark.parametrize(
    ("flag", "savings"), [("--recompute-mlp", Savings(recomputed_mlps=2)), ("--activation-checkpointing", Savings(2))]
)
def test_fsdp_recomputes_from_the_weights_of_the_forward_pass(fp8, chat_folder, chats, monkeypatch, flag, savings):
    """Weights that are gathered in float8 are otherwise rounded in another way for the backward pass."""
    seen, gate_and_up = [], mlp_passes._gate_and_up

    def recording(*args):
        seen.append(result := gate_and_up(*args))
        return result

    monkeypatch.setattr(mlp_passes, "_gate_and_up", recording)
    command = ("train", chat_folder, "--data", chats, "--seq-len", 64, "--steps", 1, "--strategy", "fsdp")
    for name, flags in (("asked", [flag]), ("chosen", [])):
        fp8(*command, "--arch", "sm90", "--fuse", "--layers", "all", "--no-compile", *flags, "-o", name)
        first, second, second_again, first_again = (wide for wide, *_ in seen[-4:])
        assert torch.equal(first, first_again) and torch.equal(second, second_again), name
        choose(monkeypatch, savings)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--strategy", "fsdp"], ["--optimizer", "adamw-8bit"]], ids=" ".join)
def test_a_run_with_everything_on_the_host_saves_and_resumes(fp8, tmp_path, chat_folder, chats, monkeypatch, flags):
    command = ("train", chat_folder, "--data", chats, "--seq-len", 128, "--steps", 5, "--save-every", 3, "--lr", 1e-3)
    fp8(*command, *flags, "--layers", "all", "-o", "plain")
    choose(monkeypatch, TILED._replace(checkpointed_blocks=2, recomputed_mlps=2))
    fp8(*command, *flags, "--layers", "all", "-o", "run")
    record, metrics = read_run(tmp_path / "run")
    (tmp_path / "run" / "run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    assert "Resuming after step 3" in fp8("train", "--resume", "-o", "run").stderr
    for name in ("run", "plain"):
        losses = [line["loss"] for line in read_run(tmp_path / name)[1]]
        assert losses == pytest.approx([line["loss"] for line in metrics], rel=5e-3)
