from pathlib import Path
from typing import Any

from fp8cli.accuracy.config import CheckConfig
from fp8cli.commands.options import DATA, PLANNING, TASK, TRUST, WORKLOAD, Json, Model, given, option, with_flags
from fp8cli.commands.output import show_json
from fp8cli.errors import UsageError
from fp8cli.settings import read_settings
from fp8cli.training.config import TrainConfig

SAMPLE = {
    "sample_tokens": option(int, "Tokens to measure on. Default: 1024 on a CPU, 16384 on a GPU.", panel="Data"),
    "seq_len": option(int, "Tokens a row. Default: 256 on a CPU, 1024 on a GPU, or the model's limit.", panel="Data"),
    "batch_size": option(int, "Rows a batch. Default: 4.", panel="Data"),
    "seed": option(int, "Chooses the rows. Default: 0.", panel="Data"),
}
RESULTS = {
    "max_kl": option(float, "Find the fastest plan whose KL from the exact model is at most this.", metavar="NATS"),
    "save_plan": option(Path, "Write that plan, for --plan.", metavar="FILE"),
    "html": option(Path, "Write a page with a heat map of the layers.", metavar="FILE"),
    "overwrite": option(bool, "Replace those files.", "--overwrite"),
}


@with_flags(RESULTS, TASK, TRUST, DATA, SAMPLE, PLANNING, WORKLOAD)
def check(model: Model, as_json: Json = False, **flags: Any) -> None:
    """Measure what each recipe costs this model in accuracy, on your data, layer by layer."""
    flags = given(flags)
    if "data" not in flags:
        raise UsageError("No data is given. Add --data with a file, a folder or a Hub dataset.")
    own = CheckConfig(
        **read_settings(CheckConfig, {name: flags.pop(name, None) for name in (*RESULTS, "sample_tokens")})
    )
    planning = {name: flags.pop(name) for name in (*PLANNING, *WORKLOAD) if name in flags}
    config = TrainConfig(**read_settings(TrainConfig, {**flags, "model": model}))

    from fp8cli.accuracy import check as checking
    from fp8cli.accuracy.page import render_page
    from fp8cli.commands.views.check import show_check
    from fp8cli.hf.folder.lock import require_unlocked

    folders = [path.parent for path in (own.save_plan, own.html) if path]
    for folder in folders:
        require_unlocked(folder)
    report, plan = checking.check(config, own, planning)
    try:
        for folder in folders:
            require_unlocked(folder)  # Again, as measuring takes minutes.
            folder.mkdir(parents=True, exist_ok=True)
        if plan and own.save_plan:
            plan.save(own.save_plan)
            report["plan"]["file"] = str(own.save_plan)
        if own.html:
            own.html.write_text(render_page(report), encoding="utf-8")
    finally:  # a full disk must not cost the measurements
        show_json(report) if as_json else show_check(report)
