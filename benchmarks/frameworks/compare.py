"""Times unchanged scripts of other trainers, alone and under `fp8 run`.

    python benchmarks/frameworks/compare.py 8b-8 sft+liger sft+torchao sft+fp8 tune-lora+compile+fp8

A row is a script (trainer, sft, dpo, tune-full or tune-lora) and any of +fp8, +fused, +unfused, +compile, +liger,
+checkpointing, +torchao and +double (twice the batch). Each runs in a fresh process. A few warm up at once, and then
each is timed while the others wait. torchtune needs an environment of its own, whose `tune` command --tune names.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from fp8cli.bench.workloads import PRESETS

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from where_time_goes import by_kind  # noqa: E402


def tune_config(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a config with the settings of torchtune's own for Llama 3.1, but with torch's fused AdamW throughout."""
    names = {"vocab_size": "vocab_size", "num_layers": "num_hidden_layers", "num_heads": "num_attention_heads"}
    names |= {
        "num_kv_heads": "num_key_value_heads",
        "embed_dim": "hidden_size",
        "intermediate_dim": "intermediate_size",
    }
    shape = {theirs: settings["config"][ours] for theirs, ours in names.items()} | {"max_seq_len": 131072}
    model = {"_component_": "torchtune.models.llama3_1.llama3_1", **shape}
    if settings["trainer"] == "tune-lora":
        model |= {"_component_": "torchtune.models.llama3_1.lora_llama3_1", "lora_rank": 8, "lora_alpha": 16}
        model |= {"lora_attn_modules": ["q_proj", "v_proj", "output_proj"], "apply_lora_to_mlp": True}
    return {
        "output_dir": str(folder),
        "model": model,
        "checkpointer": {"_component_": "tune_parts.checkpointer", "model_type": "LLAMA3", "shape": shape},
        "tokenizer": {"_component_": "tune_parts.tokenizer"},
        "dataset": {"_component_": "tune_parts.dataset"},
        "metric_logger": {"_component_": "tune_parts.logger"},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-5, "fused": True},
        "lr_scheduler": {"_component_": "torchtune.training.get_cosine_schedule_with_warmup", "num_warmup_steps": 0},
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "device": settings["device"],
        "dtype": "bf16" if settings["device"] == "cuda" else "fp32",
        "batch_size": settings["batch_size"],
        "compile": settings.get("compile", False),
        "enable_activation_checkpointing": settings.get("checkpointing", False),
        "seed": 0,
        "epochs": 1,
        "gradient_accumulation_steps": 1,
        "max_steps_per_epoch": None,
        **dict.fromkeys(("shuffle", "resume_from_checkpoint", "optimizer_in_bwd"), False),
    }


def start(row: str, folder: Path, flags: argparse.Namespace) -> subprocess.Popen[bytes]:
    trainer, *features = row.split("+")
    config, step = PRESETS[flags.shape] if flags.shape in PRESETS else json.loads(flags.shape)
    settings = {"trainer": trainer, "config": config, "steps": flags.steps, "device": flags.device, **step}
    settings |= dict.fromkeys(features, True)
    settings["batch_size"] *= 1 + ("double" in features)
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps(settings))
    command = [sys.executable, str(HERE / "trainer_script.py")]
    if trainer.startswith("tune-"):
        (folder / "config.yaml").write_text(yaml.safe_dump(tune_config(settings, folder)))
        recipe = f"{trainer.removeprefix('tune-')}_finetune_single_device"
        command = [flags.tune, "run", recipe, "--config", str(folder / "config.yaml")]
    planning = [*shlex.split(flags.planning), f"--tokens={step['seq_len'] * settings['batch_size']}"]
    planning += [flag for name, flag in (("fused", "--fuse"), ("unfused", "--no-fuse")) if name in features]
    prefix = [sys.executable, "-m", "fp8cli", "run", *planning, "--"] * ("fp8" in features)
    search_path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    variables = {"BENCHMARK_FOLDER": str(folder), "PYTHONPATH": search_path, "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.Popen([*prefix, *command], env=os.environ | variables, stdout=sys.stderr)


def measure(rows: list[str], flags: argparse.Namespace) -> bool:
    """Print a line of JSON for each row, and return whether all of them ran."""
    with tempfile.TemporaryDirectory() as work:
        processes = {row: start(row, Path(work, row), flags) for row in rows}
        while any(x.poll() is None and not Path(work, row, "ready").exists() for row, x in processes.items()):
            time.sleep(0.1)
        for row, process in processes.items():
            Path(work, row, "go").touch()
            result: dict[str, Any] = {"row": row, "exit_code": process.wait()}
            if not process.returncode:
                result |= json.loads(Path(work, row, "result.json").read_text())
                kernels = Counter(result.pop("kernels"))
                result["kernel_ms"] = {kind: round(ms, 1) for kind, ms in by_kind(kernels).most_common()}
                if flags.kernels:
                    result["kernels"] = {name[:150]: round(ms, 2) for name, ms in kernels.most_common(flags.kernels)}
            print(json.dumps(result), flush=True)
        return not any(process.returncode for process in processes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", help="a Llama of fp8 bench, or JSON: [config, {batch_size, seq_len}]")
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--at-once", type=int, default=2, help="how many rows warm up together")
    parser.add_argument("--kernels", type=int, default=0, help="also list this many of the longest kernels")
    parser.add_argument("--planning", default="", help="flags for fp8 run")
    parser.add_argument("--tune", default="tune")
    parser.add_argument("--device", default="cuda", help="for torchtune")
    flags = parser.parse_args()
    groups = [flags.rows[index : index + flags.at_once] for index in range(0, len(flags.rows), flags.at_once)]
    outcomes = [measure(group, flags) for group in groups]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
