"""Flags that several commands share. A flag that was not given is None, so that files and defaults can fill it."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fp8cli.commands.output import tell
from fp8cli.errors import UsageError, exit_code
from fp8cli.plans.recipes import RECIPES
from fp8cli.settings import flag, require_path

Command = Callable[..., None]
PATH_METAVARS = ("MODEL", "DIR", "FILE")


def option(kind: Any, help: str, *names: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return Annotated[kind | None, typer.Option(*names, help=help, rich_help_panel=panel, metavar=metavar)]


def _planning(kind: Any, help: str, *names: str, metavar: str | None = None) -> Any:
    return option(kind, help, *names, panel="Planning", metavar=metavar)


Model = Annotated[str, typer.Argument(help="A Hub id or a local folder.", metavar="MODEL")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", metavar="DIR")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the model in that folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

TRUST = {"trust_remote_code": option(bool, "Run Python code that comes with the model.", "--trust-remote-code")}
PLANNING = {
    "arch": _planning(str, "auto (default), an arch such as sm90 or gfx942, or a card such as h100 or mi300x."),
    "recipe": _planning(str, f"auto (default), {', '.join(RECIPES)}, or bf16 for no float8."),
    "layers": _planning(str, "auto (default): those that get faster; or all."),
    "misfit": _planning(str, "For sizes that the recipe cannot take: auto (default), pad, skip or error."),
    "head": _planning(str, "auto (default), bf16, backward (exact loss, float8 gradients) or fp8."),
    "include": _planning(list[str], "Convert only layers that match. Repeatable.", metavar="GLOB"),
    "exclude": _planning(list[str], "Leave layers that match in bf16. Repeatable.", metavar="GLOB"),
    "plan": _planning(Path, "A saved plan. It wins over the folder's fp8-plan.yaml.", metavar="FILE"),
    "emulate": _planning(bool, "Emulate the arch's numerics on this GPU. A CPU always does.", "--emulate"),
}
EXECUTION = {
    "compile": _planning(bool, "Compile each block. Default: on a GPU.", "--compile/--no-compile"),
    "activation_checkpointing": _planning(
        bool, "Recompute activations to save memory.", "--activation-checkpointing/--no-activation-checkpointing"
    ),
    "fuse": _planning(bool, "Run Llama-like blocks through fused kernels. Default: on a GPU.", "--fuse/--no-fuse"),
    "recompute_mlp": _planning(
        bool, "Recompute only gate and up in fused blocks, to save memory.", "--recompute-mlp/--no-recompute-mlp"
    ),
}
STORAGE = {
    "optimizer": option(str, "adamw (default), or adamw-8bit for moments of a byte each.", panel="Memory"),
    "lora_base": option(str, "bf16 (default), or fp8 to hold LoRA's frozen base in float8 alone.", panel="Memory"),
}
SPREAD = {
    "processes": option(int, "One for each GPU, on all machines together. Default: every visible GPU.", panel="Scale"),
    "strategy": option(
        str, "auto (default): ddp if the model fits, else fsdp. hsdp shards within each machine.", panel="Scale"
    ),
    "num_machines": option(int, "Default: 1, or SLURM's.", "--num-machines", "--nnodes", panel="Scale"),
    "cpu_offload": option(
        bool, "Keep sharded weights and moments in pinned host memory.", "--cpu-offload/--no-cpu-offload", panel="Scale"
    ),
    "float8_all_gather": option(
        bool,
        "Gather sharded weights in float8. Default: on.",
        "--float8-all-gather/--no-float8-all-gather",
        panel="Scale",
    ),
}
WORKLOAD = {
    "tokens": _planning(int, "Predict for this many tokens a micro-batch. Default: 8192."),
    "lora": _planning(int, "Predict for LoRA of this rank on a frozen base.", metavar="RANK"),
    **EXECUTION,
}
LORA = {"lora": option(int, "Train LoRA adapters of this rank on a frozen base.", panel="LoRA", metavar="RANK")}
TASK = {"task": option(str, "auto (default), causal, seq2seq, mlm or classification.")}
DATA = {
    "data": option(Path, "A file, a folder, a quoted glob, or a Hub dataset.", panel="Data", metavar="FILE"),
    "layout": option(str, "auto (default), text, prompt-completion, alpaca, chat or labelled.", panel="Data"),
    "column": option(list[str], "A column's role, as in text=body. Repeatable.", panel="Data", metavar="ROLE=NAME"),
    "chat_template": option(Path, "A Jinja template, in place of the model's.", panel="Data", metavar="FILE"),
}
BATCH = {
    "seq_len": option(int, "Tokens a row. Default: 2048, or the model's limit.", panel="Step"),
    "batch_size": option(int, "Rows a micro-batch, in each process. Default: 4.", panel="Step"),
    "grad_accum": option(int, "Micro-batches a step. Default: 1.", panel="Step"),
    "clip": option(float, "Largest gradient norm; 0 for no limit. Default: 1.0.", panel="Step"),
    "seed": option(int, "Default: 0.", panel="Step"),
}


def with_flags(*groups: dict[str, Any]) -> Callable[[Command], Command]:
    """Declares these flags on a command, which receives them in its `**keywords`."""

    def declare(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for group in groups
            for name, annotation in group.items()
        ]
        command.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
        return command

    return declare


class PathCheckingCommand(TyperCommand):
    """Refuses an empty path while the words are still as typed, before typer turns it into `Path(".")`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed, _, _ = self.make_parser(ctx).parse_args(list(args))
        rest = super().parse_args(ctx, args)
        for parameter in self.params:
            if parameter.metavar in PATH_METAVARS:
                flags = [name for name in parameter.opts if name.startswith("-")]
                words = typed.get(parameter.name or "")
                for word in words if isinstance(words, list | tuple) else [words]:
                    try:
                        require_path(" / ".join(flags) or parameter.metavar, word)
                    except UsageError as error:
                        tell(f"Error: {error}", "red")
                        raise typer.Exit(exit_code(error)) from error
        return rest


def as_argument(model: str) -> str:
    """A name that begins with a dash would be taken for a flag."""
    return f"./{model}" if model.startswith("-") else model


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """The command line that gives these flags."""
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            for item in value if isinstance(value, list) else [value]:
                words += [flag(name), *map(str, item if isinstance(item, tuple) else [item])]
    return words


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value != []}
