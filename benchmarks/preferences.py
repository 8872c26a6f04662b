"""Trains SmolLM2 with TRL in bf16 and under the plugins, and measures the noise in its rewards.

    python benchmarks/preferences.py WORK_DIR --methods DPO KTO GRPO

A function's own docstring is preferred to another function's. A reward is 0.1 times the policy's log-probability of an
answer less the reference's. Its noise is the rms distance from the reward that the same weights give in float32.
Without a GPU, an H100's float8 is emulated. Results gather in WORK_DIR/results.jsonl.
"""

import argparse
import contextlib
import copy
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from fine_tuning import MODELS, compute_as_on_a_gpu, write_data
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import fp8cli

MODEL, BETA, WORDS, NOISE_PAIRS = MODELS[0], 0.1, 20, 16
HAS_GPU = torch.cuda.is_available()
VARIANTS = {"bf16": None, "defaults": {}, "forward-fp8": {"forward": "fp8"}}
RATES = {"whole": 2e-5, "lora": 3e-4}
SETTINGS = {"GRPO": {"num_generations": 4, "max_completion_length": 16}}


def pairs_in(path: Path) -> list[dict[str, str]]:
    records = [json.loads(line) for line in path.read_text().splitlines()]
    records = [x for x in records if len(x["prompt"]) < 100]
    answers = [" ".join(x["completion"].split()[:WORDS]) for x in records]
    return [{"prompt": x["prompt"], "chosen": answers[i], "rejected": answers[i - 1]} for i, x in enumerate(records)]


def load(dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to("cuda" if HAS_GPU else "cpu")


def log_probabilities(model: Any, pairs: Sequence[dict[str, str]], as_in_training: bool = False) -> torch.Tensor:
    """Return [pairs, 2], of the chosen and the rejected answer. Training's own path needs gradients to be on."""
    tokenizer, sums = AutoTokenizer.from_pretrained(MODEL), []
    for pair, side in itertools.product(pairs, ("chosen", "rejected")):
        given, answer = tokenizer([pair["prompt"], pair[side]]).input_ids
        ids = torch.tensor(given + answer, device=model.device)
        with torch.set_grad_enabled(as_in_training):
            logits = model(ids[None, :-1], logits_to_keep=len(answer), use_cache=False).logits[0].detach()
        sums.append(logits.float().log_softmax(1).gather(1, ids[len(given) :, None]).sum())
    return torch.stack(sums).view(-1, 2)


class Measuring(TrainerCallback):
    def __init__(self, pairs: Sequence[dict[str, str]], adapters: LoraConfig | None) -> None:
        self.pairs, self.noise, self.in_float32 = pairs, {}, load(torch.float32)
        self.reference = log_probabilities(load(torch.bfloat16), pairs)
        self.exact_reference = log_probabilities(self.in_float32, pairs[:NOISE_PAIRS])
        if adapters:
            self.in_float32 = get_peft_model(self.in_float32, copy.deepcopy(adapters))

    def on_step_end(self, _arguments: Any, state: Any, _control: Any, model: Any, **_: Any) -> None:
        if state.global_step in (1, state.max_steps // 2, state.max_steps):
            self.in_float32.load_state_dict(model.state_dict())
            exact = log_probabilities(self.in_float32, self.pairs[:NOISE_PAIRS]) - self.exact_reference
            actual = log_probabilities(model, self.pairs[:NOISE_PAIRS], True) - self.reference[:NOISE_PAIRS]
            self.noise[state.global_step] = BETA * math.sqrt((actual - exact).square().mean())

    def accuracy(self, model: Any) -> float:
        chosen, rejected = (log_probabilities(model, self.pairs) - self.reference).unbind(1)
        return (chosen > rejected).float().mean().item()


def dataset(method: str, pairs: Sequence[dict[str, str]]) -> Dataset:
    if method == "KTO":
        sides = ("chosen", "rejected")
        rows = [
            {"prompt": x["prompt"], "completion": x[side], "label": side == "chosen"} for x in pairs for side in sides
        ]
        return Dataset.from_list(rows)
    return Dataset.from_list(list(pairs) if method == "DPO" else [{"prompt": x["prompt"]} for x in pairs])


def measure(
    work: Path, method: str, trained: str, variant: str, seed: int, steps: int, precompute: bool
) -> dict[str, Any]:
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(seed)
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if trained == "lora" else None
    measuring = Measuring(pairs_in(work / "eval.jsonl")[: None if method == "DPO" else NOISE_PAIRS], adapters)
    settings = {"max_steps": steps, "learning_rate": RATES[trained], "per_device_train_batch_size": 4, "seed": seed}
    settings["model_init_kwargs"] = {"dtype": torch.bfloat16}
    settings |= {"beta": BETA, "logging_steps": 1, "save_strategy": "no", "gradient_checkpointing": False}
    if precompute:
        settings["precompute_ref_log_probs"] = True
    config = getattr(trl, f"{method}Config")(work / "out", use_cpu=not HAS_GPU, **settings, **SETTINGS.get(method, {}))
    arguments = {"train_dataset": dataset(method, pairs_in(work / "train.jsonl")[: 4 * steps]), "peft_config": adapters}
    if method == "GRPO":  # The reward is for varied words.
        arguments["reward_funcs"] = lambda completion_ids, **_: [len(set(ids)) / 16 for ids in completion_ids]
    options = VARIANTS[variant]
    with contextlib.nullcontext() if options is None else fp8cli.patch(layers="all", fuse=True, **options):
        trainer = getattr(trl, f"{method}Trainer")(MODEL, args=config, callbacks=[measuring], **arguments)
        trainer.train()
    fp8cli.revert(trainer.model)
    result = {"method": method, "trained": trained, "variant": variant, "seed": seed, "steps": steps}
    result |= {"precompute": precompute, "first_loss": trainer.state.log_history[0]["loss"], "noise": measuring.noise}
    if method == "DPO":
        result |= {"accuracy": measuring.accuracy(trainer.model), "pairs": len(measuring.pairs)}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--methods", choices=("DPO", "KTO", "GRPO"), nargs="+", default=["DPO"])
    parser.add_argument("--trained", choices=RATES, nargs="+", default=list(RATES))
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--precompute", action="store_true", help="the reference's values, for DPO and KTO")
    flags = parser.parse_args()
    if not flags.work.exists():
        flags.work.mkdir(parents=True)
        write_data(flags.work)
    _gemms = None if HAS_GPU else compute_as_on_a_gpu()
    for seed, *setting in itertools.product(flags.seeds, flags.methods, flags.trained, flags.variants):
        line = json.dumps(measure(flags.work, *setting, seed, flags.steps, flags.precompute))
        print(line)
        with (flags.work / "results.jsonl").open("a") as file:
            file.write(line + "\n")


if __name__ == "__main__":
    main()
