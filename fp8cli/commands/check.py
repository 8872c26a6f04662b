"""`fp8 check`: measures what float8 costs a model in accuracy, and writes the plan and page that were asked for."""

from typing import Any

from fp8cli.accuracy.config import CheckConfig
from fp8cli.commands.options import PLANNING_AND_WORKLOAD, Json, Model, given, with_flags, with_help
from fp8cli.commands.output import show_json
from fp8cli.errors import UsageError
from fp8cli.settings import options_of, read_settings, subset
from fp8cli.training.config import TRAIN_OPTIONS, TrainConfig

_FROM_TRAINING = options_of(TrainConfig, check=True) | with_help(
    TRAIN_OPTIONS,
    "Data",
    seq_len="Tokens per row. Default: 256 on a CPU, 1024 on a GPU, or the model's limit.",
    batch_size="Rows per batch.",
    seed="Chooses the rows.",
)


@with_flags(options_of(CheckConfig), _FROM_TRAINING, PLANNING_AND_WORKLOAD)
def check(model: Model, as_json: Json = False, **flags: Any) -> None:
    """Measure what each recipe costs this model in accuracy, on your data, layer by layer."""
    flags = given(flags)
    if "data" not in flags:
        raise UsageError("No data is given. Add --data with a file, a folder or a Hub dataset.")
    check_config = CheckConfig(**read_settings(CheckConfig, subset(flags, options_of(CheckConfig))))
    config = TrainConfig(**read_settings(TrainConfig, subset(flags, _FROM_TRAINING) | {"model": model}))

    from fp8cli.accuracy import check as checking
    from fp8cli.accuracy.page import render_page
    from fp8cli.commands.views.check import show_check
    from fp8cli.hf.folder.lock import require_unlocked

    folders = [path.parent for path in (check_config.save_plan, check_config.html) if path]
    for folder in folders:
        require_unlocked(folder)
    report, plan = checking.check(config, check_config, subset(flags, PLANNING_AND_WORKLOAD))
    try:
        for folder in folders:
            require_unlocked(folder)  # Check again, as measuring takes minutes.
            folder.mkdir(parents=True, exist_ok=True)
        if plan and check_config.save_plan:
            plan.save(check_config.save_plan)
            report["plan"]["file"] = str(check_config.save_plan)
        if check_config.html:
            check_config.html.write_text(render_page(report), encoding="utf-8")
    finally:  # Show the measurements even if the disk is full.
        show_json(report) if as_json else show_check(report)
