"""Prints the settings that fit a card, as commands to paste, and says them in a line after a run is out of memory."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fp8cli.commands.options import as_words
from fp8cli.commands.output import show
from fp8cli.commands.views.plan import fit_command, train_command
from fp8cli.errors import OUT_OF_MEMORY
from fp8cli.training.job import Job
from fp8cli.training.memory.advice import Setup, SetupSearch, limit_after_running_out

_NOTHING_FITS = "Nothing is predicted to fit on up to 8 GPUs. Lower --seq-len, or add machines."


def describe_setups(model: str, flags: Mapping[str, Any], setups: Sequence[Setup]) -> list[dict[str, Any]]:
    """Return the setups as JSON. `flags` are the options of `fp8 train` that all of them share."""
    return [
        {
            "command": train_command(model, {**flags, **setup.changes}),
            "lora": setup.plan.options.lora,
            "tokens_per_second": round(setup.tokens_per_second),
            "predicted_memory_gib": setup.plan.prediction.memory_gib,
            "savings": str(setup.plan.prediction.fit.savings),
            "remark": setup.remark or None,
        }
        for setup in setups
    ]


def show_setups(heading: str, described: Sequence[Mapping[str, Any]]) -> None:
    show(f"\n{heading}", "bold")
    for each in described:
        speed, size = float(f"{each['tokens_per_second']:.3g}"), each["predicted_memory_gib"]
        remarks = "; ".join(filter(None, (each["savings"], each["remark"])))
        show(f"  About {speed:,.0f} tokens/s in {size:.1f} GiB on each GPU: {remarks}")
        show(f"    {each['command']}")
    if not described:
        show(f"  {_NOTHING_FITS}")


def out_of_memory_advice(job: Job) -> str:
    """Return the first setup that `fp8 inspect --fit` lists for this run's rows, and that command."""
    config, limit = job.config, limit_after_running_out(job.plan, job.request.target.device)
    if limit == 0:  # The step is too small to be the cause.
        return OUT_OF_MEMORY
    rows, width = config.batch_size * config.micro_batches, None if config.task == "causal" else config.seq_len
    config = replace(config, max_memory=limit or config.max_memory)
    setups = SetupSearch(job.model.meta_model, job.request, config, rows, width, job.model.adapted).setups()
    capped = {"max_memory": config.max_memory} if config.max_memory else {}
    flags: dict[str, Any] = {"seq_len": config.seq_len, "batch_size": rows, **capped}
    flags |= {"lora": config.lora} if config.lora else {}
    flags |= {"processes": config.processes} if config.processes > 1 else {}
    flags |= {"arch": job.plan.options.arch} if job.plan.options.arch != "auto" else {}
    others = fit_command(job.model.base, flags)
    if not setups:
        return f"{OUT_OF_MEMORY if limit else f'The GPU ran out of memory. {_NOTHING_FITS}'} See: {others}"
    first = setups[0]
    advice = shlex.join(as_words(first.changes | capped)) + f" ({first.remark})" * bool(first.remark)
    return f"The GPU ran out of memory. This is predicted to fit: {advice}. For other settings: {others}"
