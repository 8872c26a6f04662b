"""Trains a model from random weights on Python's standard library, in each recipe and in bf16, and compares them.

    python benchmarks/convergence.py WORK_DIR --seeds 0 1 2

Needs a GPU and no network. The runs are plain `fp8 train` commands, side by side on one GPU; nothing is timed.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fp8cli.hardware.target import resolve_target
from fp8cli.plans.recipes import recipes_of

VOCABULARY = 8192
HELD_OUT_SHARE = 0.05
CURVE_WINDOW = 25  # The loss curves are compared as means over this many steps.
_SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}
_SLIDING = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 256}
MODELS = {
    "llama": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16},
    "gemma3_text": _SMALL | _SLIDING,
    "gemma4_text": _SMALL | _SLIDING | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    "granite": _SMALL | {"logits_scaling": 4.0, "residual_multiplier": 0.22, "attention_multiplier": 0.0078125},
    "phi3": _SMALL,
    "olmo3": _SMALL | _SLIDING,
    "qwen3_5_text": _SMALL | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "mixtral": {
        "hidden_size": 512,
        "intermediate_size": 1408,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_local_experts": 8,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.01,
    },
    "qwen3_moe": _SMALL
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 128, "norm_topk_prob": True}
    | {"output_router_logits": True, "router_aux_loss_coef": 0.01},
}
# Beside the recipes, which convert every layer and run unfused, as only some of them can fuse.
VARIANTS = {"defaults": [], "all": ["--layers", "all"], "adamw-8bit": ["--optimizer", "adamw-8bit"]}


def prepare_data(work: Path) -> PreTrainedTokenizerFast:
    """Write the data, split by file, and return a tokenizer that is trained on it."""
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.rglob("*.py") if not {"site-packages", "dist-packages"} & set(path.parts))
    texts = [path.read_text(errors="ignore").replace("\0", "") for path in files]
    texts = sorted({text for text in texts if text.strip()})
    random.Random(0).shuffle(texts)
    split = round(HELD_OUT_SHARE * len(texts))
    for name, part in (("eval", texts[:split]), ("train", texts[split:])):
        (work / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[split:], vocab_size=VOCABULARY, special_tokens=["<eos>"], show_progress=False)
    tokenizer.save(str(work / "tokenizer.json"))
    return PreTrainedTokenizerFast(tokenizer_file=str(work / "tokenizer.json"), eos_token="<eos>")


def prepare_model(folder: Path, model_type: str) -> int:
    """Write an untrained model, and return its number of parameters."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **tokens, **MODELS[model_type]))
    model.bfloat16().save_pretrained(folder)
    return model.num_parameters()


def curve(run: Path) -> list[float]:
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [statistics.mean(losses[at : at + CURVE_WINDOW]) for at in range(0, len(losses), CURVE_WINDOW)]


def report(folder: Path, seed: int, recipes: list[str]) -> None:
    runs = {name: json.loads((folder / f"{name}-{seed}" / "run.json").read_text()) for name in ("bf16", *recipes)}
    bf16, bf16_curve = runs["bf16"], curve(folder / f"bf16-{seed}")
    print(f"{folder.name}, seed {seed} on {bf16['device']}: held-out loss {bf16['initial_eval_loss']:.3f} at first")
    for name, run in runs.items():
        change = run["eval_loss"] / bf16["eval_loss"] - 1
        gap = max(abs(x / y - 1) for x, y in zip(curve(folder / f"{name}-{seed}"), bf16_curve, strict=True))
        ran = f"{run['fp8_layers']} layers in float8, {run['fused_blocks']} blocks fused"
        print(f"  {name:<18}{run['eval_loss']:.4f} ({change:+.2%}), curve within {gap:.2%}, {ran}")


def flags_of(name: str) -> list[str]:
    return VARIANTS.get(name, ["--recipe", name, "--layers", "all", "--no-fuse"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", choices=MODELS, nargs="+", default=["llama"])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--recipes", nargs="+", help=f"or {', '.join(VARIANTS)}; default: all that this GPU has")
    arguments = parser.parse_args()
    recipes = arguments.recipes or recipes_of(resolve_target("auto").arch)
    work = arguments.work.resolve()
    work.mkdir(parents=True)
    tokenizer = prepare_data(work)
    for model in arguments.model:
        print(f"{model}: {prepare_model(work / model / 'model', model):,} parameters", flush=True)
        tokenizer.save_pretrained(work / model / "model")

    command = [sys.executable, "-m", "fp8cli", "train", "--steps", arguments.steps]
    command += ["--data", work / "train.jsonl", "--eval-data", work / "eval.jsonl"]
    command += ["--seq-len", 1024, "--batch-size", 8, "--lr", 3e-4, "--warmup", 0.1]
    runs = [
        subprocess.Popen(
            [*map(str, command), "model", *flags_of(name), "--seed", str(seed), "-o", f"{name}-{seed}"],
            stdout=sys.stderr,
            cwd=work / model,
        )
        for model, seed, name in itertools.product(arguments.model, arguments.seeds, ("bf16", *recipes))
    ]
    if any([run.wait() for run in runs]):  # noqa: C419 (waits for all of them)
        sys.exit("A run failed.")
    for model, seed in itertools.product(arguments.model, arguments.seeds):
        report(work / model, seed, list(recipes))


if __name__ == "__main__":
    main()
