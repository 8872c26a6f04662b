"""The settings of a run, from flags and a YAML file. Imports no torch."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fp8cli.errors import UsageError, suggest
from fp8cli.limits import MOST_MICRO_BATCH_TOKENS, MOST_PROCESSES_A_MACHINE
from fp8cli.plans.options import WORKLOAD, LoraBase, Optimizer, PlanOptions
from fp8cli.plans.parallel import ParallelConfig, Strategy
from fp8cli.settings import brief, field_names, flag, read_settings, require_at_least, require_path
from fp8cli.yaml_files import read_mapping

FINAL_LR_SHARE = 0.1
LORA_LR = 2e-4

# The planning options that a run takes. It supplies the workload itself.
PLANNING_KEYS = (*(name for name in field_names(PlanOptions) if name not in WORKLOAD), "plan", "emulate")
_ALTERNATIVES = (("steps", "epochs"), ("grad_accum", "global_batch_size"))


@dataclass(frozen=True)
class ParallelOptions:
    """How many processes there are, and what each holds; `fp8 inspect` takes these too."""

    processes: int = 1  # on all machines together
    num_machines: int = 1
    strategy: Strategy = "auto"
    cpu_offload: bool = False
    float8_all_gather: bool = True

    def __post_init__(self) -> None:
        require_at_least(self, 1, "processes", "num_machines")
        if self.processes % self.num_machines:
            raise UsageError(
                f"--processes counts those of all machines, so {self.processes} must be a multiple of "
                f"--num-machines {self.num_machines}."
            )
        if self.cpu_offload and self.strategy == "ddp":
            raise UsageError("--cpu-offload needs a sharded model. Use --strategy fsdp, or --no-cpu-offload.")

    @property
    def parallel_config(self) -> ParallelConfig:
        return ParallelConfig(
            self.processes, self.strategy, self.num_machines, self.cpu_offload, self.float8_all_gather
        )


@dataclass(frozen=True)
class StepConfig(ParallelOptions):
    """What shapes one optimizer step; `fp8 bench` takes these too."""

    seq_len: int | None = None  # 2048, or the model's limit
    batch_size: int = 4
    grad_accum: int | None = None
    global_batch_size: int | None = None
    lr: float = 2e-5
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.0
    clip: float = 1.0  # 0 turns clipping off
    lora: int | None = None
    lora_alpha: float | None = None  # twice the rank
    compile: bool | None = None  # on a GPU
    activation_checkpointing: bool = False
    fuse: bool | None = None  # where float8 is not emulated
    recompute_mlp: bool = False
    optimizer: Optimizer = "adamw"
    lora_base: LoraBase = "bf16"
    seed: int = 0
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 0, "lr", "weight_decay", "clip", "seed")
        require_at_least(self, 1, "batch_size", "grad_accum", "global_batch_size", "lora")
        require_at_least(self, 2, "seq_len")
        if self.batch_size * (self.seq_len or 1) > MOST_MICRO_BATCH_TOKENS:
            raise UsageError(
                f"--batch-size {self.batch_size} times --seq-len {self.seq_len} is above the limit of "
                f"{MOST_MICRO_BATCH_TOKENS:,} tokens a micro-batch. Lower one, and raise --grad-accum to match."
            )
        if self.lora_alpha is not None and (not self.lora or self.lora_alpha <= 0):
            raise UsageError("--lora-alpha must be above 0, and needs --lora RANK.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise UsageError(f"--betas must be at least 0 and below 1, not {self.betas[0]} and {self.betas[1]}.")
        if self.global_batch_size and self.global_batch_size % self.batch_size:
            raise UsageError(
                f"--global-batch-size {self.global_batch_size} must be a multiple of --batch-size {self.batch_size}."
            )

    @property
    def rows_per_step(self) -> int:
        return self.global_batch_size or self.batch_size * (self.grad_accum or 1) * self.processes

    @property
    def all_micro_batches(self) -> int:
        return self.rows_per_step // self.batch_size

    @property
    def micro_batches(self) -> int:
        """Of each process."""
        return -(-self.all_micro_batches // self.processes)

    @property
    def alpha(self) -> float | None:
        alpha = self.lora and (self.lora_alpha or 2 * self.lora)
        return int(alpha) if alpha and alpha == int(alpha) else alpha


@dataclass(frozen=True, kw_only=True)
class TrainConfig(StepConfig):
    model: str
    data: Path
    eval_data: Path | None = None
    task: Literal["auto", "causal", "seq2seq", "mlm", "classification"] = "auto"
    layout: Literal["auto", "text", "prompt-completion", "alpaca", "chat", "labelled"] = "auto"
    column: tuple[str, ...] = ()
    chat_template: Path | None = None
    output: Path | None = None
    overwrite: bool = False
    resume: bool = False
    dry_run: bool = False
    save_every: int | None = None  # steps; by the clock when not given, and 0 for only when stopped
    keep_checkpoints: int = 2
    tracker: tuple[Literal["tensorboard", "wandb"], ...] = ()
    steps: int | None = None
    epochs: float | None = None  # one, when neither is given
    warmup: float = 0.03
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    machine_rank: int | None = None
    main_process_ip: str | None = None
    main_process_port: int | None = None
    accelerate_config: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "steps", "keep_checkpoints")
        require_at_least(self, 0, "save_every", "machine_rank")
        starts_processes = not self.dry_run and "LOCAL_RANK" not in os.environ
        if starts_processes and self.processes > MOST_PROCESSES_A_MACHINE * self.num_machines:
            raise UsageError(
                f"--processes {self.processes} is above the limit of {MOST_PROCESSES_A_MACHINE} on each machine. "
                "Lower it, or give --num-machines."
            )
        if self.main_process_port is not None and not 0 < self.main_process_port < 2**16:
            raise UsageError(f"--main-process-port must be from 1 to 65535, not {self.main_process_port}.")
        if self.epochs is not None and self.epochs <= 0:
            raise UsageError(f"--epochs must be above 0, not {self.epochs}.")
        if not 0 <= self.warmup <= 1:
            raise UsageError(f"--warmup is a share of the steps, from 0 to 1, not {self.warmup:g}.")

    def lr_at(self, step: int, steps: int) -> float:
        """`step` counts from 1. A linear rise to `lr`, then a decay that ends at a tenth of it."""
        warmup_steps = math.ceil(round(self.warmup * steps, 6))
        if step <= warmup_steps:
            return self.lr * step / warmup_steps
        peak = max(warmup_steps, 1)
        progress = (step - peak) / max(steps - peak, 1)
        left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[self.schedule]
        return self.lr * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * left)


def read_config_file(path: Path) -> dict[str, Any]:
    """Keys are the flags, with dashes or underscores."""
    known = [*field_names(TrainConfig), *PLANNING_KEYS]
    values = {}
    for key, value in read_mapping(path).items():
        name = str(key).lstrip("-").replace("-", "_")
        if name not in known:
            spelled = [choice.replace("_", "-") if "-" in str(key) else choice for choice in known]
            raise UsageError(f"{path} has the unknown key '{key}'. {suggest(key, spelled)}")
        if name in values:
            raise UsageError(f"{path} gives '{key}' twice. Remove one.")
        values[name] = value
    return values


def overlay(defaults: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags win, also over their alternative: --steps over `epochs`."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = {name: value for name, value in defaults.items() if value is not None}
    for pair in _ALTERNATIVES:
        if any(name in given for name in pair):
            values = {name: value for name, value in values.items() if name not in pair}
    values |= given
    # `read_settings` checks the other paths. A model may be a Hub id, and the plan is no field of a config.
    require_path("MODEL", values.get("model"))
    require_path("--plan", values.get("plan"))
    if not isinstance(values.get("plan", ""), str | os.PathLike):
        raise UsageError(f"--plan must be a path, not {brief(values['plan'])}.")
    for first, second in _ALTERNATIVES:
        if first in values and second in values:
            raise UsageError(f"Give {flag(first)} or {flag(second)}, not both.")
    return values


def merge_settings(defaults: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[TrainConfig, dict[str, Any]]:
    """The run's config and its planning options."""
    values = overlay(defaults, flags)
    if "model" not in values:
        raise UsageError("No model is given. Name one after 'fp8 train', or under 'model' in the config.")
    if "data" not in values:
        raise UsageError("No training data is given. Add --data with a file, a folder or a Hub dataset.")
    if "lora" in values:
        values.setdefault("lr", LORA_LR)
    planning = {name: values.pop(name) for name in PLANNING_KEYS if name in values}
    return TrainConfig(**read_settings(TrainConfig, values)), planning
