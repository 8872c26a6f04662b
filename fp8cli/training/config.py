"""The options of a training run, and how flags and a YAML file combine into them. Imports no torch."""

import math
import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fp8cli.errors import UsageError
from fp8cli.limits import MOST_MICRO_BATCH_TOKENS, MOST_PROCESSES_A_MACHINE
from fp8cli.other_names import MOST_LISTED, describe_unknown, hint_for, option_name
from fp8cli.plans.options import ExecutionOptions, RequestOptions, WorkloadOptions
from fp8cli.plans.parallel import ParallelConfig
from fp8cli.settings import (
    WeightedPath,
    brief,
    flag,
    option,
    options_of,
    read_settings,
    require_path,
    same_option,
    subset,
    without,
)
from fp8cli.training.adapters.settings import lora_settings, with_lora_settings
from fp8cli.yaml_files import read_mapping

FINAL_LR_SHARE = 0.1
LORA_LR = 2e-4
_ALTERNATIVES = (("steps", "epochs"), ("grad_accum", "global_batch_size"), ("eval_data", "eval_fraction"))

_launcher = partial(option, panel="Scale", resume="not_inherited", launcher_only=True)
_sharding = partial(option, panel="Scale", resume="may_change")
_step = partial(option, panel="Step")
_batch = partial(option, panel="Step", resume="batch", ge=1)
_data = partial(option, panel="Data", check=True)
_input = partial(option, panel="Data", resume="input", per_machine=True)
_checkpoints = partial(option, panel="Checkpoints", resume="may_change")
_evaluation = partial(option, panel="Evaluation")
_output = partial(option, panel="Output", resume="may_change")
_switch = partial(option, False, negatable=False, resume="not_inherited")
QUICK_START_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SAMPLE = Path(__file__).parent / "sample"


@dataclass(frozen=True)
class ParallelOptions:
    """How many processes there are, and how the model is sharded over them. `fp8 inspect` takes these too."""

    processes: int = _launcher(1, "One per GPU, on all machines together. Default: every visible GPU.", ge=1, le=2**20)
    num_machines: int = _launcher(1, "Default: {default}, or SLURM's.", ge=1, le=2**20, alias="--nnodes")
    strategy: Literal["auto", "ddp", "fsdp", "hsdp"] = _sharding(
        "auto", "auto is ddp if the model fits, else fsdp. hsdp shards within each machine."
    )
    cpu_offload: bool = _sharding(False, "Keep sharded weights and moments in pinned host memory.")
    float8_all_gather: bool = _sharding(True, "Gather sharded weights in float8. Default: on.")

    def __post_init__(self) -> None:
        if self.processes % self.num_machines:
            raise UsageError(
                f"--processes counts those of all machines, so {self.processes} must be a multiple of "
                f"--num-machines {self.num_machines}."
            )
        if self.cpu_offload and self.strategy == "ddp":
            raise UsageError("--cpu-offload needs a sharded model. Use --strategy fsdp, or --no-cpu-offload.")

    @property
    def parallel_config(self) -> ParallelConfig:
        sharding = self.cpu_offload, self.float8_all_gather
        return ParallelConfig(self.processes, self.strategy, self.num_machines, *sharding)


@dataclass(frozen=True)
class UpdateOptions(ParallelOptions):
    """The batch of an optimizer step, the optimizer's hyperparameters, and LoRA."""

    seq_len: int | None = _step(
        None, "Tokens per row. Default: 2048, or the model's limit.", ge=2, le=2**24, bench=True
    )
    batch_size: int = _batch(4, "Rows per micro-batch, in each process.", le=2**16, bench=True)
    grad_accum: int | None = _batch(None, "Micro-batches per step. Default: 1.", le=2**20, bench=True)
    global_batch_size: int | None = _batch(None, "Rows per step in all processes, in place of --grad-accum.", le=2**30)
    lr: float = _step(
        2e-5, "Peak learning rate. Default: {default}, or 2e-4 with --lora.", ge=0, resume="may_change_after_divergence"
    )
    betas: tuple[float, float] = _step((0.9, 0.95), "AdamW's betas.", ge=0, lt=1, metavar="B1 B2")
    weight_decay: float = _step(0.0, "For matrices, not norms or biases.", ge=0)
    clip: float = _step(
        1.0, "Largest gradient norm; 0 for no limit.", ge=0, bench=True, resume="may_change_after_divergence"
    )
    lora: int | None = same_option(
        WorkloadOptions, "lora", None, help="Train adapters of this rank on a frozen base.", panel="LoRA", bench=True
    )
    lora_alpha: float | None = option(
        None, "The adapters' scale times their rank. Default: twice the rank.", gt=0, le=10**6, panel="LoRA"
    )
    lora_targets: tuple[str, ...] = option(
        (), "Adapt only these layers, such as q_proj. Repeatable.", metavar="GLOB", panel="LoRA"
    )
    lora_dropout: float = option(0.0, "Dropout on the adapters' input.", ge=0, lt=1, panel="LoRA")
    # A resumed run takes the file's contents from run.json.
    lora_config: Path | None = option(
        None, "peft's LoraConfig as JSON or YAML; flags win.", panel="LoRA", resume="not_inherited", per_machine=True
    )


@dataclass(frozen=True)
class StepConfig(ExecutionOptions, UpdateOptions):
    """Everything that shapes one optimizer step. The last base's fields come first, in run.json too."""

    seed: int = _step(0, "The random seed.", ge=0, le=2**64 - 1, bench=True, in_bench_report=False)  # torch's limit.
    # This must never be inherited, or someone else's run folder could turn it on.
    trust_remote_code: bool = _switch(
        "Run Python code that comes with the model.", bench=True, check=True, in_bench_report=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size * (self.seq_len or 1) > MOST_MICRO_BATCH_TOKENS:
            raise UsageError(
                f"--batch-size {self.batch_size} times --seq-len {self.seq_len} is above the limit of "
                f"{MOST_MICRO_BATCH_TOKENS:,} tokens a micro-batch. Lower one, and raise --grad-accum to match."
            )
        for name in ("lora_alpha", "lora_targets", "lora_dropout", "lora_config"):
            if getattr(self, name) and not self.lora:
                raise UsageError(f"{flag(name)} needs --lora RANK.")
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
        """The number of micro-batches that each process runs in a step."""
        return -(-self.all_micro_batches // self.processes)

    @property
    def alpha(self) -> float | None:
        """LoRA's alpha, as an int where it is whole."""
        alpha = self.lora and (self.lora_alpha or 2 * self.lora)
        return int(alpha) if alpha and alpha == int(alpha) else alpha


@dataclass(frozen=True, kw_only=True)
class TrainConfig(StepConfig):
    """The options of `fp8 train`, apart from the planning options in `RequestOptions`."""

    model: str = _input(MISSING, "A Hub id or a local folder.")
    data: tuple[WeightedPath, ...] = _input(
        MISSING, "A file, a folder, a quoted glob, or a Hub dataset. Repeatable.", check=True
    )
    eval_data: tuple[WeightedPath, ...] | None = _input(
        None, "Held-out data, evaluated before and after training. Repeatable.", panel="Evaluation"
    )
    eval_fraction: float | None = _evaluation(
        None, "Hold out this share of the data's rows instead.", gt=0, lt=1, metavar="SHARE"
    )
    eval_every: int | None = _evaluation(None, "Also evaluate this often.", ge=1, metavar="STEPS", resume="may_change")
    keep_best: bool = _evaluation(False, "Save the step with the lowest held-out loss, and not the last.")
    patience: int | None = _evaluation(
        None, "Stop after this many with no lower loss.", ge=1, metavar="EVALUATIONS", resume="may_change"
    )
    sample_prompts: Path | None = _input(
        None, "Prompts to answer at each evaluation, into samples.jsonl.", panel="Evaluation"
    )
    task: Literal["auto", "causal", "seq2seq", "mlm", "classification"] = option("auto", "{choices}.", check=True)
    layout: Literal["auto", "text", "prompt-completion", "alpaca", "chat", "labelled", "tokens"] = _data(
        "auto", "{choices}."
    )
    column: tuple[str, ...] = _data((), "A column's role, as in text=body. Repeatable.", metavar="ROLE=NAME")
    chat_template: Path | None = _input(None, "A Jinja file, or another model whose template to use.", check=True)
    add_token: tuple[str, ...] = option((), "Add a token to the vocabulary. Repeatable.", metavar="TEXT", panel="Data")
    output: Path | None = _output(
        None,
        "The run's folder. Default: runs/NAME-N.",
        alias="-o",
        metavar="DIR",
        resume="not_inherited",
        per_machine=True,
    )
    overwrite: bool = _switch("Replace the run in that folder, once this one has finished.", panel="Output")
    push_to_hub: str | None = _output(
        None,
        "Upload the result to this repository on the Hub.",
        metavar="REPO",
        hint="It is a repository, as owner/name.",
    )
    public: bool = _output(False, "Let that repository be public. Default: private.")
    resume: bool = _switch(
        "Continue the run in -o, or the latest one. More --steps or --epochs extend it.",
        panel="Checkpoints",
        in_run_record=False,
    )
    dry_run: bool = _switch(
        "Show the plan, the data, what is learnt of it, and any launch command, and stop.", in_run_record=False
    )
    # With 0, a run saves only when it is stopped.
    save_every: int | None = _checkpoints(None, "Steps between checkpoints. Default: every 30 minutes.", ge=0)
    keep_checkpoints: int = _checkpoints(2, "How many checkpoints to keep.", ge=1)
    tracker: tuple[Literal["tensorboard", "wandb"], ...] = _output(
        (), "Also log to {choices}. Repeatable.", metavar="NAME"
    )
    steps: int | None = _step(None, "Optimizer steps, in place of --epochs.", ge=1, le=10**12)
    epochs: float | None = _step(None, "Passes over the data. Default: 1.", gt=0, le=10**6)
    warmup: float = _step(
        0.03,
        "Share of the steps in which the learning rate rises.",
        ge=0,
        le=1,
        hint="It is a share of the steps.",
        resume="may_change_after_divergence",
    )
    schedule: Literal["cosine", "linear", "constant"] = _step("cosine", "cosine or linear, to a tenth; or constant.")
    machine_rank: int | None = _launcher(
        None, "This machine's number, from 0.", ge=0, alias="--node-rank", per_machine=True
    )
    main_process_ip: str | None = _launcher(None, "Machine 0's address.", alias="--master-addr", per_machine=True)
    main_process_port: int | None = _launcher(None, "Default: 29500.", ge=1, le=65535, alias="--master-port")
    accelerate_config: Path | None = option(
        None, "Take the machines and the strategy from it.", panel="Scale", resume="not_inherited", per_machine=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        starts_processes = not self.dry_run and "LOCAL_RANK" not in os.environ
        if starts_processes and self.processes > MOST_PROCESSES_A_MACHINE * self.num_machines:
            raise UsageError(
                f"--processes {self.processes} is above the limit of {MOST_PROCESSES_A_MACHINE} on each machine. "
                "Lower it, or give --num-machines."
            )
        self._check_evaluation()
        if not all(token.strip() for token in self.add_token):
            raise UsageError("--add-token is empty or blank, as when a shell variable is unset. Give the token's text.")

    def _check_evaluation(self) -> None:
        if self.eval_data and self.eval_fraction:
            raise UsageError("Give --eval-data or --eval-fraction, not both.")
        has_held_out = self.eval_data or self.eval_fraction
        for name in ("keep_best", "patience"):
            if getattr(self, name) and not (has_held_out and self.eval_every):
                raise UsageError(f"{flag(name)} needs --eval-every STEPS, and --eval-data or --eval-fraction.")
        if self.eval_every and not (has_held_out or self.sample_prompts):
            raise UsageError("--eval-every needs --eval-data, --eval-fraction or --sample-prompts.")

    def lr_at(self, step: int, steps: int) -> float:
        """Return the learning rate at `step` (from 1): a linear rise to `lr`, then a decay to a tenth of it."""
        warmup_steps = math.ceil(round(self.warmup * steps, 6))
        if step <= warmup_steps:
            return self.lr * step / warmup_steps
        peak = max(warmup_steps, 1)
        progress = (step - peak) / max(steps - peak, 1)
        left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[self.schedule]
        return self.lr * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * left)


PLANNING_OPTIONS = options_of(RequestOptions)
TRAIN_OPTIONS = options_of(TrainConfig) | PLANNING_OPTIONS


def read_config_file(path: Path) -> dict[str, Any]:
    """Read a --config file. Its keys are the flags' names, with dashes or underscores."""
    content, values = read_mapping(path), {}
    if unknown := [str(key) for key in content if option_name(key) not in TRAIN_OPTIONS]:
        hints = {key: hint_for(key, TRAIN_OPTIONS, partial(_spelled_like, key)) for key in unknown[:MOST_LISTED]}
        raise UsageError(describe_unknown(str(path), "key", hints))
    for key, value in content.items():
        name = option_name(key)
        if name in values:
            raise UsageError(f"{path} gives '{key}' twice. Remove one.")
        values[name] = value
    return values


def _spelled_like(key: str, name: str) -> str:
    return name.replace("_", "-") if "-" in key else name


def overlay(defaults: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Lay flags over defaults. A flag also displaces its alternative, as --steps does `epochs`."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = {name: value for name, value in defaults.items() if value is not None}
    for pair in _ALTERNATIVES:
        if any(name in given for name in pair):
            values = without(values, *pair)
    values |= given
    # `read_settings` checks the other paths. A model may be a Hub id, and TrainConfig does not hold the plan.
    require_path("MODEL", values.get("model"))
    require_path("--plan", values.get("plan"))
    if not isinstance(values.get("plan", ""), str | os.PathLike):
        raise UsageError(f"--plan must be a path, not {brief(values['plan'])}.")
    for first, second in _ALTERNATIVES:
        if first in values and second in values:
            raise UsageError(f"Give {flag(first)} or {flag(second)}, not both.")
    return values


def merge_settings(defaults: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[TrainConfig, dict[str, Any]]:
    """Lay flags over defaults, and return the validated config and the planning options that were given."""
    values = overlay(defaults, flags)
    if "model" not in values:
        raise UsageError("No model is given. Name one after 'fp8 train', or under 'model' in the config.")
    if values.get("data") in (None, []):
        raise UsageError("No training data is given. Add --data with a file, a folder or a Hub dataset.")
    file = read_settings(TrainConfig, subset(values, ["lora_config"])).get("lora_config")
    values = with_lora_settings(values, lora_settings(values["model"], file))
    if "lora" in values:
        values.setdefault("lr", LORA_LR)
    config = TrainConfig(**read_settings(TrainConfig, without(values, *PLANNING_OPTIONS)))
    return config, subset(values, PLANNING_OPTIONS)


def quick_start_defaults(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for a bare `fp8 train`, sized for two CPU cores. Compiling would take longer than the run."""
    defaults = {"model": QUICK_START_MODEL, "layers": "all", "steps": 10, "seq_len": 128, "batch_size": 2, "lr": 1e-4}
    defaults |= {"compile": False, "processes": flags.get("num_machines", 1)}
    sample = {"data": _SAMPLE / "train.jsonl", "eval_data": _SAMPLE / "eval.jsonl"}
    return defaults if flags.get("data") else defaults | sample
