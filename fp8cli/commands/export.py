"""`fp8 export`: writes a checkpoint for serving, and prints how closely it reads back."""

import functools
from typing import Annotated, Any

import typer

from fp8cli.commands.options import TRUST, Output, Overwrite, with_flags, with_help
from fp8cli.commands.output import show, tell
from fp8cli.signals import exiting_on_sigterm
from fp8cli.training.config import TRAIN_OPTIONS

_LEAST_KEPT = 0.9  # If less of an adapter's change survives rounding, a noticeable part of the training is lost.


@with_flags(
    TRUST,
    with_help(
        TRAIN_OPTIONS, None, push_to_hub="Upload the export to this repository.", public=TRAIN_OPTIONS["public"].help
    ),
)
def export(
    folder: Annotated[str, typer.Argument(help="A run, a checkpoint, a model or a LoRA adapter.", metavar="DIR")],
    output: Output,
    format: Annotated[str, typer.Option(help="bf16, fp8-dynamic or fp8-block.")] = "bf16",
    base: Annotated[str | None, typer.Option(help="An adapter's model, if that has moved.", metavar="MODEL")] = None,
    allow_different_base: Annotated[
        bool, typer.Option("--allow-different-base", help="Merge an adapter into other weights than it was trained on.")
    ] = False,
    overwrite: Overwrite = False,
    **flags: Any,
) -> None:
    """Write a checkpoint for serving, with any LoRA adapter merged, and read it back."""
    from fp8cli.export import exporting
    from fp8cli.hf.hub import HubRepo
    from fp8cli.training.checkpoint.unpacking import find_checkpoint

    trusted, is_public = bool(flags["trust_remote_code"]), bool(flags["public"])
    repo = None if flags["push_to_hub"] is None else HubRepo(flags["push_to_hub"], is_public)
    options = exporting.ExportOptions(format, base, allow_different_base, overwrite, trusted)
    with exiting_on_sigterm():
        found, unpack = find_checkpoint(folder), None
        if found:
            folder = str(found.run.path)
            unpack = functools.partial(found.unpack, base=base, any_base=allow_different_base, trusted=trusted)
        if repo:
            repo.create()
        done = exporting.export(folder, output, options, unpack)
    readback, (worst, worst_key) = done.readback, done.readback.worst
    if done.base:
        kept = readback.change_kept / readback.change if readback.change else 1.0
        remark = ": the rest is too small for this format. Serve the adapter unmerged" if kept < _LEAST_KEPT else ""
        style = "yellow" if remark else ""
        show(f"Merged     into {done.base}; {kept:.0%} of the adapter's change is kept{remark}", style)
    if done.float8_layers:
        show(f"Float8     {done.float8_layers} layers, {done.float8_share:.0%} of the weights; the rest is bf16")
    at_most = f", at most {worst:.2%} in {worst_key}" if worst else ""
    which = "the float8 weights" if done.float8_layers else "the weights"
    show(f"Read back  relative error {readback.relative_error:.2%} over {which}{at_most}")
    show(f"Wrote      {output}: {format}, {done.bytes / 1e6:,.1f} MB")
    if format == "fp8-dynamic":
        show("To load it in transformers: pip install compressed-tensors")
    if format == "fp8-block":
        warning = "SGLang's loader for Llama and Phi-3 drops fp8-block's scales without an error."
        tell(f"{warning} Use fp8-dynamic there.", "yellow")
    if repo:
        show(f"Uploaded   {repo.upload(output)}")
